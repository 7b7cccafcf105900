use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Turns;
use crate::Error;

/// How many turns a link may have with its peer at once. Batches get places in the order they ask.
#[derive(Debug)]
pub struct Window {
    places: Semaphore,
    width: AtomicUsize,
    last_failure: Mutex<Option<(Instant, Error)>>,
}

impl Window {
    /// A window of `turns` places.
    pub fn new(turns: usize) -> Self {
        Self {
            places: Semaphore::new(turns),
            width: AtomicUsize::new(turns),
            last_failure: Mutex::default(),
        }
    }

    /// Waits for a place for one of `turns`, unless they are spent, or the peer fails meanwhile.
    pub async fn enter(&self, turns: &Turns) -> Option<SemaphorePermit<'_>> {
        if turns.is_spent() {
            return None;
        }
        let asked = Instant::now();
        let place = tokio::select! {
            biased;
            place = self.places.acquire() => place.ok()?,
            () = turns.batch().cancelled() => return None,
        };
        if let Some((_, error)) = self.last_failure.lock().as_ref().filter(|it| it.0 >= asked) {
            turns.abort(error.clone());
        }
        (!turns.is_spent()).then_some(place)
    }

    /// Gives `place` up for good and returns `true`, unless it is the only one.
    pub fn narrow(&self, place: SemaphorePermit<'_>) -> bool {
        let narrower = |width| (width > 1).then(|| width - 1);
        let has_another = self.width.fetch_update(Relaxed, Relaxed, narrower).is_ok();
        has_another.then(|| place.forget()).is_some()
    }

    /// Fails the rest of `turns`, and the batches that are waiting: else each would wait out a
    /// deadline of its own, one after another. Call it before giving the place up.
    pub fn fail(&self, turns: &Turns, error: &Error) {
        let error = error.reason();
        *self.last_failure.lock() = Some((Instant::now(), error.clone()));
        turns.abort(error.clone());
    }
}
