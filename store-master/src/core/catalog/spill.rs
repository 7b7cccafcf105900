//! Moving objects from memory to their donors' disks, and what gives way to them there.
//!
//! A spill is in the index at once, and its memory is free at once. That is safe because the donor
//! takes the bytes out before it acknowledges the forget that follows, which any new writer awaits.

use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::{Commit, DiskOffer, Miss, Spill};

use super::Catalog;
use crate::core::donors::{Donor, PendingOrder};
use crate::core::ids::{DonorId, Slot};
use crate::core::objects::{Object, Phase, Pin, Replica};
use crate::core::space::disk_footprint;

/// The held copies that one spill passes over before it gives up on a full disk.
const MAX_PASSED: usize = 64;

/// The objects that find no disk before one search for room gives up.
const MAX_VAIN_MOVES: usize = 256;

impl Catalog {
    /// Takes an unguarded object out of memory, if that leaves it on a disk, and says whether it did.
    pub(crate) fn move_to_disk(&mut self, now: Duration, slot: Slot) -> bool {
        if !self.has_disks {
            return false;
        }
        let holders = self.index[slot].memory_replicas().map(|it| it.donor);
        for donor in holders.collect::<SmallVec<[_; 4]>>() {
            if !self.requeue_on_disk(slot, donor) {
                self.spill(now, slot, donor, MAX_PASSED);
            }
        }
        let is_on_disk = self.readable_replicas(slot).any(Replica::is_on_disk);
        if is_on_disk {
            self.drop_replicas(slot, Miss::Evicted, |it| !it.is_on_disk());
        }
        is_on_disk
    }

    /// Copies an object from a leaving donor's memory to its disk, and says whether it found room.
    pub(crate) fn spill_for_leaver(&mut self, now: Duration, slot: Slot, leaver: DonorId) -> bool {
        self.spill(now, slot, leaver, usize::MAX);
        self.readable_replicas(slot).any(Replica::is_on_disk)
    }

    /// Frees memory that eviction cannot, until one of the donors that `is_wanted` picks can have
    /// `bytes` free: a lease or a soft pin keeps an object, but not in memory.
    pub(crate) fn move_kept(
        &mut self,
        now: Duration,
        bytes: u64,
        is_wanted: impl Fn(DonorId, &Donor) -> bool,
    ) {
        let mut in_vain = 0;
        while in_vain < MAX_VAIN_MOVES
            && let Some(donor) = self.donor_to_relieve(bytes, &is_wanted)
            && let Some(slot) = self.donors[donor].spill_candidates.pick()
        {
            in_vain += usize::from(!self.move_to_disk(now, slot));
        }
    }

    fn donor_to_relieve(
        &self,
        bytes: u64,
        is_wanted: impl Fn(DonorId, &Donor) -> bool,
    ) -> Option<DonorId> {
        let wanted = || self.donors.iter().filter(|&(id, it)| is_wanted(id, it));
        if wanted().any(|(_, it)| self.obtainable_bytes(it) >= bytes) {
            return None;
        }
        let fit = wanted().filter(|(_, it)| it.disk.capacity() > 0 && it.capacity() >= bytes);
        let (fullest, _) = fit.max_by_key(|(_, it)| it.spill_candidates.untried())?;
        Some(fullest)
    }

    pub(crate) fn requeue_on_disks(&mut self, slot: Slot) {
        let holders = self.index[slot].disk_replicas().map(|it| it.donor);
        for donor in holders.collect::<SmallVec<[_; 4]>>() {
            self.requeue_on_disk(slot, donor);
        }
    }

    /// Makes the object's copy on that donor's disk the last to give way. Says whether it has one.
    fn requeue_on_disk(&mut self, slot: Slot, donor: DonorId) -> bool {
        let copies = self.index[slot].replicas.iter_mut();
        let mut seqs = copies
            .filter(|it| it.donor == donor)
            .flat_map(|it| &mut it.disk_seq);
        let Some(disk_seq) = seqs.next() else {
            return false;
        };
        let disk = &mut self.donors[donor].disk;
        disk.dequeue(*disk_seq, slot);
        *disk_seq = disk.enqueue(slot);
        true
    }

    /// Takes a donor's word that `copy` is not on its disk after all. Says whether it still has the
    /// object in memory, as a leaver does.
    pub(crate) fn drop_unwritten(&mut self, donor: DonorId, copy: &Commit) -> bool {
        let key = self.key_of(copy);
        let Some(slot) = key.and_then(|key| self.index.find(key, Phase::Live)) else {
            return false;
        };
        let is_in_memory = self.index[slot].is_in_memory_of(donor);
        self.evict(slot, Miss::Lost, |it| {
            (it.id, it.donor) == (copy.placement, donor) && it.is_on_disk()
        });
        is_in_memory
    }

    /// It gives up on a full disk once it `may_pass` no more held copies.
    fn spill(&mut self, now: Duration, slot: Slot, donor: DonorId, may_pass: usize) {
        let source = self.index[slot]
            .memory_replicas()
            .find(|it| it.donor == donor);
        let source = source.expect("it is in that donor's memory").id;
        let bytes = disk_footprint(self.index[slot].len);
        let holder = &self.donors[donor];
        if !holder.is_readable() || holder.hides_disk() || holder.disk.offered_bytes() < bytes {
            return;
        }
        if self.evict_from_disk {
            self.make_room_on_disk(donor, bytes, may_pass);
        }
        let disk = &mut self.donors[donor].disk;
        let Some(extents) = disk.allocate(bytes) else {
            return;
        };
        disk.longest = disk.longest.max(self.index[slot].len);
        let replica = Replica {
            id: self.ids.issue(),
            donor,
            extents,
            disk_seq: Some(disk.enqueue(slot)),
        };
        let copy = self.commit_of(slot, &replica, now);
        self.donors
            .order(donor, PendingOrder::Spill(Spill { source, copy }.into()));
        self.edit_replicas(slot, |all| all.push(replica));
        self.spilled_bytes += self.index[slot].len;
    }

    /// Evicts the copies that were used longest ago, as far as nothing holds them.
    fn make_room_on_disk(&mut self, donor: DonorId, bytes: u64, may_pass: usize) {
        let mut may_pass = may_pass.min(self.donors[donor].disk.copies());
        while self.donors[donor].disk.free_bytes() < bytes
            && may_pass > 0
            && let Some(slot) = self.donors[donor].disk.oldest()
        {
            let object = &self.index[slot];
            // A leaver saves its best objects first, and the rest must not push those off.
            let is_saved = self.donors[donor].is_leaving() && object.is_in_memory_of(donor);
            if object.is_held_on_disk() || is_saved {
                self.requeue_on_disk(slot, donor);
                may_pass -= 1;
            } else {
                self.evict(slot, Miss::Evicted, |it| {
                    it.donor == donor && it.is_on_disk()
                });
            }
        }
    }
}

impl Object {
    /// Whether its copies on disk may not give way.
    fn is_held_on_disk(&self) -> bool {
        self.guards > 0 || self.leased_until.is_some() || self.pin != Pin::None
    }
}

/// One step looks at this many copies for those that lie past the offer, and the next one waits.
const STEP_COPIES: usize = 2048;
const STEP_PAUSE: Duration = Duration::from_millis(10);

impl Catalog {
    /// Takes what a donor now offers, and goes on evicting the copies that lie beyond that.
    pub(crate) fn resize_disk(&mut self, now: Duration, donor: DonorId, offer: DiskOffer) {
        // Its free space is not known before.
        if !self.donors[donor].is_readable() || self.donors[donor].disk.capacity() == 0 {
            return;
        }
        let disk = &mut self.donors[donor].disk;
        let before = disk.capacity();
        disk.resize(offer);
        if self.evict_from_disk && disk.is_overdrawn() && disk.next_step_at <= now {
            disk.next_step_at = now + STEP_PAUSE;
            let end = disk.offered_bytes();
            let is_beyond = |it: &Replica| {
                let mut ends = it.extents.iter().map(|it| it.addr + it.len);
                it.donor == donor && it.is_on_disk() && ends.any(|it| it > end)
            };
            for slot in disk.next_in_scan(STEP_COPIES) {
                let object = &self.index[slot];
                if !object.is_held_on_disk() && object.replicas.iter().any(is_beyond) {
                    self.evict(slot, Miss::Evicted, is_beyond);
                }
            }
        }
        if self.donors[donor].disk.capacity() != before {
            self.measure();
        }
    }
}
