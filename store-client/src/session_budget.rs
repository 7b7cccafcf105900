use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Error, Result};

/// The unit in which sessions count against their limit.
const PAGE_BYTES: usize = 4096;

/// The memory that a client's put sessions may still take.
pub(crate) struct SessionBudget(Arc<Semaphore>);

impl SessionBudget {
    pub(crate) fn new(bytes: usize) -> Self {
        Self(Arc::new(Semaphore::new(bytes / PAGE_BYTES)))
    }

    pub(crate) fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let pages = u32::try_from(bytes.div_ceil(PAGE_BYTES)).ok();
        let permit = pages.and_then(|pages| self.0.clone().try_acquire_many_owned(pages).ok());
        permit.ok_or_else(|| Error::NoSessionMemory("the open ones are at their limit".into()))
    }
}
