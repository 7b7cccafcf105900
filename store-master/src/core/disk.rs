//! The space on one donor's disk, and the order in which its copies give way.

use std::collections::BTreeSet;
use std::num::NonZero;

use store_protocol::Extent;
use store_protocol::limits::DISK_BLOCK_BYTES;

use super::allocator::Allocator;
use super::index::Slot;

/// A copy's place in its disk's queue. Turns wrap around.
pub(super) type Turn = NonZero<u32>;

pub(super) struct Disk {
    /// Empty if the donor has no disk.
    pub(super) whole: Extent,
    pub(super) space: Allocator,
    /// The length of the longest value that it has had.
    pub(super) longest: u64,
    queue: BTreeSet<(Turn, Slot)>,
    next_turn: Turn,
}

/// The space that a value of `len` bytes takes on a disk.
pub(super) fn footprint(len: u64) -> u64 {
    (len.checked_next_multiple_of(DISK_BLOCK_BYTES)).unwrap_or(u64::MAX)
}

impl Disk {
    /// None of it is free until the donor's manifest has said what is not.
    pub(super) fn new(bytes: u64) -> Self {
        Self {
            whole: Extent {
                addr: 0,
                len: bytes - bytes % DISK_BLOCK_BYTES,
            },
            space: Allocator::default(),
            longest: 0,
            queue: BTreeSet::new(),
            next_turn: Turn::MIN,
        }
    }

    pub(super) fn capacity(&self) -> u64 {
        self.whole.len
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.capacity() - self.space.free_bytes()
    }

    /// Whether `extent` is one that this disk could have given out.
    pub(super) fn may_have_given(&self, extent: &Extent) -> bool {
        (extent.addr | extent.len).is_multiple_of(DISK_BLOCK_BYTES)
            && extent.addr.saturating_add(extent.len) <= self.capacity()
    }

    pub(super) fn enqueue(&mut self, slot: Slot) -> Turn {
        let turn = self.next_turn;
        self.next_turn = turn.checked_add(1).unwrap_or(Turn::MIN);
        self.queue.insert((turn, slot));
        turn
    }

    pub(super) fn dequeue(&mut self, turn: Turn, slot: Slot) {
        self.queue.remove(&(turn, slot));
    }

    pub(super) fn copies(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn oldest(&self) -> Option<Slot> {
        let mut before_the_wrap = self.queue.range((self.next_turn, Slot(0))..);
        let (_, slot) = before_the_wrap.next().or(self.queue.first())?;
        Some(*slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_keeps_its_order_when_turns_wrap() {
        let mut disk = Disk::new(0);
        disk.next_turn = Turn::new(u32::MAX - 1).unwrap();
        for (turn, slot) in [3, 2, 1, 0].map(|slot| (disk.enqueue(Slot(slot)), Slot(slot))) {
            assert_eq!(disk.oldest(), Some(slot));
            disk.dequeue(turn, slot);
        }
        assert_eq!(disk.oldest(), None);
    }
}
