//! Making a new object: where its copies go, and what gives way to them.

use std::time::Duration;

use smallvec::{SmallVec, smallvec};
use store_protocol::limits::MAX_GROUP_MEMBERS;
use store_protocol::{Pinning, Status};

use super::allocator::{Extents, footprint};
use super::catalog::{Catalog, Item, Standing};
use super::donors::{Donor, DonorId};
use super::groups::GroupId;
use super::ids::Ids;
use super::index::{Object, Phase, Replica, Slot};
use super::pins::Pin;
use super::tenants::Key;

/// What a put wants for all its keys.
pub(super) struct Wishes<'a> {
    pub(super) replicas: usize,
    pub(super) avoid: &'a [u64],
    /// Best first.
    pub(super) prefer: &'a [DonorId],
    pub(super) pinning: Pinning,
    pub(super) soft_pin_end: Duration,
    /// Whether one of its values has had to take the space of the one that it replaces.
    pub(super) has_displaced: bool,
}

/// One key of a put.
pub(super) struct Value<'a> {
    pub(super) key: Key<'a>,
    pub(super) len: u64,
    /// The key's live object.
    pub(super) replaces: Option<Slot>,
    /// Empty for no group, and `None` for that of the object that it replaces.
    pub(super) group: Option<&'a [u8]>,
}

type Choice = SmallVec<[DonorId; 16]>;

impl Catalog {
    /// Makes an unfinished object under a key that has none, evicting as needed.
    ///
    /// The space may be that of copies whose donors have yet to forget them.
    pub(super) fn reserve(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        value: &Value<'_>,
        wishes: &mut Wishes<'_>,
    ) -> Item {
        if value.replaces.is_none() && !self.has_budget_for(value.key.bytes) {
            return Err(Status::IndexFull);
        }
        // Before room is made, which the old object may not outlive.
        let group = self.group_for(value)?;
        let (pin, pin_end) = match (wishes.pinning, value.replaces) {
            (Pinning::Inherited, Some(old)) => (self.index[old].pin, self.soft_pins.end_of(old)),
            (Pinning::Inherited | Pinning::Unpinned, _) => (Pin::None, None),
            (Pinning::Soft, _) => (Pin::Soft, Some(wishes.soft_pin_end)),
            (Pinning::Hard, _) => (Pin::Hard, None),
        };
        let is_leased = value.replaces.is_some_and(|old| self.is_leased(old, now));

        let bytes = footprint(value.len);
        let donors = match self.make_room(now, ids, bytes, wishes) {
            // Room that may come is worth the wait, unless it is what this same put has just taken.
            Err(status)
                if value.replaces.is_some()
                    && (status == Status::NoSpace || wishes.has_displaced) =>
            {
                // The attempt may have pushed it off a disk.
                let old = self.index.find(value.key, Phase::Live).ok_or(status)?;
                self.displace(old, now, bytes, status)?;
                wishes.has_displaced = true;
                self.make_room(now, ids, bytes, wishes)?
            }
            donors => donors?,
        };
        let version = ids.issue();
        let replicas = donors.into_iter().filter_map(|donor| {
            let extents = self.donors[donor].space.allocate(bytes)?;
            Some(Replica::in_memory(ids.issue(), donor, extents))
        });
        let object = Object {
            key: value.key.bytes.into(),
            tenant: value.key.tenant,
            version,
            len: value.len,
            replicas: replicas.collect(),
            wanted_replicas: wishes.replicas as u8,
            phase: Phase::Writing,
            leased_until: None,
            guards: 0,
            pin,
            is_grouped: group.is_some(),
        };
        let slot = self.insert(object, pin_end, group);
        if is_leased {
            self.lease(slot, now);
        }
        Ok(slot)
    }

    /// Finds space for one more copy of an object that cannot be evicted.
    pub(super) fn reserve_copy(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        slot: Slot,
    ) -> Result<(DonorId, Extents), Status> {
        let object = &self.index[slot];
        let bytes = footprint(object.len);
        let holders: Choice = object.replicas.iter().map(|it| it.donor).collect();
        let mut able = self.able_donors(now, bytes, &holders)?;

        let is_staying = |&&id: &&DonorId| !self.donors[id].is_leaving();
        let hosts = holders.iter().filter(is_staying);
        let hosts: SmallVec<[_; 4]> = hosts.map(|&id| self.donors[id].host()).collect();
        narrow(&mut able, |id| !hosts.contains(&self.donors[id].host()));
        drop(hosts);

        // Eviction spans the store, so filling a much smaller donor would empty the larger ones.
        let capacity = |ids: &Choice| {
            ids.iter()
                .map(|&id| self.donors[id].capacity())
                .sum::<u64>()
        };
        let may_evict = capacity(&able) >= capacity(&holders) / holders.len() as u64 / 2;
        if !may_evict && self.with_room(&able, bytes).is_empty() {
            return Err(Status::NoSpace);
        }
        Ok(self.allocate_on_one_of(now, ids, able, bytes))
    }

    /// Finds memory on `donor` for an object on its disk that cannot be evicted. Like a put, a load
    /// waits for readers and writers, and not for leases or pins.
    pub(super) fn reserve_load(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        slot: Slot,
        donor: DonorId,
    ) -> Result<Extents, Status> {
        let bytes = footprint(self.index[slot].len);
        if self.donors[donor].capacity() < bytes {
            return Err(Status::NoSpace);
        } else if !self.donors[donor].takes_loads(now) {
            return Err(Status::Again);
        }
        self.move_kept(now, ids, bytes, |id, _| id == donor);
        if self.donors[donor].obtainable_bytes() >= bytes {
            Ok(self.allocate_on_one_of(now, ids, smallvec![donor], bytes).1)
        } else if self.donors[donor].unkept_bytes() >= bytes {
            Err(Status::Again)
        } else {
            Err(Status::NoSpace)
        }
    }

    fn allocate_on_one_of(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        able: Choice,
        bytes: u64,
    ) -> (DonorId, Extents) {
        let donor = self.choose(now, ids, able, bytes, 1, &[])[0];
        let extents = self.donors[donor].space.allocate(bytes);
        (donor, extents.expect("it was chosen for its room"))
    }

    fn group_for(&self, value: &Value<'_>) -> Result<Option<GroupId>, Status> {
        let inherited = value.replaces.and_then(|old| self.groups.of(old));
        let named = match value.group {
            None => return Ok(inherited.cloned()),
            Some([]) => return Ok(None),
            Some(name) => GroupId::new(value.key.tenant, name),
        };
        let has_seat =
            inherited == Some(&named) || self.groups.members(&named).len() < MAX_GROUP_MEMBERS;
        has_seat.then_some(Some(named)).ok_or(Status::GroupFull)
    }

    /// Retires `old` for a replacement that has no room beside it, if that is sure to make room.
    /// Otherwise it stays, and the put waits or gets its `refusal`.
    fn displace(
        &mut self,
        old: Slot,
        now: Duration,
        bytes: u64,
        refusal: Status,
    ) -> Result<(), Status> {
        let object = &self.index[old];
        let own = footprint(object.len);
        let (kept, unoffered) = match self.standing(old) {
            Standing::Kept { .. } => (own, own),
            Standing::Busy => (0, own),
            Standing::Evictable(_) | Standing::OnDisk => (0, 0),
        };
        let donors = || object.memory_replicas().map(|it| &self.donors[it.donor]);
        let fits =
            |donor: &Donor| donor.takes_puts(now) && donor.obtainable_bytes() + unoffered >= bytes;
        if object.guards == 0 && donors().any(fits) {
            self.retire(old);
            Ok(())
        } else if donors()
            .any(|donor| donor.is_connected() && donor.prospect_bytes() + kept >= bytes)
        {
            Err(Status::Again)
        } else {
            Err(refusal)
        }
    }

    /// Chooses donors that have `bytes` free. It evicts only once that is sure to be enough.
    fn make_room(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        bytes: u64,
        wishes: &Wishes<'_>,
    ) -> Result<Choice, Status> {
        if self.has_disks {
            self.move_kept(now, ids, bytes, |_, donor| donor.takes_puts(now));
        }
        let mut able = self.able_donors(now, bytes, &[])?;
        narrow(&mut able, |id| {
            !wishes.avoid.contains(&self.donors[id].site.donor)
        });
        Ok(self.choose(now, ids, able, bytes, wishes.replicas, wishes.prefer))
    }

    /// The donors other than `except` that can have `bytes` free right now.
    fn able_donors(&self, now: Duration, bytes: u64, except: &[DonorId]) -> Result<Choice, Status> {
        let others = || self.donors.iter().filter(|(id, _)| !except.contains(id));
        let able = others().filter(|(_, it)| it.takes_puts(now) && it.obtainable_bytes() >= bytes);
        let able: Choice = able.map(|(id, _)| id).collect();
        if !able.is_empty() {
            Ok(able)
        } else if others().any(|(_, donor)| donor.prospect_bytes() >= bytes) {
            Err(Status::Again)
        } else {
            Err(Status::NoSpace)
        }
    }

    /// Picks up to `count` of the `able` donors, on as many hosts as they allow, and evicts until
    /// each has `bytes` free.
    fn choose(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        able: Choice,
        bytes: u64,
        count: usize,
        prefer: &[DonorId],
    ) -> Choice {
        let count = count.min(able.len());
        let hosts = self.count_hosts(&able, count);
        let evicted_before = self.evicted.objects;
        let mut roomy = loop {
            let roomy = self.with_room(&able, bytes);
            if roomy.len() >= count && self.count_hosts(&roomy, count) == hosts {
                break roomy;
            }
            assert!(
                self.evict_next(now, ids),
                "an able donor has evictable bytes"
            );
        };
        self.evicted.rooms += u64::from(self.evicted.objects > evicted_before);

        let free_share = |id: DonorId| {
            let donor = &self.donors[id];
            donor.space.free_bytes() as f64 / donor.capacity() as f64
        };
        let rank = |id: DonorId| prefer.iter().take_while(|&&it| it != id).count();
        let mut chosen = Choice::new();
        while chosen.len() < count {
            let is_doubled = |id: DonorId| chosen.iter().any(|&it| self.share_a_host(it, id));
            let best = roomy.iter().copied().min_by(|&a, &b| {
                let emptiest_first = free_share(b).total_cmp(&free_share(a));
                let suitability = |id| (rank(id), is_doubled(id));
                suitability(a).cmp(&suitability(b)).then(emptiest_first)
            });
            roomy.retain(|id| Some(*id) != best);
            chosen.extend(best);
        }
        chosen
    }

    fn with_room(&self, donors: &[DonorId], bytes: u64) -> Choice {
        let has_room = |&id: &DonorId| self.donors[id].space.free_bytes() >= bytes;
        donors.iter().copied().filter(has_room).collect()
    }

    /// The hosts of `donors`, up to `limit`.
    fn count_hosts(&self, donors: &[DonorId], limit: usize) -> usize {
        let mut distinct = Choice::new();
        for &id in donors {
            if distinct.len() == limit {
                break;
            }
            if !distinct.iter().any(|&it| self.share_a_host(it, id)) {
                distinct.push(id);
            }
        }
        distinct.len()
    }

    fn share_a_host(&self, a: DonorId, b: DonorId) -> bool {
        self.donors[a].host() == self.donors[b].host()
    }

    /// Evicts the policy's victim, and the members of its group that have no more claim to stay.
    /// They go to disk where they can. Says whether there was a victim.
    pub(super) fn evict_next(&mut self, now: Duration, ids: &mut Ids) -> bool {
        let Some(victim) = self.policy.victim() else {
            return false;
        };
        let mut victims = SmallVec::<[Slot; 4]>::from_slice(&[victim]);
        if self.index[victim].is_grouped
            && let Some(group) = self.groups.of(victim)
        {
            let is_alike = |&it: &Slot| it != victim && self.standing(it) == self.standing(victim);
            victims.extend(self.groups.members(group).iter().copied().filter(is_alike));
        }
        for victim in victims {
            if !self.move_to_disk(now, ids, victim) {
                self.policy.evicted(victim, &self.index[victim].key);
                // A copy on the disk of an absent donor may yet come back.
                self.evict(victim, |it| !it.is_on_disk());
            }
        }
        true
    }

    /// Drops the copies that `is_evicted` picks, which counts as an eviction if they were the last.
    pub(super) fn evict(&mut self, slot: Slot, is_evicted: impl Fn(&Replica) -> bool) {
        let len = self.index[slot].len;
        if self.drop_replicas(slot, is_evicted) {
            self.evicted.objects += 1;
            self.evicted.bytes += len;
        }
    }
}

/// Keeps the donors that pass `test`, unless none does.
fn narrow(donors: &mut Choice, test: impl Fn(DonorId) -> bool) {
    if donors.iter().any(|&id| test(id)) {
        donors.retain(|id| test(*id));
    }
}
