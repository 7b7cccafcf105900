//! Making room in memory: on one donor, or down to the watermark.

use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::{Miss, Status};

use super::Catalog;
use crate::core::donors::Donor;
use crate::core::ids::{DonorId, Slot};
use crate::core::objects::Replica;
use crate::core::policy::Worth;
use crate::core::space::{disk_footprint, footprint};

impl Catalog {
    /// The donor's memory that is free, or would be after evictions.
    pub(crate) fn obtainable_bytes(&self, donor: &Donor) -> u64 {
        donor.space.free_bytes() + donor.evictable_bytes - self.stuck_bytes(donor)
    }

    /// The room that a put may hope for on the donor if it waits.
    pub(crate) fn prospect_bytes(&self, donor: &Donor) -> u64 {
        match donor.is_connected() && donor.leaving.is_none() {
            true => donor.unkept_bytes() - self.stuck_bytes(donor),
            false => 0,
        }
    }

    /// What nothing holds, but may leave memory only for a disk, of which the donor has no more.
    fn stuck_bytes(&self, donor: &Donor) -> u64 {
        let can_spill = || {
            self.disk_room(donor) >= disk_footprint(donor.disk.longest.max(1))
                || donor.also_on_disk.front().is_some()
        };
        match self.evict_from_memory || can_spill() {
            true => 0,
            false => donor.evictable_bytes,
        }
    }

    /// Evicts on `donor` alone until it has room for a new copy of `bytes`. It stops at a victim
    /// that is worth more than `claim`.
    pub(crate) fn make_room_on(
        &mut self,
        now: Duration,
        donor: DonorId,
        bytes: u64,
        claim: Worth,
    ) -> Result<(), Status> {
        self.evict_until(now, donor, claim, |it, donor| {
            bytes + it.reserve_bytes(donor, bytes)
        })
    }

    /// The same for a copy from the donor's own disk, which may take the reserve.
    pub(crate) fn make_room_for_load(
        &mut self,
        now: Duration,
        donor: DonorId,
        bytes: u64,
    ) -> Result<(), Status> {
        self.evict_until(now, donor, Worth::INFINITY, |_, _| bytes)
    }

    /// Whether the donor has room for a new copy of `bytes` with nothing giving way.
    pub(crate) fn has_room(&self, donor: DonorId, bytes: u64) -> bool {
        let donor = &self.donors[donor];
        donor.space.free_bytes() >= bytes.saturating_add(self.reserve_bytes(donor, bytes))
    }

    /// The memory that a new copy of `bytes` must leave free. Where nothing may be dropped, what
    /// lies on a full disk could otherwise never be read again.
    pub(crate) fn reserve_bytes(&self, donor: &Donor, bytes: u64) -> u64 {
        if self.evict_from_memory {
            return 0;
        }
        let reserve = footprint(donor.disk.longest);
        // A copy that is too long to leave that much may have the memory to itself, if it can spill.
        let being_read = disk_footprint(donor.disk.longest) * u64::from(self.evict_from_disk);
        match disk_footprint(bytes) <= self.disk_room(donor).saturating_sub(being_read) {
            true => reserve.min(donor.capacity().saturating_sub(bytes)),
            false => reserve,
        }
    }

    /// The room that the donor's disk has, or may make.
    fn disk_room(&self, donor: &Donor) -> u64 {
        match self.evict_from_disk {
            true => donor.disk.capacity(),
            false => donor.disk.free_bytes(),
        }
    }

    fn evict_until(
        &mut self,
        now: Duration,
        donor: DonorId,
        claim: Worth,
        wanted: impl Fn(&Self, &Donor) -> u64,
    ) -> Result<(), Status> {
        let evicted_before = self.evicted.objects;
        while self.donors[donor].space.free_bytes() < wanted(self, &self.donors[donor]) {
            let has_shed = match self.policy.victim_on(donor.position()) {
                Some((_, worth)) if worth > claim => return Err(Status::Declined),
                Some((victim, _)) => self.shed(now, victim, Some(donor)),
                None => false,
            };
            let on_disk = self.donors[donor].also_on_disk.front();
            if !has_shed && !on_disk.is_some_and(|it| self.move_to_disk(now, it)) {
                return Err(if self.donors[donor].is_busy() {
                    Status::Again
                } else {
                    Status::NoSpace
                });
            }
        }
        self.evicted.rooms += u64::from(self.evicted.objects > evicted_before);
        Ok(())
    }

    /// Evicts the cheapest object of all, and says whether it could.
    pub(crate) fn shed_cheapest(&mut self, now: Duration) -> bool {
        let donors = self
            .donors
            .matching(|it| it.is_readable() && it.evictable_bytes > self.stuck_bytes(it));
        let Some(donor) = self.cheapest(donors) else {
            return false;
        };
        let victim = self.policy.victim_on(donor.position());
        victim.is_some_and(|(victim, _)| self.shed(now, victim, Some(donor)))
    }

    /// About what room costs on a full donor.
    pub(crate) fn price_on(&mut self, donor: DonorId) -> Option<Worth> {
        self.policy
            .price_on(donor.position(), self.donors.connected())
    }

    /// The one of `donors` whose victims are worth least.
    pub(crate) fn cheapest(&mut self, donors: Vec<DonorId>) -> Option<DonorId> {
        let priced = donors
            .into_iter()
            .filter_map(|it| Some((it, self.price_on(it)?)));
        Some(priced.min_by(|a, b| a.1.total_cmp(&b.1))?.0)
    }

    /// Takes `victim` out of the memory of `donor`, or of all donors. With its last copy go the
    /// members of its group that have no more claim to stay. They go to disk where they can.
    /// Says whether it has gone, which it has not if it may not be dropped and finds no disk.
    pub(crate) fn shed(&mut self, now: Duration, victim: Slot, donor: Option<DonorId>) -> bool {
        if let Some(donor) = donor {
            self.policy.note_eviction_on(donor.position());
            if self.is_spare(victim, donor) {
                self.drop_spare(victim, donor);
                return true;
            }
        }
        let mut fellows = SmallVec::<[Slot; 4]>::new();
        if self.index[victim].is_grouped
            && let Some(group) = self.groups.of(victim)
        {
            let is_alike =
                |&it: &Slot| it != victim && self.eviction_state(it) == self.eviction_state(victim);
            fellows.extend(self.groups.members(group).iter().copied().filter(is_alike));
        }
        let has_shed = self.shed_whole(now, victim);
        for fellow in fellows.into_iter().filter(|_| has_shed) {
            self.shed_whole(now, fellow);
        }
        has_shed
    }

    fn shed_whole(&mut self, now: Duration, slot: Slot) -> bool {
        if self.move_to_disk(now, slot) {
            return true;
        }
        if self.evict_from_memory {
            // A copy on the disk of an absent donor may yet come back.
            self.evict(slot, Miss::Evicted, |it| !it.is_on_disk());
        }
        self.evict_from_memory
    }

    /// Whether the copy on `donor` is one of several, and has no disk to go to.
    pub(crate) fn is_spare(&self, slot: Slot, donor: DonorId) -> bool {
        let is_other = |it: &Replica| {
            it.donor != donor && !it.is_on_disk() && !self.donors[it.donor].is_leaving()
        };
        self.index[slot].replicas.len() > 1
            && self.donors[donor].disk.capacity() == 0
            && self.readable_replicas(slot).any(is_other)
    }

    /// The object then wants a copy fewer, or repairs would evict other objects to bring it back.
    pub(crate) fn drop_spare(&mut self, slot: Slot, donor: DonorId) {
        self.drop_replicas(slot, Miss::Evicted, |it| {
            it.donor == donor && !it.is_on_disk()
        });
        let object = &self.index[slot];
        let wanted = usize::from(object.wanted_replicas).min(object.replicas.len());
        self.index.set_wanted_replicas(slot, wanted as u8);
        self.evicted.spares += 1;
    }

    /// Drops the copies that `is_evicted` picks, which counts as an eviction if they were the last.
    pub(crate) fn evict(&mut self, slot: Slot, fate: Miss, is_evicted: impl Fn(&Replica) -> bool) {
        let len = self.index[slot].len;
        if self.drop_replicas(slot, fate, is_evicted) {
            self.evicted.objects += 1;
            self.evicted.bytes += len;
        }
    }
}
