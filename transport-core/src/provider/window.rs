use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::SubBatches;
use crate::Error;

/// How many sub-batches a link may have with its peer at once. Permits go out in the order asked.
#[derive(Debug)]
pub struct Window {
    permits: Semaphore,
    width: AtomicUsize,
    last_failure: Mutex<Option<(Instant, Error)>>,
}

impl Window {
    /// A window of `width` permits.
    pub fn new(width: usize) -> Self {
        Self {
            permits: Semaphore::new(width),
            width: AtomicUsize::new(width),
            last_failure: Mutex::default(),
        }
    }

    /// Waits for a permit for the next of `work`, unless that is spent or the peer fails.
    pub async fn enter(&self, work: &SubBatches) -> Option<SemaphorePermit<'_>> {
        if work.is_spent() {
            return None;
        }
        let asked = Instant::now();
        let permit = tokio::select! {
            biased;
            permit = self.permits.acquire() => permit.ok()?,
            () = work.batch().cancelled() => return None,
        };
        if let Some((_, error)) = self.last_failure.lock().as_ref().filter(|it| it.0 >= asked) {
            work.abort(error.clone());
        }
        (!work.is_spent()).then_some(permit)
    }

    /// Gives `permit` up for good and returns `true`, unless it is the only one.
    pub fn narrow(&self, permit: SemaphorePermit<'_>) -> bool {
        let narrower = |width| (width > 1).then(|| width - 1);
        let has_another = self.width.fetch_update(Relaxed, Relaxed, narrower).is_ok();
        has_another.then(|| permit.forget()).is_some()
    }

    /// Fails the rest of `work`, and the batches that are waiting: else each would wait out a
    /// deadline of its own, one after another. Call it before giving the permit up.
    pub fn fail(&self, work: &SubBatches, error: &Error) {
        let error = error.reason();
        *self.last_failure.lock() = Some((Instant::now(), error.clone()));
        work.abort(error.clone());
    }
}
