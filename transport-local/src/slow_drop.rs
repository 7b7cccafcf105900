use std::ops::Deref;

use tokio::runtime::Handle;

/// A value whose end blocks, and so is left to a thread that may.
#[derive(Debug)]
pub(crate) struct SlowToDrop<T: Send + 'static> {
    /// `None` only while it is being dropped.
    value: Option<T>,
    runtime: Handle,
}

impl<T: Send> SlowToDrop<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            value: Some(value),
            runtime: Handle::current(),
        }
    }
}

impl<T: Send> Deref for SlowToDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only `drop` takes it")
    }
}

impl<T: Send> Drop for SlowToDrop<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        self.runtime.spawn_blocking(move || drop(value));
    }
}
