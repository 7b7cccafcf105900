//! Bringing objects back from disk for the lookups that want them.
//!
//! A get always reads memory. So a lookup has the donor load what is only on its disk, says so at
//! once, and is followed by lookups that wait until there is something to read.

use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::{Id, Load, Lookup, Miss, Status};

use crate::core::Core;
use crate::core::donors::ID_BYTES;
use crate::core::ids::{CallId, DonorId, Slot};
use crate::core::inflight::{Loading, LookupWait, WaitingLookup};
use crate::core::objects::{Phase, Replica};
use crate::core::space::Extents;

/// The waiters without a load that one event tries again before it leaves the rest to the next tick.
const MAX_RETRIES: usize = 32;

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
            match self.catalog.reserve_load(self.now, slot, donor) {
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
        let (placement, into) = (catalog.ids.issue(), extents.to_vec());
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
        for (ids, outcome) in [
            (landed, LoadOutcome::Landed),
            (failed, LoadOutcome::Unreadable),
        ] {
            for id in ids {
                let loading = self.loads.under_way.get(id);
                if loading.is_some_and(|it| it.copy.donor == donor) {
                    woken.extend(self.end_load(*id, outcome));
                }
            }
        }
        woken.sort_unstable();
        woken.dedup();
        self.retry_lookups(woken, LookupWait::Since);
    }

    /// Their memory is free at once, since the donor ends its loads before it joins again.
    pub(super) fn cancel_loads_on(&mut self, donor: DonorId) {
        let loads = self.loads.under_way.iter();
        let theirs = loads.filter(|(_, load)| load.copy.donor == donor);
        for id in theirs.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end_load(id, LoadOutcome::Cancelled);
        }
    }

    /// Tries again the lookups that wait for memory to load into.
    pub(super) fn resume_lookups(&mut self) {
        let starved = self.loads.waiters(|it| it.is_starved).take(MAX_RETRIES);
        self.retry_lookups(starved.collect(), LookupWait::Since);
    }

    /// Answers the lookups that have waited for a tick, well before their guards could run out.
    pub(super) fn dismiss_waiters(&mut self) {
        let before = self.now.saturating_sub(self.config.tick());
        let overdue = self.loads.waiters(|it| it.since <= before);
        self.retry_lookups(overdue.collect(), |_| LookupWait::Spent);
    }

    fn retry_lookups(&mut self, calls: Vec<CallId>, wait: fn(Duration) -> LookupWait) {
        for call in calls {
            if let Some(WaitingLookup { keys, since, .. }) = self.loads.take_waiter(call) {
                let lookup = Lookup {
                    keys,
                    is_repeat: true,
                };
                self.lookup(call, &lookup, wait(since));
            }
        }
    }

    /// Returns the lookups that were waiting for it.
    fn end_load(&mut self, id: Id, outcome: LoadOutcome) -> SmallVec<[CallId; 1]> {
        let loading = self.loads.under_way.remove(&id).expect("it is under way");
        let (slot, source, copy) = (loading.slot, loading.source, loading.copy);
        self.loads.by_slot.remove(&slot);
        let catalog = &mut self.catalog;
        let object = &catalog.index[slot];
        let len = object.len;
        catalog.donors[copy.donor].loads -= 1;
        catalog.donors[copy.donor].load_bytes -= len;

        let stands =
            object.phase == Phase::Live && object.replicas.iter().any(|it| it.id == source);
        if stands && outcome == LoadOutcome::Landed && !object.is_in_memory_of(copy.donor) {
            let commit = catalog.commit_of(slot, &copy, self.now);
            catalog.donors.commit(copy.donor, commit);
            catalog.edit_replicas(slot, |all| all.push(copy));
            self.counters.count_load(len);
        } else {
            catalog.donors[copy.donor].free(&copy.extents);
            if stands && outcome == LoadOutcome::Unreadable {
                catalog.evict(slot, Miss::Lost, |it| it.id == source);
                self.counters.count_disk_failures(1);
            }
        }
        catalog.unguard(slot);
        loading.waiters
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LoadOutcome {
    Landed,
    Unreadable,
    Cancelled,
}
