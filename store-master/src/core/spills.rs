//! Moving objects from memory to their donors' disks, and what gives way to them there.
//!
//! A spill is in the index at once, and its memory is free at once. That is safe because the donor
//! takes the bytes out before it acknowledges the forget that follows, which any new writer awaits.

use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::{Commit, Miss, Spill};

use super::catalog::Catalog;
use super::disk::footprint;
use super::donor::Donor;
use super::donors::DonorId;
use super::ids::Ids;
use super::index::{Object, Phase, Replica, Slot};
use super::pins::Pin;
use super::stream::PendingOrder;

/// The held copies that one spill passes over before it gives up on a full disk.
const MAX_PASSED: usize = 64;

impl Catalog {
    /// Takes an unguarded object out of memory, if that leaves it on a disk, and says whether it did.
    pub(super) fn move_to_disk(&mut self, now: Duration, ids: &mut Ids, slot: Slot) -> bool {
        if !self.has_disks {
            return false;
        }
        let holders = self.index[slot].memory_replicas().map(|it| it.donor);
        for donor in holders.collect::<SmallVec<[_; 4]>>() {
            if !self.requeue_on_disk(slot, donor) {
                self.spill(now, ids, slot, donor, MAX_PASSED);
            }
        }
        let is_on_disk = self.readable_replicas(slot).any(Replica::is_on_disk);
        if is_on_disk {
            self.drop_replicas(slot, Miss::Evicted, |it| !it.is_on_disk());
        }
        is_on_disk
    }

    /// Copies an object from a leaving donor's memory to its disk, and says whether it found room.
    pub(super) fn spill_for_leaver(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        slot: Slot,
        leaver: DonorId,
    ) -> bool {
        self.spill(now, ids, slot, leaver, usize::MAX);
        self.readable_replicas(slot).any(Replica::is_on_disk)
    }

    /// Frees memory that eviction cannot, until one of the donors that `is_wanted` picks can have
    /// `bytes` free: a lease or a soft pin keeps an object, but not in memory.
    pub(super) fn move_kept(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        bytes: u64,
        is_wanted: impl Fn(DonorId, &Donor) -> bool,
    ) {
        while let Some(donor) = self.donor_to_relieve(bytes, &is_wanted)
            && let Some(slot) = self.donors[donor].movable.pick()
        {
            self.move_to_disk(now, ids, slot);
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
        let (fullest, _) = fit.max_by_key(|(_, it)| it.movable.untried())?;
        Some(fullest)
    }

    pub(super) fn requeue_on_disks(&mut self, slot: Slot) {
        let holders = self.index[slot].disk_replicas().map(|it| it.donor);
        for donor in holders.collect::<SmallVec<[_; 4]>>() {
            self.requeue_on_disk(slot, donor);
        }
    }

    /// Makes the object's copy on that donor's disk the last to give way. Says whether it has one.
    fn requeue_on_disk(&mut self, slot: Slot, donor: DonorId) -> bool {
        let copies = self.index[slot].replicas.iter_mut();
        let mut turns = copies
            .filter(|it| it.donor == donor)
            .flat_map(|it| &mut it.turn);
        let Some(turn) = turns.next() else {
            return false;
        };
        let disk = &mut self.donors[donor].disk;
        disk.dequeue(*turn, slot);
        *turn = disk.enqueue(slot);
        true
    }

    /// Takes a donor's word that `copy` is not on its disk after all. Says whether it still has the
    /// object in memory, as a leaver does.
    pub(super) fn drop_unwritten(&mut self, donor: DonorId, copy: &Commit) -> bool {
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
    fn spill(&mut self, now: Duration, ids: &mut Ids, slot: Slot, donor: DonorId, may_pass: usize) {
        let source = self.index[slot]
            .memory_replicas()
            .find(|it| it.donor == donor);
        let source = source.expect("it is in that donor's memory").id;
        let bytes = footprint(self.index[slot].len);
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
            id: ids.issue(),
            donor,
            extents,
            turn: Some(disk.enqueue(slot)),
        };
        let copy = self.commit_of(slot, &replica, now);
        self.donors
            .charge(donor, PendingOrder::Spill(Spill { source, copy }.into()));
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
    pub(super) fn is_held_on_disk(&self) -> bool {
        self.guards > 0 || self.leased_until.is_some() || self.pin != Pin::None
    }
}
