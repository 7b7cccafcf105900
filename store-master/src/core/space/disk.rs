//! The space on one donor's disk, and the order in which its copies give way.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::time::Duration;

use store_protocol::limits::{DISK_BLOCK_BYTES, MAX_LENT_BYTES};
use store_protocol::{DiskOffer, Extent};

use super::allocator::{Allocator, Extents};
use crate::core::ids::Slot;

/// A copy's place in its disk's queue. The numbers wrap around.
pub(crate) type DiskSeq = NonZero<u32>;

pub(crate) struct Disk {
    /// The most that the donor has offered. Empty if it has no disk.
    pub(crate) whole: Extent,
    pub(crate) is_withdrawn: bool,
    offered_bytes: u64,
    max_copies: u64,
    /// What is free below the offer, and past it.
    pub(crate) space: Allocator,
    withheld: Allocator,
    /// The length of the longest value that it has had.
    pub(crate) longest: u64,
    queue: BTreeSet<(DiskSeq, Slot)>,
    next_seq: DiskSeq,
    /// Where and when the search for copies past the offer goes on.
    scan: (DiskSeq, Slot),
    pub(crate) next_step_at: Duration,
}

/// The space that a value of `len` bytes takes on a disk.
pub(crate) fn disk_footprint(len: u64) -> u64 {
    (len.checked_next_multiple_of(DISK_BLOCK_BYTES)).unwrap_or(u64::MAX)
}

impl Disk {
    /// None of it is free until the donor's manifest has said what is not.
    pub(crate) fn new(bytes: u64) -> Self {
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
            next_seq: DiskSeq::MIN,
            scan: (DiskSeq::MIN, Slot(0)),
            next_step_at: Duration::ZERO,
        }
    }

    /// The offer, and what copies still take past it.
    pub(crate) fn capacity(&self) -> u64 {
        self.whole.len - self.withheld.free_bytes()
    }

    pub(crate) fn offered_bytes(&self) -> u64 {
        self.offered_bytes
    }

    pub(crate) fn is_overdrawn(&self) -> bool {
        self.capacity() > self.offered_bytes
    }

    /// What one more copy may take.
    pub(crate) fn free_bytes(&self) -> u64 {
        match (self.copies() as u64) < self.max_copies {
            true => self.space.free_bytes(),
            false => 0,
        }
    }

    pub(crate) fn resize(&mut self, offer: DiskOffer) {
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

    pub(crate) fn allocate(&mut self, bytes: u64) -> Option<Extents> {
        (bytes <= self.free_bytes()).then(|| self.space.allocate(bytes))?
    }

    pub(crate) fn free(&mut self, extents: &[Extent]) {
        let is_overdrawn = self.is_overdrawn();
        self.space.free(extents);
        if is_overdrawn {
            let beyond = self.space.withdraw(self.offered_bytes..u64::MAX);
            self.withheld.free(&beyond);
        }
    }

    /// Goes through the copies, `count` at a time, and then starts over.
    pub(crate) fn next_in_scan(&mut self, count: usize) -> Vec<Slot> {
        let mut rest = self.queue.range(self.scan..);
        let slots = rest.by_ref().take(count).map(|&(_, slot)| slot).collect();
        self.scan = rest.next().copied().unwrap_or((DiskSeq::MIN, Slot(0)));
        slots
    }

    pub(crate) fn used_bytes(&self) -> u64 {
        self.capacity() - self.space.free_bytes()
    }

    /// Whether `extent` is one that this disk could have given out.
    pub(crate) fn may_have_given(&self, extent: &Extent) -> bool {
        (extent.addr | extent.len).is_multiple_of(DISK_BLOCK_BYTES)
            && extent.addr.saturating_add(extent.len) <= self.whole.len
    }

    pub(crate) fn enqueue(&mut self, slot: Slot) -> DiskSeq {
        let seq = self.next_seq;
        self.next_seq = seq.checked_add(1).unwrap_or(DiskSeq::MIN);
        self.queue.insert((seq, slot));
        seq
    }

    pub(crate) fn dequeue(&mut self, seq: DiskSeq, slot: Slot) {
        self.queue.remove(&(seq, slot));
    }

    pub(crate) fn copies(&self) -> usize {
        self.queue.len()
    }

    pub(crate) fn oldest(&self) -> Option<Slot> {
        let mut before_the_wrap = self.queue.range((self.next_seq, Slot(0))..);
        let (_, slot) = before_the_wrap.next().or(self.queue.first())?;
        Some(*slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_keeps_its_order_when_numbers_wrap() {
        let mut disk = Disk::new(0);
        disk.next_seq = DiskSeq::new(u32::MAX - 1).unwrap();
        for (seq, slot) in [3, 2, 1, 0].map(|slot| (disk.enqueue(Slot(slot)), Slot(slot))) {
            assert_eq!(disk.oldest(), Some(slot));
            disk.dequeue(seq, slot);
        }
        assert_eq!(disk.oldest(), None);
    }
}
