//! Objects, by key and by slot.

use std::hash::BuildHasher;
use std::num::NonZero;
use std::ops;

use foldhash::quality::FixedState;
use smallvec::SmallVec;
use store_protocol::{Id, Status};

use super::key_store::{KeyRef, KeyStore};
use super::pins::Pin;
use super::tenants::{Key, TenantId};
use crate::core::ids::{DonorId, Slot};
use crate::core::space::{DiskSeq, Extents, footprint};
use crate::core::tables::{PREFETCH_KEYS, PagedSlab, Table, prefetch};

/// Every object that has a key or still has space.
///
/// A key has at most one live object and one unfinished one, which is to replace it.
pub(crate) struct Index {
    records: PagedSlab<Record>,
    keys: KeyStore,
    by_key: Table<Entry>,
    hasher: FixedState,
    bytes: u64,
}

/// What an object with one copy takes of the master's memory, beside its key.
const OBJECT_BYTES: usize = 208;

/// Slots are 32 bits wide, with room to spare for the other nodes of lists.
const MAX_OBJECTS: usize = 1 << 30;

/// The slots that one step of a walk through the index looks at.
pub(crate) const STEP_SLOTS: u32 = 2048;

pub(crate) type Replicas = SmallVec<[Replica; 1]>;

/// A key with its hash, which serves the index, the policy and the prompts alike.
#[derive(Clone, Copy)]
pub(crate) struct Hashed<'a> {
    pub(crate) key: Key<'a>,
    pub(crate) hash: u64,
}

/// Keeps its hash, so that growing the table does not visit every object.
struct Entry {
    slot: Slot,
    hash: u32,
}

struct Record {
    key: KeyRef,
    tenant: TenantId,
    object: Object,
}

pub(crate) struct Object {
    pub(crate) version: Id,
    pub(crate) len: u64,
    pub(crate) replicas: Replicas,
    pub(crate) wanted_replicas: u8,
    pub(crate) phase: Phase,
    /// In microseconds, since a `Duration` would take twice the room.
    pub(crate) leased_until: Option<NonZero<u64>>,
    pub(crate) guards: u32,
    /// This and the next lie in what would be padding. The rest of a pin or a group is kept aside.
    pub(crate) pin: Pin,
    pub(crate) is_grouped: bool,
}

/// One copy of an object.
pub(crate) struct Replica {
    pub(crate) id: Id,
    pub(crate) donor: DonorId,
    pub(crate) extents: Extents,
    /// Present if the copy is on disk.
    pub(crate) disk_seq: Option<DiskSeq>,
}

impl Replica {
    pub(crate) fn in_memory(id: Id, donor: DonorId, extents: Extents) -> Self {
        Self {
            id,
            donor,
            extents,
            disk_seq: None,
        }
    }

    pub(crate) fn is_on_disk(&self) -> bool {
        self.disk_seq.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Its put has not finished. It keeps other puts off the key, and readers do not see it.
    Writing,
    Live,
    /// It has lost its key, and keeps its space until its guards end.
    Retired,
}

impl Index {
    /// Decisions depend on hashes, so their `seed` is given and not drawn.
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            records: PagedSlab::default(),
            keys: KeyStore::default(),
            by_key: Table::default(),
            hasher: FixedState::with_seed(seed),
            bytes: 0,
        }
    }

    /// How many objects have a key.
    pub(crate) fn keys(&self) -> usize {
        self.by_key.len()
    }

    /// Whether one more object under `key` keeps the index within `budget` bytes.
    pub(crate) fn has_room(&self, key: &[u8], budget: u64) -> bool {
        self.records.len() < MAX_OBJECTS && self.bytes + (OBJECT_BYTES + key.len()) as u64 <= budget
    }

    pub(crate) fn contains(&self, slot: Slot) -> bool {
        self.records.get(slot.0).is_some()
    }

    pub(crate) fn find(&self, key: Key<'_>, phase: Phase) -> Option<Slot> {
        self.find_hashed(self.hashed(key), phase)
    }

    pub(crate) fn find_hashed(&self, hashed: Hashed<'_>, phase: Phase) -> Option<Slot> {
        let (key, hash) = (hashed.key, hashed.hash as u32);
        let matches = |entry: &Entry| {
            entry.hash == hash && self[entry.slot].phase == phase && self.key_of(entry.slot) == key
        };
        Some(self.by_key.find(hash, matches)?.slot)
    }

    /// Prefetches what it takes to find the keys with these hashes.
    pub(crate) fn prefetch(&self, hashes: &[u64]) {
        let guess = |&hash: &u64| self.by_key.find(hash as u32, |it| it.hash == hash as u32);
        let slots = hashes.iter().filter_map(guess).map(|it| it.slot);
        let slots: SmallVec<[_; PREFETCH_KEYS]> = slots.collect();
        let records = || slots.iter().map(|it| &self.records[it.0]);
        // A record lies across cache lines, and so does a key.
        prefetch(records().map(|Record { tenant, object, .. }| {
            object.version.serial ^ object.replicas.len() as u64 ^ u64::from(tenant.salt())
        }));
        let keys = records().map(|it| self.keys.get(it.key));
        prefetch(keys.map(|it| it.first().unwrap_or(&0) ^ it.last().unwrap_or(&0)));
    }

    /// Adds an object whose key has no other in its phase.
    pub(crate) fn insert(&mut self, key: Key<'_>, object: Object) -> Slot {
        let hash = self.hash(key) as u32;
        let slot = Slot(self.records.insert(Record {
            key: self.keys.insert(key.bytes),
            tenant: key.tenant,
            object,
        }));
        self.bytes += self.cost(slot);
        self.by_key.insert(Entry { slot, hash }, |it| it.hash);
        slot
    }

    pub(crate) fn set_wanted_replicas(&mut self, slot: Slot, wanted: u8) {
        self.bytes -= self.cost(slot);
        self[slot].wanted_replicas = wanted;
        self.bytes += self.cost(slot);
    }

    /// Frees the object's key for another, and returns the key's [`hash`](Self::hash).
    pub(crate) fn unlist(&mut self, slot: Slot) -> u64 {
        let hash = self.hash_of(slot);
        (self.by_key).remove(hash as u32, |it| it.slot == slot, |it| it.hash);
        hash
    }

    /// Takes out an object that has been [unlisted](Self::unlist).
    pub(crate) fn remove(&mut self, slot: Slot) -> Object {
        self.bytes -= self.cost(slot);
        let record = self.records.remove(slot.0);
        self.keys.remove(record.key);
        record.object
    }

    /// The slots in use among `count` from `from`, and the slot after those unless there is none.
    pub(crate) fn slots(&self, from: u32, count: u32) -> (Vec<Slot>, Option<u32>) {
        let end = self.records.end();
        let next = from.saturating_add(count).min(end);
        let slots = (from..next).map(Slot).filter(|&slot| self.contains(slot));
        (slots.collect(), (next < end).then_some(next))
    }

    pub(crate) fn hash(&self, key: Key<'_>) -> u64 {
        self.hasher.hash_one((key.tenant.salt(), key.bytes))
    }

    pub(crate) fn hashed<'a>(&self, key: Key<'a>) -> Hashed<'a> {
        let hash = self.hash(key);
        Hashed { key, hash }
    }

    pub(crate) fn hash_of(&self, slot: Slot) -> u64 {
        self.hash(self.key_of(slot))
    }

    pub(crate) fn key_of(&self, slot: Slot) -> Key<'_> {
        let record = &self.records[slot.0];
        record.tenant.key(self.keys.get(record.key))
    }

    pub(crate) fn tenant_of(&self, slot: Slot) -> TenantId {
        self.records[slot.0].tenant
    }

    /// An object's share of the budget.
    fn cost(&self, slot: Slot) -> u64 {
        let further = usize::from(self[slot].wanted_replicas - 1) * 2 * size_of::<Replica>();
        (OBJECT_BYTES + self.key_of(slot).bytes.len() + further) as u64
    }
}

impl Object {
    /// The space that all the copies that it wants take.
    pub(crate) fn wanted_bytes(&self) -> u64 {
        footprint(self.len) * u64::from(self.wanted_replicas)
    }

    /// What its tenant is charged for it.
    pub(crate) fn charge(&self) -> u64 {
        match self.phase {
            Phase::Retired => 0,
            _ => self.len * self.memory_replicas().count() as u64,
        }
    }

    pub(crate) fn memory_replicas(&self) -> impl Iterator<Item = &Replica> + Clone {
        self.replicas.iter().filter(|it| !it.is_on_disk())
    }

    pub(crate) fn is_in_memory_of(&self, donor: DonorId) -> bool {
        self.memory_replicas().any(|it| it.donor == donor)
    }

    pub(crate) fn disk_replicas(&self) -> impl Iterator<Item = &Replica> + Clone {
        self.replicas.iter().filter(|it| it.is_on_disk())
    }

    /// How many donors have a copy.
    pub(crate) fn holders(&self) -> usize {
        let only_on_disk = self
            .disk_replicas()
            .filter(|it| !self.is_in_memory_of(it.donor));
        self.memory_replicas().count() + only_on_disk.count()
    }
}

impl ops::Index<Slot> for Index {
    type Output = Object;

    fn index(&self, slot: Slot) -> &Object {
        &self.records[slot.0].object
    }
}

impl ops::IndexMut<Slot> for Index {
    fn index_mut(&mut self, slot: Slot) -> &mut Object {
        &mut self.records[slot.0].object
    }
}

// The index is most of a master's memory, so an object does not grow unnoticed.
const _: () = assert!(size_of::<Record>() <= 112);

/// One key of a batch: its object, or why it has none.
pub(crate) type Item = Result<Slot, Status>;

/// The status that a client gets for an item.
pub(crate) fn status_of(item: &Item) -> Status {
    item.err().unwrap_or(Status::Done)
}
