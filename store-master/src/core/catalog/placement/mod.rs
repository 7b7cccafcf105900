//! Making a new object: where its copies go, and what gives way to them.

mod choice;
mod costs;
mod room;

use std::time::Duration;

use store_protocol::limits::MAX_GROUP_MEMBERS;
use store_protocol::{PinAndGroup, Pinning, Status};

use self::room::Chosen;
pub(crate) use self::room::Targets;
use crate::core::catalog::Catalog;
use crate::core::catalog::eviction_state::EvictionState;
use crate::core::catalog::quotas::Allowance;
use crate::core::donors::Donor;
use crate::core::ids::{DonorId, Slot};
use crate::core::objects::{GroupId, Item, Key, Object, Phase, Pin, Replica, UpsertPhase, pin_of};
use crate::core::policy::Worth;
use crate::core::space::{Extents, footprint};

/// What a put wants for all its keys.
pub(crate) struct PlacementOptions<'a> {
    pub(crate) replicas: usize,
    pub(crate) targets: Targets<'a>,
    pub(crate) allowance: Option<Allowance>,
    pub(crate) pinning: Pinning,
    pub(crate) soft_pin_end: Duration,
    /// Whether it has been waiting for room.
    pub(crate) has_waited: bool,
    /// Whether one of its values has had to take the space of the one that it replaces.
    pub(crate) has_displaced: bool,
}

/// One key of a put.
pub(crate) struct NewObject<'a> {
    pub(crate) key: Key<'a>,
    pub(crate) len: u64,
    /// The key's live object.
    pub(crate) replaces: Option<Slot>,
    /// What it inherits if the key has none any more.
    pub(crate) recalled: Option<&'a PinAndGroup>,
    /// Empty for no group, and `None` for that of the object that it replaces.
    pub(crate) group: Option<&'a [u8]>,
    /// The most that a victim may be worth.
    pub(crate) claim: Worth,
}

impl Catalog {
    /// Makes an unfinished object under a key that has none, evicting as needed.
    ///
    /// The space may be that of copies whose donors have yet to forget them.
    pub(crate) fn reserve(
        &mut self,
        now: Duration,
        value: &NewObject<'_>,
        options: &mut PlacementOptions<'_>,
    ) -> Item {
        if value.replaces.is_none() && !self.has_budget_for(value.key.bytes) {
            return Err(Status::IndexFull);
        }
        // Before room is made, which the old object may not outlive.
        let group = self.group_for(value)?;
        let (pin, pin_end) = match (options.pinning, value.replaces) {
            (Pinning::Inherited, Some(old)) => (self.index[old].pin, self.soft_pins.end_of(old)),
            (Pinning::Inherited, None) => value
                .recalled
                .map_or((Pin::None, None), |it| pin_of(it, now)),
            (Pinning::Unpinned, _) => (Pin::None, None),
            (Pinning::Soft, _) => (Pin::Soft, Some(options.soft_pin_end)),
            (Pinning::Hard, _) => (Pin::Hard, None),
        };
        let is_leased = value.replaces.is_some_and(|old| self.is_leased(old, now));

        let charge = value
            .len
            .saturating_mul(options.replicas.min(self.donors.len()) as u64);
        let replaced_bytes = match &options.allowance {
            Some(allowance) => self.make_room_in_quota(now, value.key, charge, allowance)?,
            None => 0,
        };
        let (bytes, copies) = (footprint(value.len), options.replicas);
        let donors = match self.make_room(now, bytes, copies, value.claim, &mut options.targets) {
            Err(status) if value.replaces.is_some() => {
                // The attempt may have pushed it off a disk.
                let old = self.index.find(value.key, Phase::Live).ok_or(status)?;
                // Room that may come is worth a short wait, unless this same put has just taken it.
                let is_due = status == Status::NoSpace && !self.is_expiring
                    || options.has_displaced
                    || options.has_waited && self.upserts.is_overdue(&self.index, old, now);
                if !is_due {
                    return Err(status);
                }
                self.displace(old, now, bytes, status)?;
                (options.has_displaced, options.targets.refused) = (true, None);
                self.make_room(now, bytes, copies, value.claim, &mut options.targets)?
            }
            donors => donors?,
        };
        let version = self.ids.issue();
        let place =
            |donor| Replica::in_memory(self.ids.issue(), donor, self.allocate(donor, bytes));
        let replicas = donors.into_iter().map(place);
        let object = Object {
            version,
            len: value.len,
            replicas: replicas.collect(),
            wanted_replicas: options.replicas as u8,
            phase: Phase::Writing,
            leased_until: None,
            guards: 0,
            pin,
            is_grouped: group.is_some(),
        };
        let has_old = |catalog: &Self| catalog.index.find(value.key, Phase::Live).is_some();
        if let Some(allowance) = &mut options.allowance
            && has_old(self)
        {
            allowance.replaced_bytes += replaced_bytes;
        }
        let slot = self.insert(value.key, object, pin_end, group);
        if is_leased {
            self.lease(slot, now);
        }
        match value.replaces {
            Some(_) if has_old(self) => self.upserts.end(&self.index, slot),
            Some(_) => {
                _ = self
                    .upserts
                    .enter(&self.index, slot, UpsertPhase::Writing, now)
            }
            None => {}
        }
        Ok(slot)
    }

    /// Finds space on a donor that passes `test` for one more copy of an object that cannot be evicted.
    pub(crate) fn reserve_copy(
        &mut self,
        now: Duration,
        slot: Slot,
        test: impl Fn(&Donor) -> bool,
    ) -> Result<(DonorId, Extents), Status> {
        let object = &self.index[slot];
        let bytes = footprint(object.len);
        let holders: Chosen = object.replicas.iter().map(|it| it.donor).collect();
        let donor = self.make_room_beside(now, bytes, &holders, test)?;
        Ok((donor, self.allocate(donor, bytes)))
    }

    /// Finds `bytes` on `donor`, whatever gives way.
    pub(crate) fn reserve_on(
        &mut self,
        now: Duration,
        donor: DonorId,
        bytes: u64,
    ) -> Result<Extents, Status> {
        self.make_room_on(now, donor, bytes, Worth::INFINITY)?;
        Ok(self.allocate(donor, bytes))
    }

    /// Finds memory on `donor` for an object on its disk that cannot be evicted. Like a put, a load
    /// waits for readers and writers, and not for leases or pins.
    pub(crate) fn reserve_load(
        &mut self,
        now: Duration,
        slot: Slot,
        donor: DonorId,
    ) -> Result<Extents, Status> {
        let bytes = footprint(self.index[slot].len);
        if self.donors[donor].capacity() < bytes {
            return Err(Status::NoSpace);
        } else if !self.donors[donor].takes_loads(now) {
            return Err(Status::Again);
        }
        self.move_kept(now, bytes, |id, _| id == donor);
        if self.obtainable_bytes(&self.donors[donor]) >= bytes {
            self.make_room_for_load(now, donor, bytes)?;
            Ok(self.allocate(donor, bytes))
        } else if self.donors[donor].unkept_bytes() >= bytes || self.is_expiring {
            Err(Status::Again)
        } else {
            Err(Status::NoSpace)
        }
    }

    fn allocate(&mut self, donor: DonorId, bytes: u64) -> Extents {
        let extents = self.donors[donor].space.allocate(bytes);
        extents.expect("room was made for it")
    }

    fn group_for(&self, value: &NewObject<'_>) -> Result<Option<GroupId>, Status> {
        let inherited = value.replaces.and_then(|old| self.groups.of(old));
        let recalled = value.recalled.filter(|_| value.replaces.is_none());
        let named = match value.group.or(recalled.map(|it| &it.group[..])) {
            None => return Ok(inherited.cloned()),
            Some([]) => return Ok(None),
            Some(name) => GroupId::new(value.key.tenant, name),
        };
        let has_room =
            inherited == Some(&named) || self.groups.members(&named).len() < MAX_GROUP_MEMBERS;
        has_room.then_some(Some(named)).ok_or(Status::GroupFull)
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
        let (kept, unoffered) = match self.eviction_state(old) {
            EvictionState::Kept { .. } => (own, own),
            EvictionState::Busy => (0, own),
            EvictionState::Evictable { .. } | EvictionState::OnDisk => (0, 0),
        };
        let fits = |donor: &Donor| match self.evict_from_memory {
            true => self.obtainable_bytes(donor) + unoffered >= bytes,
            // No disk is sure to take anything else.
            false => {
                (donor.space.free_bytes() + own).saturating_sub(self.reserve_bytes(donor, bytes))
                    >= bytes
            }
        };
        let may_fit = |donor: &Donor| match self.evict_from_memory {
            true => self.prospect_bytes(donor) + kept >= bytes,
            false => fits(donor),
        };
        let donors = || object.memory_replicas().map(|it| &self.donors[it.donor]);
        if donors().any(|it| it.takes_puts(now) && fits(it)) {
            if object.guards > 0 {
                self.upserts
                    .enter(&self.index, old, UpsertPhase::Draining, now);
                return Err(Status::Again);
            }
            self.retire(old);
            Ok(())
        } else if donors().any(|it| it.is_connected() && may_fit(it)) {
            Err(Status::Again)
        } else {
            Err(refusal)
        }
    }
}
