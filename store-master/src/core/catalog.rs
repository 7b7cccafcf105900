//! The life of an object, from its reservation to the freeing of its space.

use std::time::Duration;

use hashbrown::HashSet;
use smallvec::SmallVec;
use store_protocol::{self as wire, Id, Keys, Located, Placement, Status};

use super::allocator::footprint;
use super::donors::{DonorId, Donors};
use super::groups::Groups;
use super::index::{Index, Object, Phase, Replica, Slot};
use super::list::List;
use super::pins::{Pin, SoftPins};
use super::policy::{Lru, Policy, Tier};
use crate::Config;

/// One key of a batch: its object, or why it has none.
pub(super) type Item = Result<Slot, Status>;

/// Keeps the index, the eviction policy and the donors' accounts in step.
pub(super) struct Catalog {
    pub(super) index: Index,
    pub(super) donors: Donors,
    pub(super) policy: Box<dyn Policy>,
    pub(super) evicted: Evicted,
    pub(super) soft_pins: SoftPins,
    pub(super) groups: Groups,
    pub(super) max_objects: usize,
    /// Leased objects. All leases are equally long, so this is the order in which they end.
    leases: List,
    lease: Duration,
    evict_soft_pinned: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Evicted {
    pub(super) objects: u64,
    pub(super) bytes: u64,
    /// The values for which this made room.
    pub(super) rooms: u64,
}

/// What a put that needs room can expect of an object's space.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Evictable(Tier),
    /// Leased or pinned, and so not worth waiting for.
    Kept,
    /// Held for a moment, by a writer or by readers.
    Busy,
}

impl Catalog {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            index: Index::default(),
            donors: Donors::default(),
            policy: Box::new(Lru::default()),
            evicted: Evicted::default(),
            soft_pins: SoftPins::default(),
            groups: Groups::default(),
            evict_soft_pinned: config.evict_soft_pinned,
            leases: List::default(),
            lease: config.lease,
            max_objects: config.max_objects as usize,
        }
    }

    /// The object that readers see under `key`.
    pub(super) fn find_live(&self, key: &[u8]) -> Item {
        if !Keys::is_valid(key) {
            return Err(Status::InvalidKey);
        }
        self.index.find(key, Phase::Live).ok_or(Status::NotFound)
    }

    pub(super) fn standing(&self, slot: Slot) -> Standing {
        Standing::of(&self.index[slot], self.evict_soft_pinned)
    }

    /// Takes from an unfinished object the copies that `is_lost` picks. Their space is free at
    /// once if no writer was told of it, and otherwise when that writer's token is fenced.
    pub(super) fn give_up(&mut self, slot: Slot, writer: Option<Id>, is_lost: impl Fn(Id) -> bool) {
        self.index[slot].replicas.retain(|replica| {
            if !is_lost(replica.id) {
                return true;
            }
            let extents = std::mem::take(&mut replica.extents);
            match writer {
                Some(token) => self.donors.fence_then_free(replica.donor, token, extents),
                None => self.donors[replica.donor].space.free(&extents),
            }
            false
        });
    }

    /// Ends an object's put: if it has a copy left it becomes its key's value, and otherwise it goes.
    pub(super) fn conclude(&mut self, slot: Slot, now: Duration) -> Item {
        if self.index[slot].replicas.is_empty() {
            self.retire(slot);
            return Err(Status::Again);
        }
        if let Some(old) = self.index.find(&self.index[slot].key, Phase::Live) {
            // Whoever saw that the key exists may still mean to get it.
            if self.is_leased(old, now) {
                self.lease(slot, now);
            }
            self.retire(old);
        }
        self.update(slot, |object| object.phase = Phase::Live);
        Ok(slot)
    }

    /// Leases the objects that one call found, and the rest of their groups.
    pub(super) fn lease_all(&mut self, hits: &[Slot], now: Duration) {
        let grouped = hits.iter().filter(|&&slot| self.index[slot].is_grouped);
        let groups = grouped.filter_map(|&slot| self.groups.of(slot));
        // Members share one copy of their group's id, which may be too long to compare for each hit.
        let mut seen = HashSet::new();
        let groups = groups.filter(|it| seen.insert(it.as_ptr()));
        let members = groups.flat_map(|it| self.groups.members(it));
        let is_live = |&slot: &Slot| self.index[slot].phase == Phase::Live;
        let members: Vec<_> = members.copied().filter(is_live).collect();
        for slots in [&members, hits] {
            slots.iter().for_each(|&slot| self.lease(slot, now));
            self.mark_used(slots);
        }
    }

    pub(super) fn mark_used(&mut self, batch: &[Slot]) {
        let tier_of = |slot: Slot| match self.index[slot].pin {
            Pin::Soft => Tier::SoftPinned,
            _ => Tier::Plain,
        };
        self.policy.used(batch, &tier_of);
    }

    pub(super) fn lease(&mut self, slot: Slot, now: Duration) {
        if !self.lease.is_zero() {
            let until = Some(now + self.lease);
            self.update(slot, |object| object.leased_until = until);
            self.leases.push_back(0, slot);
        }
    }

    pub(super) fn is_leased(&self, slot: Slot, now: Duration) -> bool {
        self.index[slot].leased_until > Some(now)
    }

    pub(super) fn expire_leases_and_pins(&mut self, now: Duration) {
        while let Some(slot) = self.soft_pins.pop_ended(now) {
            self.update(slot, |object| object.pin = Pin::None);
        }
        while let Some(slot) = self
            .leases
            .front()
            .filter(|&slot| !self.is_leased(slot, now))
        {
            self.leases.remove(slot);
            self.update(slot, |object| object.leased_until = None);
        }
    }

    pub(super) fn guard(&mut self, slot: Slot) {
        self.update(slot, |object| object.guards += 1);
    }

    pub(super) fn unguard(&mut self, slot: Slot) {
        self.update(slot, |object| object.guards -= 1);
        self.free_if_unused(slot);
    }

    /// Takes an object's key from it, and has its donors forget it.
    pub(super) fn retire(&mut self, slot: Slot) {
        self.update(slot, |object| object.phase = Phase::Retired);
        self.leases.remove(slot);
        if self.index[slot].pin == Pin::Soft {
            self.soft_pins.remove(slot);
        }
        if self.index[slot].is_grouped {
            self.groups.leave(slot);
        }
        let key_hash = self.index.unlist(slot);
        for replica in &self.index[slot].replicas {
            self.donors.forget(replica.donor, replica.id, key_hash);
        }
        self.free_if_unused(slot);
    }

    /// Takes every copy on `donor` out of the index, and retires the objects that had no other.
    pub(super) fn drop_copies_on(&mut self, donor: DonorId) {
        let is_there = |replica: &Replica| replica.donor == donor;
        let objects = self.index.iter();
        let touched = objects.filter(|(_, object)| object.replicas.iter().any(is_there));
        for slot in touched.map(|(slot, _)| slot).collect::<Vec<_>>() {
            let object = &mut self.index[slot];
            object.replicas.retain(|replica| !is_there(replica));
            if object.replicas.is_empty() && object.phase == Phase::Live {
                self.retire(slot);
            }
        }
    }

    /// The donors of the copies of `items`, with repeats.
    pub(super) fn donors_of(&self, items: &[Item]) -> Vec<DonorId> {
        let slots = items.iter().flatten();
        let replicas = slots.flat_map(|&slot| &self.index[slot].replicas);
        replicas.map(|replica| replica.donor).collect()
    }

    /// The donors whose manifests may still list a retired copy under one of `keys`.
    pub(super) fn owing_forgets_of<'a>(
        &self,
        keys: impl Iterator<Item = &'a [u8]>,
    ) -> Vec<DonorId> {
        let hashes: Vec<_> = keys.map(|key| self.index.hash(key)).collect();
        self.donors.matching(|donor| {
            donor.owes_forgets() && hashes.iter().any(|&hash| donor.owes_forget_of(hash))
        })
    }

    /// Tells a client where `items` lie.
    pub(super) fn locate(&self, items: &[Item], now: Duration) -> Located {
        let mut named = SmallVec::<[DonorId; 16]>::new();
        let mut place = |replica: &Replica| {
            let site = named.iter().position(|&donor| donor == replica.donor);
            let site = site.unwrap_or_else(|| {
                named.push(replica.donor);
                named.len() - 1
            });
            Placement {
                id: replica.id,
                site: site as u32,
                extents: replica.extents.to_vec(),
            }
        };
        let objects = items
            .iter()
            .map(|item| match item.map(|slot| &self.index[slot]) {
                Ok(object) => wire::Object {
                    status: Status::Done.into(),
                    version: object.version,
                    len: object.len,
                    placements: object.replicas.iter().map(&mut place).collect(),
                },
                Err(status) => status.into(),
            });
        Located {
            objects: objects.collect(),
            sites: named
                .iter()
                .map(|&id| self.donors[id].site_at(now))
                .collect(),
            token: None,
        }
    }

    /// Every change that can alter an object's [`Standing`] goes through here.
    fn update(&mut self, slot: Slot, change: impl FnOnce(&mut Object)) {
        let object = &mut self.index[slot];
        let before = Standing::of(object, self.evict_soft_pinned);
        change(object);
        let after = Standing::of(object, self.evict_soft_pinned);
        if before == after {
            return;
        }
        let bytes = footprint(object.len);
        for replica in &object.replicas {
            let donor = &mut self.donors[replica.donor];
            match before {
                Standing::Evictable(_) => donor.evictable_bytes -= bytes,
                Standing::Kept => donor.kept_bytes -= bytes,
                Standing::Busy => {}
            }
            match after {
                Standing::Evictable(_) => donor.evictable_bytes += bytes,
                Standing::Kept => donor.kept_bytes += bytes,
                Standing::Busy => {}
            }
        }
        if let Standing::Evictable(_) = before {
            self.policy.withhold(slot);
        }
        if let Standing::Evictable(tier) = after {
            self.policy.offer(slot, tier);
        }
    }

    fn free_if_unused(&mut self, slot: Slot) {
        let object = &self.index[slot];
        if object.phase == Phase::Retired && object.guards == 0 {
            for replica in self.index.remove(slot).replicas {
                self.donors[replica.donor].space.free(&replica.extents);
            }
        }
    }
}

impl Standing {
    fn of(object: &Object, evict_soft_pinned: bool) -> Self {
        match object.pin {
            _ if object.phase != Phase::Live => Self::Busy,
            _ if object.leased_until.is_some() => Self::Kept,
            Pin::Hard => Self::Kept,
            Pin::Soft if !evict_soft_pinned => Self::Kept,
            _ if object.guards > 0 => Self::Busy,
            Pin::Soft => Self::Evictable(Tier::SoftPinned),
            Pin::None => Self::Evictable(Tier::Plain),
        }
    }
}

/// The status that a client gets for an item.
pub(super) fn status_of(item: &Item) -> Status {
    item.err().unwrap_or(Status::Done)
}
