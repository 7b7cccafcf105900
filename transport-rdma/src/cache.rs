//! The bound on the connections that one NIC opens, and the choice of which to close.

use std::{collections::BTreeMap, ops::Bound};

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::lane::Role;

/// The most queue pairs in one NIC's extra connections. On mlx5 their send queues take 32 MiB.
const MAX_EXTRA_QUEUE_PAIRS: usize = 512;
/// Eight ranks share a NIC and accept as many as they open, so this leaves three quarters of it.
const EXTRA_SHARE_OF_DEVICE: usize = 64;

/// A connection has a *claim* from when it is wanted until it is told to go, and a *permit* from
/// before its queue pairs are made until they are destroyed. Permits keep the bound, and the worker
/// evicts while there are more claims than permits.
#[derive(Debug)]
pub(crate) struct EndpointCache {
    capacity: usize,
    claims: TaskTracker,
    permits: Semaphore,
    extras: Semaphore,
    /// The part of `extras` that only scouts get, so that a busy NIC still finds its dead paths.
    kept_for_scouts: usize,
}

impl EndpointCache {
    /// `device_limit` is the most queue pairs that the NIC holds.
    pub(crate) fn new(capacity: usize, device_limit: usize) -> Self {
        let extras = MAX_EXTRA_QUEUE_PAIRS.min(device_limit / EXTRA_SHARE_OF_DEVICE);
        Self {
            capacity,
            claims: TaskTracker::default(),
            permits: Semaphore::new(capacity),
            extras: Semaphore::new(extras),
            kept_for_scouts: extras / 4,
        }
    }

    pub(crate) fn claim(&self) -> TaskTrackerToken {
        self.claims.token()
    }

    /// Waits its turn. Dropping the future gives up the place in the line.
    pub(crate) async fn permit(&self) -> SemaphorePermit<'_> {
        let permit = self.permits.acquire().await;
        permit.expect("the semaphore is never closed")
    }

    /// Leave for an extra connection, which evicts nothing and counts as `queue_pairs`.
    pub(crate) fn extra(&self, role: Role, queue_pairs: usize) -> Option<SemaphorePermit<'_>> {
        let permit = self.extras.try_acquire_many(queue_pairs as u32).ok()?;
        let is_allowed =
            role == Role::Scout || self.extras.available_permits() >= self.kept_for_scouts;
        (is_allowed && self.claims.len() < self.capacity).then_some(permit)
    }

    pub(crate) fn is_overbooked(&self) -> bool {
        self.claims.len() > self.capacity
    }
}

/// The hand of SIEVE eviction, over entries whose keys rise with their arrival.
#[derive(Debug, Default)]
pub(crate) struct SieveHand<K>(K);

impl<K: Copy + Ord> SieveHand<K> {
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
    fn extras_get_a_share_of_a_small_nic_and_leave_some_to_scouts() {
        let cache = EndpointCache::new(4096, 4096);
        let take_all = |role| Vec::from_iter(std::iter::from_fn(|| cache.extra(role, 1)));
        let (spares, scouts) = (take_all(Role::Spare), take_all(Role::Scout));
        assert_eq!((spares.len(), scouts.len()), (48, 16));
    }

    #[test]
    fn used_entries_get_a_second_chance_and_the_hand_keeps_its_place() {
        let mut entries: BTreeMap<_, _> = (1..=5).map(|n| (n, Cell::new(n % 2 == 1))).collect();
        let mut sieve = SieveHand::default();
        assert_eq!(sieve.victim(&entries, |_, _| true), None);
        let victims = std::iter::from_fn(|| {
            let victim = sieve.victim(&entries, |_, was_used| was_used.take())?;
            entries.remove(&victim).map(|_| victim)
        });
        assert_eq!(victims.collect::<Vec<u32>>(), [2, 4, 1, 3, 5]);
    }
}
