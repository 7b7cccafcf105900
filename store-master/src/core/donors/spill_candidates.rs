//! The objects in one donor's memory that may not be evicted, but may go to a disk.

use crate::core::ids::Slot;
use crate::core::tables::LinkedSet;

/// The objects that each tick gives another try. Trying costs a walk along a full disk's queue.
const RETRIES_PER_TICK: usize = 64;

#[derive(Default)]
pub(crate) struct SpillCandidates {
    /// Oldest first.
    untried: LinkedSet<Slot>,
    /// Those for which no disk had room.
    stuck: LinkedSet<Slot>,
}

impl SpillCandidates {
    pub(crate) fn insert(&mut self, slot: Slot) {
        self.untried.push_back(slot);
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        if !self.untried.remove(slot) {
            self.stuck.remove(slot);
        }
    }

    pub(crate) fn untried(&self) -> usize {
        self.untried.len()
    }

    /// The next to try. It counts as stuck unless it is then removed.
    pub(crate) fn pick(&mut self) -> Option<Slot> {
        let slot = self.untried.pop_front()?;
        self.stuck.push_back(slot);
        Some(slot)
    }

    pub(crate) fn retry_some(&mut self) {
        let due = std::iter::from_fn(|| self.stuck.pop_front());
        (due.take(RETRIES_PER_TICK)).for_each(|slot| self.untried.push_back(slot));
    }
}
