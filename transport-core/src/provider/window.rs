use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Turns;
use crate::Error;

/// How many turns a link may have with its peer at once. Batches get places in the order they ask.
#[derive(Debug)]
pub struct Window {
    places: Semaphore,
    last_failure: Mutex<Option<(Instant, Error)>>,
}

impl Window {
    /// A window of `turns` places.
    pub fn new(turns: usize) -> Self {
        Self {
            places: Semaphore::new(turns),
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

    /// Fails the rest of `turns`, and the batches that are waiting: else each would wait out a
    /// deadline of its own, one after another. Call it before giving the place up.
    pub fn fail(&self, turns: &Turns, error: &Error) {
        let error = error.reason();
        *self.last_failure.lock() = Some((Instant::now(), error.clone()));
        turns.abort(error.clone());
    }
}
