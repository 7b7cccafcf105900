//! The objects in one donor's memory that may not be evicted, but may go to a disk.

use std::iter;

use hashlink::LinkedHashSet;

use crate::core::ids::Slot;

/// The objects that each tick gives another try. Trying costs a walk along a full disk's queue.
const RETRIES_PER_TICK: usize = 64;

#[derive(Default)]
pub(crate) struct SpillCandidates {
    /// Oldest first.
    untried: LinkedHashSet<Slot>,
    /// Those for which no disk had room.
    stuck: LinkedHashSet<Slot>,
}

impl SpillCandidates {
    pub(crate) fn insert(&mut self, slot: Slot) {
        self.untried.insert(slot);
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        if !self.untried.remove(&slot) {
            self.stuck.remove(&slot);
        }
    }

    pub(crate) fn untried(&self) -> usize {
        self.untried.len()
    }

    /// The next to try. It counts as stuck unless it is then removed.
    pub(crate) fn pick(&mut self) -> Option<Slot> {
        let slot = self.untried.pop_front()?;
        self.stuck.insert(slot);
        Some(slot)
    }

    pub(crate) fn retry_some(&mut self) {
        let due = iter::from_fn(|| self.stuck.pop_front());
        self.untried.extend(due.take(RETRIES_PER_TICK));
    }
}
