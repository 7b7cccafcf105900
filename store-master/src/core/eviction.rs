//! Making room in memory: on one donor, within one tenant's quota, or down to the watermark.

use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::{Miss, Status};

use super::catalog::Catalog;
use super::donors::{Donor, DonorId};
use super::ids::Ids;
use super::index::{Phase, Replica, Slot};
use super::policy::Worth;
use super::tenants::{Key, TenantId};

impl Catalog {
    /// The donor's memory that is free, or would be after evictions.
    pub(super) fn obtainable_bytes(&self, donor: &Donor) -> u64 {
        donor.space.free_bytes() + donor.evictable_bytes - self.stuck_bytes(donor)
    }

    /// The room that a put may hope for on the donor if it waits.
    pub(super) fn prospect_bytes(&self, donor: &Donor) -> u64 {
        match donor.is_connected() && donor.farewell.is_none() {
            true => donor.unkept_bytes() - self.stuck_bytes(donor),
            false => 0,
        }
    }

    /// What nothing holds, but may leave memory only for a disk that the donor does not have.
    fn stuck_bytes(&self, donor: &Donor) -> u64 {
        match self.evict_from_memory || donor.disk.capacity() > 0 {
            true => 0,
            false => donor.evictable_bytes,
        }
    }

    /// Evicts on `donor` alone until it has `bytes` free. It stops at a victim that is worth more
    /// than `claim`, or that may not be dropped and finds no disk.
    pub(super) fn clear(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        donor: DonorId,
        bytes: u64,
        claim: Worth,
    ) -> Result<(), Status> {
        let evicted_before = self.evicted.objects;
        while self.donors[donor].space.free_bytes() < bytes {
            let (victim, worth) = self
                .policy
                .victim_on(donor.position())
                .ok_or(Status::NoSpace)?;
            if worth > claim {
                return Err(Status::Declined);
            }
            self.shed(now, ids, victim, Some(donor))?;
        }
        self.evicted.rooms += u64::from(self.evicted.objects > evicted_before);
        Ok(())
    }

    /// Evicts the tenant's own objects until its quota has room for `bytes` more under `key`. Of a
    /// tenant that is over its quota already it evicts only as much as that.
    pub(super) fn make_room_in_quota(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        key: Key<'_>,
        bytes: u64,
    ) -> Result<(), Status> {
        let (tenant, account) = (key.tenant, &self.tenants[key.tenant]);
        let (quota, finished) = (
            self.tenants.effective_quota(tenant),
            account.finished_bytes(),
        );
        let limit = quota.max(finished);
        loop {
            let account = &self.tenants[tenant];
            let old = self.index.find(key, Phase::Live);
            let replaced = old.map_or(0, |old| self.index[old].charge());
            let after = (account.charged_bytes - replaced).saturating_add(bytes);
            if bytes > quota {
                return Err(Status::OverQuota);
            } else if after <= limit {
                return Ok(());
            } else if after.saturating_sub(account.evictable_bytes) > limit {
                let may_wait = account.kept_bytes.saturating_sub(replaced) + bytes <= limit;
                return Err(if may_wait {
                    Status::Again
                } else {
                    Status::OverQuota
                });
            } else if !self.shed_from(now, ids, tenant) {
                return Err(Status::OverQuota);
            }
        }
    }

    /// Evicts the tenant's cheapest object, and says whether it could.
    pub(super) fn shed_from(&mut self, now: Duration, ids: &mut Ids, tenant: TenantId) -> bool {
        let Some((victim, _)) = self.policy.victim_of(tenant.position()) else {
            return false;
        };
        let charged = self.tenants[tenant].charged_bytes;
        let has_shed = self.shed(now, ids, victim, None).is_ok();
        let account = &mut self.tenants[tenant];
        account.quota_evicted_bytes += charged - account.charged_bytes;
        has_shed
    }

    /// Evicts the cheapest object of all, and says whether it could.
    pub(super) fn shed_cheapest(&mut self, now: Duration, ids: &mut Ids) -> bool {
        let donors = self
            .donors
            .matching(|it| it.is_readable() && self.stuck_bytes(it) == 0);
        let Some(donor) = self.cheapest(donors) else {
            return false;
        };
        let victim = self.policy.victim_on(donor.position());
        victim.is_some_and(|(victim, _)| self.shed(now, ids, victim, Some(donor)).is_ok())
    }

    /// About what room costs on a full donor.
    pub(super) fn price_on(&mut self, donor: DonorId) -> Option<Worth> {
        self.policy
            .price_on(donor.position(), self.donors.connected())
    }

    /// The one of `donors` whose victims are worth least.
    pub(super) fn cheapest(&mut self, donors: Vec<DonorId>) -> Option<DonorId> {
        let priced = donors
            .into_iter()
            .filter_map(|it| Some((it, self.price_on(it)?)));
        Some(priced.min_by(|a, b| a.1.total_cmp(&b.1))?.0)
    }

    /// Takes `victim` out of the memory of `donor`, or of all donors. With its last copy go the
    /// members of its group that have no more claim to stay. They go to disk where they can.
    fn shed(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        victim: Slot,
        donor: Option<DonorId>,
    ) -> Result<(), Status> {
        donor
            .into_iter()
            .for_each(|it| self.policy.note_eviction_on(it.position()));
        if let Some(donor) = donor.filter(|&it| self.is_spare(victim, it)) {
            self.drop_spare(victim, donor);
            self.evicted.spares += 1;
            return Ok(());
        }
        let mut fellows = SmallVec::<[Slot; 4]>::new();
        if self.index[victim].is_grouped
            && let Some(group) = self.groups.of(victim)
        {
            let is_alike = |&it: &Slot| it != victim && self.standing(it) == self.standing(victim);
            fellows.extend(self.groups.members(group).iter().copied().filter(is_alike));
        }
        self.shed_whole(now, ids, victim)?;
        fellows
            .into_iter()
            .for_each(|it| _ = self.shed_whole(now, ids, it));
        Ok(())
    }

    fn shed_whole(&mut self, now: Duration, ids: &mut Ids, slot: Slot) -> Result<(), Status> {
        if self.move_to_disk(now, ids, slot) {
            return Ok(());
        } else if !self.evict_from_memory {
            return Err(Status::NoSpace);
        }
        // A copy on the disk of an absent donor may yet come back.
        self.evict(slot, Miss::Evicted, |it| !it.is_on_disk());
        Ok(())
    }

    /// Whether the copy on `donor` is one of several, and has no disk to go to.
    fn is_spare(&self, slot: Slot, donor: DonorId) -> bool {
        let is_other = |it: &Replica| {
            it.donor != donor && !it.is_on_disk() && !self.donors[it.donor].is_leaving()
        };
        self.index[slot].replicas.len() > 1
            && self.donors[donor].disk.capacity() == 0
            && self.readable_replicas(slot).any(is_other)
    }

    /// The object then wants a copy fewer, or repairs would evict other objects to bring it back.
    pub(super) fn drop_spare(&mut self, slot: Slot, donor: DonorId) {
        self.drop_replicas(slot, Miss::Evicted, |it| {
            it.donor == donor && !it.is_on_disk()
        });
        let object = &self.index[slot];
        let wanted = usize::from(object.wanted_replicas).min(object.replicas.len());
        self.index.set_wanted_replicas(slot, wanted as u8);
    }

    /// Drops the copies that `is_evicted` picks, which counts as an eviction if they were the last.
    pub(super) fn evict(&mut self, slot: Slot, fate: Miss, is_evicted: impl Fn(&Replica) -> bool) {
        let len = self.index[slot].len;
        if self.drop_replicas(slot, fate, is_evicted) {
            self.evicted.objects += 1;
            self.evicted.bytes += len;
        }
    }
}
