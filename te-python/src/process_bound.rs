use std::mem;

use transfer_engine::TransferError;

use crate::{process::forks, runtime};

/// The state of a Python object, locks included, which only the process that made it can reach.
///
/// That process drops it with the GIL released. A forked child leaks it.
#[derive(Debug)]
pub(crate) struct ProcessBound<T: Send> {
    forks: u32,
    value: Option<T>,
}

impl<T: Send> ProcessBound<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            forks: forks(),
            value: Some(value),
        }
    }

    /// Fails in a forked child.
    pub(crate) fn get(&self) -> Result<&T, TransferError> {
        let value = self.value.as_ref();
        (value.filter(|_| self.forks == forks())).ok_or_else(|| {
            let reason = "this object belongs to the process that forked this one; make a new one";
            TransferError::Invalid(reason.to_owned())
        })
    }
}

impl<T: Send> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        match self.forks == forks() {
            true => runtime::without_gil(|| drop(value)),
            false => mem::forget(value),
        }
    }
}
