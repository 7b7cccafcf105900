//! Every change to an object, from its reservation to the freeing of its space.

mod capacity;
mod eviction;
mod eviction_state;
mod kv_events;
mod leases;
mod manifest;
mod placement;
mod prepare;
mod quotas;
mod spill;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;
use store_protocol::{
    self as wire, Commit, Id, Keys, Located, Miss, PinAndGroup, Pinning, Placement, Status,
    TenantKey, micros,
};

use self::eviction_state::EvictionState;
pub(crate) use self::placement::{NewObject, PlacementOptions, Targets};
pub(crate) use self::prepare::PutSeals;
use super::donors::{DonorSampler, Donors, Hosts};
use super::ids::{DonorId, Ids, Slot};
use super::objects::{
    ChangeFeed, GroupId, Groups, Hashed, InPlaceUpserts, Index, Item, Key, Object, Phase, Pin,
    Replica, Replicas, SlotList, SoftPins, TenantId, Tenants,
};
use super::policy::Policy;
use super::tables::{Garbage, Map};
use crate::Config;

/// Keeps the index, the eviction policy and the donors' accounts in step.
pub(crate) struct Catalog {
    pub(crate) ids: Ids,
    pub(crate) index: Index,
    pub(crate) donors: Donors,
    pub(crate) sampler: DonorSampler,
    pub(crate) hosts: Hosts,
    pub(crate) tenants: Tenants,
    pub(crate) policy: Policy,
    pub(crate) evicted: Evicted,
    /// What it has ordered written to disks, until that is counted.
    pub(crate) spilled_bytes: u64,
    pub(crate) soft_pins: SoftPins,
    pub(crate) groups: Groups,
    /// The objects that a client has cleared or moved a copy of. Their popularity adds none.
    pub(crate) placed: Map<Slot, ()>,
    pub(crate) upserts: InPlaceUpserts,
    pub(crate) feed: ChangeFeed,
    pub(crate) garbage: Garbage,
    /// Whether any object has ever wanted a second copy.
    pub(crate) has_replicated: bool,
    /// Whether any donor has ever had a disk.
    pub(crate) has_disks: bool,
    /// The live objects that have no copy in memory.
    only_on_disk: usize,
    /// Copies that have left their objects, and keep their memory until no reader guards those.
    still_read: BTreeMap<Slot, Vec<Replica>>,
    index_budget: u64,
    /// Leased objects. All leases are equally long, so this is the order in which they end.
    leases: SlotList,
    lease: Duration,
    /// Whether more leases and soft pins have run out than one step could end.
    pub(crate) is_expiring: bool,
    evict_soft_pinned: bool,
    pub(crate) evict_from_memory: bool,
    pub(crate) evict_from_disk: bool,
    pub(crate) local_first: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Evicted {
    pub(crate) objects: u64,
    pub(crate) bytes: u64,
    /// The copies that gave way while their objects stayed.
    pub(crate) spares: u64,
    /// The values for which this made room.
    pub(crate) rooms: u64,
}

impl Catalog {
    pub(crate) fn new(config: &Config, seed: u64, ids: Ids) -> Self {
        Self {
            ids,
            index: Index::new(seed),
            donors: Donors::default(),
            tenants: Tenants::new(config.quotas.as_ref()),
            sampler: DonorSampler::default(),
            hosts: Hosts::default(),
            policy: Policy::new(config.quotas.is_some()),
            evicted: Evicted::default(),
            spilled_bytes: 0,
            soft_pins: SoftPins::default(),
            groups: Groups::default(),
            placed: Map::default(),
            upserts: InPlaceUpserts::new(config),
            feed: ChangeFeed::new(config),
            garbage: Garbage::default(),
            evict_soft_pinned: config.evict_soft_pinned,
            evict_from_memory: config.evict_from_memory,
            evict_from_disk: config.evict_from_disk,
            local_first: config.local_first,
            leases: SlotList::default(),
            lease: config.lease,
            is_expiring: false,
            has_replicated: false,
            has_disks: false,
            only_on_disk: 0,
            still_read: BTreeMap::new(),
            index_budget: config.index_budget,
        }
    }

    /// The object that readers see under `key`.
    pub(crate) fn find_visible(&self, key: Hashed<'_>) -> Item {
        let slot = self.find_live(key)?;
        self.is_visible(slot)
            .then_some(slot)
            .ok_or(Status::NotFound)
    }

    /// The value of `key`, even if all its donors are absent.
    pub(crate) fn find_live(&self, key: Hashed<'_>) -> Item {
        if !Keys::is_valid(key.key.bytes) {
            return Err(Status::InvalidKey);
        }
        self.index
            .find_hashed(key, Phase::Live)
            .ok_or(Status::NotFound)
    }

    /// Whether a slot that was noted earlier still has, or again has, a value of this tenant.
    pub(crate) fn is_live(&self, slot: Slot, tenant: TenantId) -> bool {
        self.index.contains(slot)
            && (self.index[slot].phase, self.index.tenant_of(slot)) == (Phase::Live, tenant)
    }

    pub(crate) fn is_visible(&self, slot: Slot) -> bool {
        self.readable_replicas(slot).next().is_some()
    }

    pub(crate) fn readable_replicas(&self, slot: Slot) -> impl Iterator<Item = &Replica> + Clone {
        let replicas = self.index[slot].replicas.iter();
        replicas.filter(|replica| self.donors[replica.donor].serves(replica))
    }

    pub(crate) fn is_in_memory(&self, slot: Slot) -> bool {
        self.readable_replicas(slot).any(|it| !it.is_on_disk())
    }

    /// The readable copies in memory, or if there are none, those on disk.
    pub(crate) fn best_replicas(&self, slot: Slot) -> impl Iterator<Item = &Replica> {
        let is_on_disk = self.has_disks && !self.is_in_memory(slot);
        let readable = self.readable_replicas(slot);
        readable.filter(move |it| it.is_on_disk() == is_on_disk)
    }

    pub(crate) fn has_budget_for(&self, key: &[u8]) -> bool {
        self.index.has_room(key, self.index_budget)
    }

    /// Adds an unfinished object, with the end of its soft pin and its group if it has them.
    pub(crate) fn insert(
        &mut self,
        key: Key<'_>,
        object: Object,
        pin_end: Option<Duration>,
        group: Option<GroupId>,
    ) -> Slot {
        self.has_replicated |= object.wanted_replicas > 1;
        let account = &mut self.tenants[key.tenant];
        account.keys += 1;
        account.charged_bytes += object.charge();
        let slot = self.index.insert(key, object);
        self.leases.reserve(slot);
        self.policy.reset(slot);
        if let Some(end) = pin_end {
            self.soft_pins.insert(slot, end);
        }
        if let Some(group) = group {
            self.groups.join(slot, group);
        }
        slot
    }

    /// Takes from an unfinished object the copies that `is_lost` picks. Their space is free at
    /// once if no writer was told of it, and otherwise when that writer's token is fenced.
    pub(crate) fn give_up(&mut self, slot: Slot, writer: Option<Id>, is_lost: impl Fn(Id) -> bool) {
        for Replica { donor, extents, .. } in self.take_replicas(slot, |it| is_lost(it.id)) {
            match writer {
                Some(token) => self.donors.fence_then_free(donor, token, extents),
                None => self.donors[donor].free(&extents),
            }
        }
    }

    /// Ends an object's put: if it has a copy left it becomes its key's value, and otherwise it goes.
    pub(crate) fn publish(&mut self, slot: Slot, now: Duration) -> Item {
        if self.index[slot].replicas.is_empty() {
            self.retire(slot);
            return Err(Status::Again);
        }
        if let Some(old) = self.index.find(self.index.key_of(slot), Phase::Live) {
            // Whoever saw that the key exists may still mean to get it.
            if self.is_leased(old, now) {
                self.lease(slot, now);
            }
            self.retire(old);
        }
        self.update(slot, |object| object.phase = Phase::Live);
        self.feed.touch(slot);
        Ok(slot)
    }

    /// A request names this many keys.
    pub(crate) fn advance_clock(&mut self, keys: usize) {
        self.policy
            .advance(keys, self.index.keys() - self.only_on_disk);
    }

    /// A request found this object at `depth`. Says whether that is a new use.
    pub(crate) fn note_use(&mut self, slot: Slot, hash: u64, depth: usize) -> bool {
        let is_new = self.policy.note_use(slot, depth);
        if is_new {
            self.policy
                .shadow_use(slot, hash, || self.index[slot].wanted_bytes());
            self.requeue(slot);
        }
        is_new
    }

    /// The object that was in `slot` was taken for the last of its prompt, which then went on.
    pub(crate) fn note_prompt_extended(&mut self, slot: Slot) {
        if self.index.contains(slot) {
            self.policy.note_prompt_extended(slot);
            self.requeue(slot);
        }
    }

    pub(crate) fn guard(&mut self, slot: Slot) {
        self.update(slot, |object| object.guards += 1);
    }

    pub(crate) fn unguard(&mut self, slot: Slot) {
        self.update(slot, |object| object.guards -= 1);
        if self.index[slot].guards == 0 {
            for copy in self.still_read.remove(&slot).into_iter().flatten() {
                self.donors[copy.donor].free(&copy.extents);
            }
        }
        self.free_if_unused(slot);
    }

    /// The donors on which a put or a load may find more room once this object has a guard fewer.
    pub(crate) fn relieved_by_unguard(&self, slot: Slot) -> impl Iterator<Item = DonorId> {
        let object = &self.index[slot];
        let is_last = object.guards == 1;
        let may_give_way = is_last
            && (self.has_disks
                || !matches!(self.eviction_state(slot), EvictionState::Kept { .. })
                || self.upserts.awaits(&self.index, slot));
        let copies = object.replicas.iter().filter(move |_| may_give_way);
        let lost = self.still_read.get(&slot).filter(|_| is_last);
        copies.chain(lost.into_iter().flatten()).map(|it| it.donor)
    }

    /// Whether a copy that the object has lost still takes up that donor's memory.
    pub(crate) fn is_still_read_on(&self, slot: Slot, donor: DonorId) -> bool {
        let mut copies = self.still_read.get(&slot).into_iter().flatten();
        copies.any(|it| it.donor == donor)
    }

    /// Retires a value that nothing replaces, and remembers what became of it.
    pub(crate) fn discard(&mut self, slot: Slot, fate: Miss) {
        let key_hash = self.retire(slot);
        self.policy.departed(slot, key_hash, fate);
    }

    /// Takes an object's key from it, has its donors forget it, and returns the key's hash.
    pub(crate) fn retire(&mut self, slot: Slot) -> u64 {
        self.note_retirement(slot);
        let account = &mut self.tenants[self.index.tenant_of(slot)];
        account.keys -= 1;
        account.charged_bytes -= self.index[slot].charge();
        self.update(slot, |object| object.phase = Phase::Retired);
        self.leases.remove(slot);
        if self.index[slot].pin == Pin::Soft {
            self.soft_pins.remove(slot);
        }
        if self.index[slot].is_grouped {
            self.groups.leave(slot);
        }
        self.placed.remove(&slot);
        let key_hash = self.index.unlist(slot);
        for replica in &self.index[slot].replicas {
            self.donors.forget(replica, key_hash);
        }
        self.free_if_unused(slot);
        key_hash
    }

    /// Takes from an unfinished object its copy on a donor that has lost its connection. The space
    /// is free at once, since the donor fences every writer before it takes another put.
    pub(crate) fn drop_unfinished_copy(&mut self, slot: Slot, donor: DonorId) {
        for replica in self.take_replicas(slot, |it| it.donor == donor) {
            // Its commit may have arrived.
            let key_hash = self.index.hash_of(slot);
            self.donors.forget(&replica, key_hash);
            self.donors[donor].free(&replica.extents);
        }
    }

    /// Has the donors forget the copies of a live object that `is_dropped` picks, and frees their
    /// space once no reader needs it. The object goes with its last copy, and then this returns true.
    pub(crate) fn drop_replicas(
        &mut self,
        slot: Slot,
        fate: Miss,
        is_dropped: impl Fn(&Replica) -> bool,
    ) -> bool {
        if self.index[slot].replicas.iter().all(&is_dropped) {
            self.discard(slot, fate);
            return true;
        }
        let key_hash = self.index.hash_of(slot);
        for copy in self.take_replicas(slot, is_dropped) {
            self.donors.forget(&copy, key_hash);
            // A load checks for itself that its source has stood.
            match self.index[slot].guards > 0 && !copy.is_on_disk() {
                true => self.still_read.entry(slot).or_default().push(copy),
                false => self.donors[copy.donor].release(slot, &copy),
            }
        }
        false
    }

    fn take_replicas(&mut self, slot: Slot, is_taken: impl Fn(&Replica) -> bool) -> Replicas {
        let mut taken = Replicas::new();
        if self.index[slot].replicas.iter().any(&is_taken) {
            self.edit_replicas(slot, |all| {
                (taken, *all) = all.drain(..).partition(is_taken)
            });
        }
        taken
    }

    /// What a donor's manifest is to say of one copy of an object.
    pub(crate) fn commit_of(&self, slot: Slot, copy: &Replica, now: Duration) -> Commit {
        let object = &self.index[slot];
        let pin_and_group = || Box::new(self.pin_and_group_of(slot, now));
        let Key { tenant, bytes } = self.index.key_of(slot);
        let (key, tenant_key) = match tenant == TenantId::default() {
            true => (Bytes::copy_from_slice(bytes), None),
            false => {
                let tenant = self.tenants[tenant].name.to_string();
                let key = bytes.to_vec();
                (Bytes::new(), Some(Box::new(TenantKey { tenant, key })))
            }
        };
        Commit {
            placement: copy.id,
            key,
            tenant_key,
            version: object.version,
            len: object.len,
            extents: copy.extents.to_vec(),
            replicas: object.wanted_replicas.into(),
            pin_and_group: (object.pin != Pin::None || object.is_grouped).then(pin_and_group),
            is_on_disk: copy.is_on_disk(),
        }
    }

    pub(crate) fn pin_and_group_of(&self, slot: Slot, now: Duration) -> PinAndGroup {
        let pinning = match self.index[slot].pin {
            Pin::None => Pinning::Unpinned,
            Pin::Soft => Pinning::Soft,
            Pin::Hard => Pinning::Hard,
        };
        let pin_end = self.soft_pins.end_of(slot).unwrap_or_default();
        let group = self.groups.of(slot);
        PinAndGroup {
            pinning: pinning.into(),
            soft_pin_micros: micros(pin_end.saturating_sub(now)),
            group: group.map_or(Vec::new(), |it| it.name.to_vec()),
        }
    }

    /// The key of a copy that a donor reports, unless its tenant cannot be had.
    pub(crate) fn key_of<'a>(&mut self, copy: &'a Commit) -> Option<Key<'a>> {
        let tenant = match copy.name() {
            ("", _) => TenantId::default(),
            (name, _) => self.tenants.enter(&name.parse().ok()?)?,
        };
        Some(tenant.key(copy.name().1))
    }

    /// The donors of the copies of `items`, with repeats.
    pub(crate) fn donors_of(&self, items: &[Item]) -> Vec<DonorId> {
        let slots = items.iter().flatten();
        let replicas = slots.flat_map(|&slot| &self.index[slot].replicas);
        replicas.map(|replica| replica.donor).collect()
    }

    /// Tells a client where `items` lie.
    pub(crate) fn locate(&self, items: &[Item], now: Duration) -> Located {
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
                extents: match replica.is_on_disk() {
                    true => SmallVec::new(),
                    false => SmallVec::from_slice(&replica.extents),
                },
            }
        };
        let objects = items.iter().map(|&item| match item {
            Ok(slot) => wire::Object {
                status: Status::Done,
                version: self.index[slot].version,
                len: self.index[slot].len,
                placements: self.best_replicas(slot).map(&mut place).collect(),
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
            inherited: Vec::new(),
            seals: Vec::new(),
        }
    }

    fn free_if_unused(&mut self, slot: Slot) {
        let object = &self.index[slot];
        if object.phase == Phase::Retired && object.guards == 0 {
            for replica in self.index.remove(slot).replicas {
                self.donors[replica.donor].release(slot, &replica);
            }
        }
    }
}
