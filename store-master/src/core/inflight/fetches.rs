//! The copies that donors are making from each other.

use std::collections::{BTreeMap, BTreeSet};

use store_protocol::Id;

use crate::core::ids::Slot;
use crate::core::objects::Replica;

/// The fetches under way, and their bytes, at which no more are started.
const MAX_FETCHES: usize = 1024;
const MAX_FETCH_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(crate) struct Fetches {
    /// By the id of the new copy.
    pub(crate) under_way: BTreeMap<Id, Fetching>,
    pub(crate) slots: BTreeSet<Slot>,
    pub(crate) bytes: u64,
}

/// A fetch under way. It holds a guard on its object.
pub(crate) struct Fetching {
    pub(crate) slot: Slot,
    pub(crate) source: Id,
    pub(crate) copy: Replica,
    pub(crate) purpose: Purpose,
}

/// What follows a fetch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Nothing: the object has one more copy.
    Copy,
    /// The new copy takes the place of its source, and goes to disk.
    Offload,
    Task(Id),
}

/// How a fetch ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FetchOutcome {
    Kept,
    /// The new donor could not read a source that the master takes for sound.
    Failed,
    /// Its object, its source, its new donor or its room in the quota has gone meanwhile.
    Void,
}

/// Whether another fetch may start beside `count` of them that take `bytes`.
pub(crate) fn admits_another(count: usize, bytes: u64) -> bool {
    count < MAX_FETCHES && bytes < MAX_FETCH_BYTES
}

impl Fetches {
    pub(crate) fn has_room(&self) -> bool {
        admits_another(self.under_way.len(), self.bytes)
    }

    pub(crate) fn is_under_way(&self, slot: Slot) -> bool {
        self.slots.contains(&slot)
    }
}
