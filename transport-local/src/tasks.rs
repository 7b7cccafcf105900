use std::ops::Deref;

use tokio::runtime::Handle;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};
use transport_core::{Error, Result};

/// The tasks of one transport, which end together.
#[derive(Clone, Debug)]
pub(crate) struct Tasks {
    runtime: Handle,
    tracker: TaskTracker,
    stop: CancellationToken,
}

impl Tasks {
    pub(crate) fn new() -> Self {
        Self {
            runtime: Handle::current(),
            tracker: TaskTracker::new(),
            stop: CancellationToken::new(),
        }
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let task = self.stop.child_token().run_until_cancelled_owned(task);
        self.tracker.spawn_on(task, &self.runtime);
    }

    /// Counts work on the caller's thread as a task, until the result is dropped.
    pub(crate) fn enter(&self) -> Result<TaskTrackerToken> {
        // In this order, a stop either waits for the work or keeps it from starting.
        let token = self.tracker.token();
        match self.stop.is_cancelled() {
            true => Err(Error::Closed),
            false => Ok(token),
        }
    }

    pub(crate) fn stop(&self) {
        self.stop.cancel();
        self.tracker.close();
    }

    pub(crate) async fn ended(&self) {
        self.tracker.wait().await;
    }
}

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
