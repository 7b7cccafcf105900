//! The loads from disks, and the lookups that wait for them.

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashMap;
use smallvec::SmallVec;
use store_protocol::{Id, Keys};

use crate::core::ids::{CallId, SessionId, Slot};
use crate::core::objects::Replica;

/// Past this many, or this many bytes of keys, a lookup is answered at once and asks again.
const MAX_WAITERS: usize = 1 << 14;
const MAX_WAITERS_BYTES: usize = 256 << 20;

#[derive(Default)]
pub(crate) struct Loads {
    /// By the id of the new copy.
    pub(crate) under_way: BTreeMap<Id, Loading>,
    pub(crate) by_slot: HashMap<Slot, Id>,
    pub(crate) waiters: BTreeMap<CallId, WaitingLookup>,
    waiters_bytes: usize,
}

/// A load under way. It holds a guard on its object.
pub(crate) struct Loading {
    pub(crate) slot: Slot,
    pub(crate) source: Id,
    pub(crate) copy: Replica,
    pub(crate) waiters: SmallVec<[CallId; 1]>,
}

pub(crate) struct WaitingLookup {
    pub(crate) keys: Keys,
    pub(super) bytes: usize,
    pub(crate) since: Duration,
    /// None of its objects could be given memory yet.
    pub(crate) is_starved: bool,
}

impl Loads {
    /// Has `call` tried again once one of the `cold` objects is loaded, if there is room for it.
    pub(crate) fn wait(
        &mut self,
        call: CallId,
        keys: &Keys,
        cold: &[Slot],
        since: Duration,
    ) -> bool {
        let bytes = prost::Message::encoded_len(keys);
        if self.waiters.len() == MAX_WAITERS || self.waiters_bytes + bytes > MAX_WAITERS_BYTES {
            return false;
        }
        let mut is_starved = true;
        for id in cold.iter().filter_map(|slot| self.by_slot.get(slot)) {
            let waiters = &mut self.under_way.get_mut(id).expect("the maps agree").waiters;
            waiters.retain(|it| *it != call && self.waiters.contains_key(it));
            waiters.push(call);
            is_starved = false;
        }
        self.take_waiter(call);
        self.waiters_bytes += bytes;
        let waiter = WaitingLookup {
            keys: keys.clone(),
            bytes,
            since,
            is_starved,
        };
        self.waiters.insert(call, waiter);
        true
    }

    pub(crate) fn forget(&mut self, session: SessionId) {
        let first = CallId { session, id: 0 };
        while let Some((&call, _)) = self.waiters.range(first..=first.sibling(u64::MAX)).next() {
            self.take_waiter(call);
        }
    }

    pub(crate) fn take_waiter(&mut self, call: CallId) -> Option<WaitingLookup> {
        let waiter = self.waiters.remove(&call)?;
        self.waiters_bytes -= waiter.bytes;
        Some(waiter)
    }

    pub(crate) fn waiters(
        &self,
        test: impl Fn(&WaitingLookup) -> bool,
    ) -> impl Iterator<Item = CallId> {
        let matching = self.waiters.iter().filter(move |(_, waiter)| test(waiter));
        matching.map(|(&call, _)| call)
    }
}

/// Whether a lookup waits while all its objects are on their way, from disk or from an upsert.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LookupWait {
    /// It is the first of its get, which is not to wait for a donor.
    None,
    Since(Duration),
    Spent,
}
