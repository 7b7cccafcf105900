//! Bringing objects back from disk for the lookups that want them.
//!
//! A get always reads memory. So a lookup has the donor load what is only on its disk, says so at
//! once, and is followed by lookups that wait until there is something to read.

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashMap;
use smallvec::SmallVec;
use store_protocol::{Id, Keys, Load, Lookup, Miss, Status};

use super::allocator::Extents;
use super::donor::Donor;
use super::donors::DonorId;
use super::index::{Phase, Replica, Slot};
use super::reads::Patience;
use super::stream::{ID_BYTES, PendingOrder};
use super::{CallId, Core, SessionId};

/// The loads under way on one donor, and their bytes. They keep a fast disk busy between lookups.
const MAX_LOADS: usize = 1024;
const MAX_LOAD_BYTES: u64 = 256 << 20;

/// Past this many, or this many bytes of keys, a lookup is answered at once and asks again.
const MAX_WAITERS: usize = 1 << 14;
const MAX_WAITERS_BYTES: usize = 256 << 20;

/// The waiters without a load that one event tries again before it leaves the rest to the next tick.
const MAX_RETRIES: usize = 32;

#[derive(Default)]
pub(super) struct Loads {
    /// By the id of the new copy.
    under_way: BTreeMap<Id, Loading>,
    by_slot: HashMap<Slot, Id>,
    waiters: BTreeMap<CallId, Waiter>,
    waiters_bytes: usize,
}

/// A load under way. It holds a guard on its object.
struct Loading {
    slot: Slot,
    source: Id,
    copy: Replica,
    waiters: SmallVec<[CallId; 1]>,
}

struct Waiter {
    keys: Keys,
    bytes: usize,
    since: Duration,
    /// None of its objects could be given memory yet.
    is_starved: bool,
}

impl Loads {
    /// Has `call` tried again once one of the `cold` objects is loaded, if there is room for it.
    pub(super) fn wait(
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
        self.stop_waiting(call);
        self.waiters_bytes += bytes;
        let keys = keys.clone();
        self.waiters.insert(
            call,
            Waiter {
                keys,
                bytes,
                since,
                is_starved,
            },
        );
        true
    }

    pub(super) fn stop_waiting(&mut self, call: CallId) {
        self.take_waiter(call);
    }

    pub(super) fn forget(&mut self, session: SessionId) {
        let first = CallId { session, id: 0 };
        while let Some((&call, _)) = self.waiters.range(first..=first.sibling(u64::MAX)).next() {
            self.stop_waiting(call);
        }
    }

    fn take_waiter(&mut self, call: CallId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&call)?;
        self.waiters_bytes -= waiter.bytes;
        Some(waiter)
    }

    fn waiters(&self, test: impl Fn(&Waiter) -> bool) -> impl Iterator<Item = CallId> {
        let matching = self.waiters.iter().filter(move |(_, waiter)| test(waiter));
        matching.map(|(&call, _)| call)
    }
}

impl Donor {
    pub(super) fn takes_loads(&self, now: Duration) -> bool {
        self.may_reuse_space(now) && self.loads < MAX_LOADS && self.load_bytes < MAX_LOAD_BYTES
    }
}

impl Core {
    /// Starts to load a visible object that has no readable copy in memory, if that can start now.
    /// Returns what a lookup is to say of it.
    pub(super) fn start_load(&mut self, slot: Slot) -> Status {
        let catalog = &mut self.catalog;
        // Making room for another object of the batch may have pushed this one off its disk.
        if !catalog.index.contains(slot) || !catalog.is_visible(slot) {
            return Status::NotFound;
        } else if self.loads.by_slot.contains_key(&slot) {
            return Status::Loading;
        }
        let sources = catalog.readable_replicas(slot);
        let sources: SmallVec<[_; 4]> = sources.map(|it| (it.donor, it.id)).collect();
        // Guarded first, lest it be pushed off the disk to make room for itself.
        catalog.guard(slot);
        let mut status = Status::NoSpace;
        for (donor, source) in sources {
            match self
                .catalog
                .reserve_load(self.now, &mut self.ids, slot, donor)
            {
                Ok(extents) => {
                    self.order_load(slot, donor, source, extents);
                    return Status::Loading;
                }
                Err(Status::Again) => status = Status::Loading,
                Err(_) => {}
            }
        }
        self.catalog.unguard(slot);
        status
    }

    fn order_load(&mut self, slot: Slot, donor: DonorId, source: Id, extents: Extents) {
        let catalog = &mut self.catalog;
        let object = &catalog.index[slot];
        let on_disk = object.disk_replicas().find(|it| it.donor == donor);
        let (len, from) = (object.len, on_disk.expect("it is guarded").extents.to_vec());
        let (placement, into) = (self.ids.issue(), extents.to_vec());
        let bytes = (3 + from.len() + into.len()) * ID_BYTES;
        let load = Load {
            placement,
            len,
            source,
            from,
            into,
        };
        catalog.donors.stream(donor).orders(bytes).loads.push(load);
        catalog.donors[donor].loads += 1;
        catalog.donors[donor].load_bytes += len;
        let loading = Loading {
            slot,
            source,
            copy: Replica::in_memory(placement, donor, extents),
            waiters: SmallVec::new(),
        };
        self.loads.by_slot.insert(slot, placement);
        self.loads.under_way.insert(placement, loading);
    }

    /// Takes the ends of those of the placements that `donor` was loading.
    pub(super) fn loaded(&mut self, donor: DonorId, landed: &[Id], failed: &[Id]) {
        let mut woken = Vec::new();
        for (ids, ending) in [(landed, Ending::Landed), (failed, Ending::Unreadable)] {
            for id in ids {
                if self
                    .loads
                    .under_way
                    .get(id)
                    .is_some_and(|it| it.copy.donor == donor)
                {
                    woken.extend(self.end_load(*id, ending));
                }
            }
        }
        woken.sort_unstable();
        woken.dedup();
        self.retry_lookups(woken, Patience::Since);
    }

    /// Their memory is free at once, since the donor ends its loads before it joins again.
    pub(super) fn cancel_loads_on(&mut self, donor: DonorId) {
        let loads = self.loads.under_way.iter();
        let theirs = loads.filter(|(_, load)| load.copy.donor == donor);
        for id in theirs.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end_load(id, Ending::Cancelled);
        }
    }

    /// Tries again the lookups that wait for memory to load into.
    pub(super) fn resume_lookups(&mut self) {
        let starved = self.loads.waiters(|it| it.is_starved).take(MAX_RETRIES);
        self.retry_lookups(starved.collect(), Patience::Since);
    }

    /// Answers the lookups that have waited for a tick, well before their guards could run out.
    pub(super) fn dismiss_waiters(&mut self) {
        let before = self.now.saturating_sub(self.config.tick());
        let overdue = self.loads.waiters(|it| it.since <= before);
        self.retry_lookups(overdue.collect(), |_| Patience::Spent);
    }

    fn retry_lookups(&mut self, calls: Vec<CallId>, patience: fn(Duration) -> Patience) {
        for call in calls {
            if let Some(Waiter { keys, since, .. }) = self.loads.take_waiter(call) {
                let lookup = Lookup {
                    keys,
                    is_repeat: true,
                };
                self.lookup(call, &lookup, patience(since));
            }
        }
    }

    /// Returns the lookups that were waiting for it.
    fn end_load(&mut self, id: Id, ending: Ending) -> SmallVec<[CallId; 1]> {
        let loading = self.loads.under_way.remove(&id).expect("it is under way");
        let Loading {
            slot,
            source,
            copy,
            waiters,
        } = loading;
        self.loads.by_slot.remove(&slot);
        let catalog = &mut self.catalog;
        let object = &catalog.index[slot];
        let len = object.len;
        catalog.donors[copy.donor].loads -= 1;
        catalog.donors[copy.donor].load_bytes -= len;

        let stands =
            object.phase == Phase::Live && object.replicas.iter().any(|it| it.id == source);
        if stands && ending == Ending::Landed && !object.is_in_memory_of(copy.donor) {
            let commit = catalog.commit_of(slot, &copy, self.now);
            catalog
                .donors
                .charge(copy.donor, PendingOrder::Commit(commit.into()));
            catalog.edit_replicas(slot, |all| all.push(copy));
            self.tally.count_load(len);
        } else {
            catalog.donors[copy.donor].free(&copy.extents);
            if stands && ending == Ending::Unreadable {
                catalog.evict(slot, Miss::Lost, |it| it.id == source);
                self.tally.count_disk_failures(1);
            }
        }
        catalog.unguard(slot);
        waiters
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Landed,
    Unreadable,
    Cancelled,
}
