//! The space on one donor's disk, and the order in which its copies give way.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::time::Duration;

use store_protocol::limits::{DISK_BLOCK_BYTES, MAX_LENT_BYTES};
use store_protocol::{DiskOffer, Extent};

use super::allocator::{Allocator, Extents};
use super::index::Slot;

/// A copy's place in its disk's queue. Turns wrap around.
pub(super) type Turn = NonZero<u32>;

pub(super) struct Disk {
    /// The most that the donor has offered. Empty if it has no disk.
    pub(super) whole: Extent,
    pub(super) is_withdrawn: bool,
    offered_bytes: u64,
    max_copies: u64,
    /// What is free below the offer, and past it.
    pub(super) space: Allocator,
    withheld: Allocator,
    /// The length of the longest value that it has had.
    pub(super) longest: u64,
    queue: BTreeSet<(Turn, Slot)>,
    next_turn: Turn,
    /// Where and when the search for copies past the offer goes on.
    round: (Turn, Slot),
    pub(super) next_step_at: Duration,
}

/// The space that a value of `len` bytes takes on a disk.
pub(super) fn footprint(len: u64) -> u64 {
    (len.checked_next_multiple_of(DISK_BLOCK_BYTES)).unwrap_or(u64::MAX)
}

impl Disk {
    /// None of it is free until the donor's manifest has said what is not.
    pub(super) fn new(bytes: u64) -> Self {
        let len = bytes - bytes % DISK_BLOCK_BYTES;
        Self {
            whole: Extent { addr: 0, len },
            is_withdrawn: false,
            offered_bytes: len,
            max_copies: u64::MAX,
            space: Allocator::default(),
            withheld: Allocator::default(),
            longest: 0,
            queue: BTreeSet::new(),
            next_turn: Turn::MIN,
            round: (Turn::MIN, Slot(0)),
            next_step_at: Duration::ZERO,
        }
    }

    /// The offer, and what copies still take past it.
    pub(super) fn capacity(&self) -> u64 {
        self.whole.len - self.withheld.free_bytes()
    }

    pub(super) fn offered_bytes(&self) -> u64 {
        self.offered_bytes
    }

    pub(super) fn is_overdrawn(&self) -> bool {
        self.capacity() > self.offered_bytes
    }

    /// What one more copy may take.
    pub(super) fn free_bytes(&self) -> u64 {
        match (self.copies() as u64) < self.max_copies {
            true => self.space.free_bytes(),
            false => 0,
        }
    }

    pub(super) fn resize(&mut self, offer: DiskOffer) {
        self.max_copies = offer.objects.unwrap_or(u64::MAX);
        let bytes = offer.bytes.clamp(DISK_BLOCK_BYTES, MAX_LENT_BYTES);
        let bytes = bytes - bytes % DISK_BLOCK_BYTES;
        if bytes == self.offered_bytes {
            return;
        }
        if bytes > self.whole.len {
            let (addr, len) = (self.whole.len, bytes - self.whole.len);
            self.withheld.free(&[Extent { addr, len }]);
            self.whole.len = bytes;
        }
        self.space.free(&self.withheld.withdraw(0..bytes));
        self.withheld.free(&self.space.withdraw(bytes..u64::MAX));
        self.offered_bytes = bytes;
    }

    pub(super) fn allocate(&mut self, bytes: u64) -> Option<Extents> {
        (bytes <= self.free_bytes()).then(|| self.space.allocate(bytes))?
    }

    pub(super) fn free(&mut self, extents: &[Extent]) {
        let is_overdrawn = self.is_overdrawn();
        self.space.free(extents);
        if is_overdrawn {
            let beyond = self.space.withdraw(self.offered_bytes..u64::MAX);
            self.withheld.free(&beyond);
        }
    }

    /// Goes through the copies, `count` at a time, and then starts over.
    pub(super) fn next_in_round(&mut self, count: usize) -> Vec<Slot> {
        let mut rest = self.queue.range(self.round..);
        let slots = rest.by_ref().take(count).map(|&(_, slot)| slot).collect();
        self.round = rest.next().copied().unwrap_or((Turn::MIN, Slot(0)));
        slots
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.capacity() - self.space.free_bytes()
    }

    /// Whether `extent` is one that this disk could have given out.
    pub(super) fn may_have_given(&self, extent: &Extent) -> bool {
        (extent.addr | extent.len).is_multiple_of(DISK_BLOCK_BYTES)
            && extent.addr.saturating_add(extent.len) <= self.whole.len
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
