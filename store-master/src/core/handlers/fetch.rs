//! Having one donor copy an object from another, for a repair, an offload, a handover or a task.

use store_protocol::{Fetch, Fetched, Id, Status};

use crate::core::Core;
use crate::core::donors::{Donor, ID_BYTES};
use crate::core::ids::{DonorId, SessionId, Slot};
use crate::core::inflight::{Continuation, FetchOutcome, Fetching, Purpose};
use crate::core::objects::{Phase, Replica};
use crate::core::space::{Extents, footprint};

impl Core {
    /// Has the cheapest donor that can take it fetch an object, unless one is at it already.
    pub(super) fn start_fetch(&mut self, slot: Slot, purpose: Purpose) -> Result<(), Status> {
        if self.fetches.is_under_way(slot) {
            return Ok(());
        }
        let catalog = &mut self.catalog;
        // Guarded first, lest it be evicted to make room for itself.
        catalog.guard(slot);
        let suits = |donor: &Donor| purpose != Purpose::Offload || donor.disk.capacity() > 0;
        let space = catalog.reserve_copy(self.now, slot, suits);
        let (donor, extents) = space.inspect_err(|_| catalog.unguard(slot))?;
        self.order_fetch(slot, donor, extents, purpose);
        Ok(())
    }

    /// Takes over the caller's guard on the object.
    pub(super) fn order_fetch(&mut self, slot: Slot, to: DonorId, into: Extents, purpose: Purpose) {
        let catalog = &mut self.catalog;
        let (id, object) = (catalog.ids.issue(), &catalog.index[slot]);
        let is_readable = |it: &&Replica| catalog.donors[it.donor].is_readable();
        let sources = object.memory_replicas().filter(is_readable);
        // In turns, so that a retry does not insist on a source that cannot be reached.
        let turn = id.serial as usize % sources.clone().count();
        let source = sources.clone().nth(turn).expect("it is within the count");
        let fetch = Fetch {
            placement: id,
            len: object.len,
            source: catalog.donors[source.donor].site_at(self.now),
            from: source.extents.to_vec(),
            into: into.to_vec(),
        };
        let fetching = Fetching {
            slot,
            source: source.id,
            copy: Replica::in_memory(id, to, into),
            purpose,
        };
        self.fetches.bytes += footprint(object.len);
        self.fetches.slots.insert(slot);
        self.fetches.under_way.insert(id, fetching);
        let bytes = (8 + fetch.from.len() + fetch.into.len()) * ID_BYTES;
        catalog.donors.stream(to).orders(bytes).fetches.push(fetch);
    }

    pub(super) fn fetched(&mut self, session: SessionId, fetched: Fetched) {
        let Some(donor) = self.catalog.donors.of_session(session) else {
            return;
        };
        for (ids, has_landed) in [(&fetched.landed, true), (&fetched.failed, false)] {
            for &id in ids {
                let fetching = self.fetches.under_way.get(&id);
                if fetching.is_some_and(|it| it.copy.donor == donor) {
                    self.end_fetch(id, has_landed);
                }
            }
        }
        self.counters
            .count_disk_failures(fetched.unwritten.len() as u64);
        for copy in &fetched.unwritten {
            if self.catalog.drop_unwritten(donor, copy) {
                self.handovers.save_again(donor, copy.len);
            }
        }
        self.handovers.hear_of_flush(session, &fetched.landed);
        self.loaded(donor, &fetched.landed, &fetched.failed);
    }

    /// Their space is free at once, since the donor ends its fetches before it joins again.
    pub(super) fn cancel_fetches_to(&mut self, donor: DonorId) {
        let fetches = self.fetches.under_way.iter();
        let theirs = fetches.filter(|(_, it)| it.copy.donor == donor);
        for id in theirs.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end_fetch(id, false);
        }
    }

    fn end_fetch(&mut self, id: Id, has_landed: bool) {
        let Some(fetch) = self.fetches.under_way.remove(&id) else {
            return;
        };
        let (slot, copy, purpose) = (fetch.slot, fetch.copy, fetch.purpose);
        let catalog = &self.catalog;
        let object = &catalog.index[slot];
        self.fetches.slots.remove(&slot);
        self.fetches.bytes -= footprint(object.len);

        // The same check as a reader's: no other master can have reused the source's space. A copy
        // that its donor saved with no master comes back on disk, under the same id.
        let source = object.memory_replicas().find(|it| it.id == fetch.source);
        let (origin, target) = (source.map(|it| it.donor), copy.donor);
        let source = origin.map(|it| &catalog.donors[it]);
        let has_stood = source.is_some_and(|it| it.is_readable() && self.now < it.vouched_until);
        // The target may have loaded the object from its own disk meanwhile.
        let is_wanted = object.phase == Phase::Live
            && catalog.donors[target].is_staying()
            && !object.is_in_memory_of(target);
        let outcome = match purpose {
            _ if !has_stood || !is_wanted => FetchOutcome::Void,
            _ if !has_landed => FetchOutcome::Failed,
            // A copy is charged only now, so puts and other tasks may have taken its room.
            Purpose::Task(task) if self.fit_into_quota(task, slot).is_err() => FetchOutcome::Void,
            _ => FetchOutcome::Kept,
        };
        let catalog = &mut self.catalog;
        if outcome == FetchOutcome::Kept {
            let commit = catalog.commit_of(slot, &copy, self.now);
            catalog.donors.commit(target, commit);
            self.counters.count_repair(catalog.index[slot].len);
            catalog.edit_replicas(slot, |replicas| replicas.push(copy));
        } else {
            catalog.donors[target].free(&copy.extents);
        }
        self.repair_after_fetch(slot, outcome);
        self.hand_over_after_fetch(slot, target, outcome);
        if let Purpose::Task(task) = purpose {
            self.task_after_fetch(task, target, outcome);
        }
        match origin.filter(|_| purpose == Purpose::Offload && outcome == FetchOutcome::Kept) {
            // The new copy must be in its manifest before the old one goes.
            Some(origin) => self.after_orders([target], Continuation::Offload(slot, origin)),
            None => self.catalog.unguard(slot),
        }
    }
}
