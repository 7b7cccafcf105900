//! The bound on the connections that one NIC opens, and the choice of which to close.

use std::{collections::BTreeMap, ops::Bound};

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::tally::{Tally, Ticket};

/// A connection has a *claim* from when it is wanted until it is told to go, and a *seat* from
/// before its queue pairs are made until they are destroyed. Seats keep the bound, and the worker
/// evicts while there are more claims than seats.
#[derive(Debug)]
pub(crate) struct EndpointCache {
    capacity: usize,
    claims: Tally,
    seats: Semaphore,
}

impl EndpointCache {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            capacity,
            claims: Tally::default(),
            seats: Semaphore::new(capacity),
        }
    }

    pub(crate) fn claim(&self) -> Ticket {
        self.claims.ticket()
    }

    /// Waits its turn. Dropping the future gives up the place in the line.
    pub(crate) async fn seat(&self) -> SemaphorePermit<'_> {
        let seat = self.seats.acquire().await;
        seat.expect("the semaphore is never closed")
    }

    pub(crate) fn has_room(&self) -> bool {
        self.claims.count() < self.capacity
    }

    pub(crate) fn is_overbooked(&self) -> bool {
        self.claims.count() > self.capacity
    }
}

/// The hand of SIEVE, over entries whose keys rise with their arrival.
#[derive(Debug, Default)]
pub(crate) struct Sieve<K>(K);

impl<K: Copy + Ord> Sieve<K> {
    /// Goes on from the last victim, oldest to newest and round, to the first entry that `spare`
    /// lets go. Sparing clears an entry's mark of use, so each is asked at most twice.
    pub(crate) fn victim<V>(
        &mut self,
        entries: &BTreeMap<K, V>,
        mut spare: impl FnMut(K, &V) -> bool,
    ) -> Option<K> {
        let ahead = entries.range((Bound::Excluded(self.0), Bound::Unbounded));
        let round = ahead.chain(entries.range(..=self.0));
        let mut twice = round.clone().chain(round);
        self.0 = *twice.find(|&(&key, value)| !spare(key, value))?.0;
        Some(self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn used_entries_get_a_second_chance_and_the_hand_keeps_its_place() {
        let mut entries: BTreeMap<_, _> = (1..=5).map(|n| (n, Cell::new(n % 2 == 1))).collect();
        let mut sieve = Sieve::default();
        assert_eq!(sieve.victim(&entries, |_, _| true), None);
        let victims = std::iter::from_fn(|| {
            let victim = sieve.victim(&entries, |_, was_used| was_used.take())?;
            entries.remove(&victim).map(|_| victim)
        });
        assert_eq!(victims.collect::<Vec<u32>>(), [2, 4, 1, 3, 5]);
    }
}
