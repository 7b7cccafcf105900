//! The calls that ask about keys, and the guards that lookups take.

use std::iter;
use std::time::Duration;

use store_protocol::{Keys, Lookup, Reason, Reply, Status};
use te_metrics::store::MasterCall;

use super::catalog::{Item, status_of};
use super::index::Slot;
use super::requests::{Sighting, Verb};
use super::{CallId, Core};

/// Whether a lookup waits while all its objects are on their way, from disk or from an upsert.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    /// It is the first of its get, which is not to wait for a donor.
    None,
    Since(Duration),
    Spent,
}

impl Core {
    pub(super) fn exists(&mut self, call: CallId, keys: &Keys) {
        let seen = self.ask(call, keys, Verb::Ask, false);
        self.tell_existence(call, &seen.items);
    }

    pub(super) fn probe(&mut self, call: CallId, keys: &Keys) {
        let seen = self.sight(call.session, keys, false);
        self.tell_existence(call, &seen.items);
    }

    pub(super) fn leading_hits(&mut self, call: CallId, keys: &Keys) {
        let hits = self.ask(call, keys, Verb::Ask, true).leading;
        self.tally.count(MasterCall::Exists, keys.len() as u64, 0);
        self.meter.count_exists(keys.len(), hits);
        self.reply(
            call,
            Reply::Statuses(iter::repeat_n(Status::Done, hits).collect()),
        );
    }

    pub(super) fn stat(&mut self, call: CallId, keys: &Keys) {
        let seen = self.ask(call, keys, Verb::Stat, false);
        self.tell_locations(call, &seen.items);
    }

    pub(super) fn lookup(
        &mut self,
        call: CallId,
        Lookup { keys, is_repeat }: &Lookup,
        patience: Patience,
    ) {
        if !self.guards.admits(call) {
            let detail = "too many reads are open, or this call's id is in use";
            return self.refuse(call, Reason::OverLimit, detail);
        }
        let seen = self.sight(call.session, keys, false);
        self.catalog.lease_all(seen.hits(), self.now);
        let is_first = !is_repeat && patience == Patience::None;
        self.observe_get(&seen, !is_first);
        let (mut items, catalog) = (seen.items, &self.catalog);
        catalog
            .contests
            .defer(&catalog.index, &mut items, &seen.hashes);
        let mut hits = Vec::with_capacity(items.len());
        hits.extend(items.iter().flatten());
        let is_cold = |slot: &mut Slot| self.catalog.has_disks && !self.catalog.is_in_memory(*slot);
        let cold: Vec<_> = hits.extract_if(.., is_cold).collect();
        if is_first {
            let len = |&slot: &Slot| self.catalog.index[slot].len;
            (self.tally).count_get(keys.len(), hits.iter().map(len), cold.iter().map(len));
        }
        if !hits.is_empty() {
            hits.iter().for_each(|&slot| self.catalog.guard(slot));
            self.guards.insert(call, hits, self.now);
        }
        if !cold.is_empty() {
            self.load_cold(&mut items, &cold, patience);
        }
        if let Patience::Since(since) = patience
            && !items.is_empty()
            && items.iter().all(|&item| item == Err(Status::Loading))
            && self.loads.wait(call, keys, &cold, since)
        {
            return;
        }
        let lens = items
            .iter()
            .flatten()
            .map(|&slot| self.catalog.index[slot].len);
        self.meter.count_get(settled(&items).count(), lens);
        self.tell_locations(call, &items);
    }

    /// Replaces each of the `cold` objects in `items`, where they are in the same order.
    fn load_cold(&mut self, items: &mut [Item], cold: &[Slot], patience: Patience) {
        if patience == Patience::None {
            // The batch's first loads must not push its last objects off a full disk.
            cold.iter()
                .rev()
                .for_each(|&slot| self.catalog.requeue_on_disks(slot));
        }
        let mut cold = cold.iter().peekable();
        for item in items {
            if let Some(&slot) = cold.next_if(|&&slot| *item == Ok(slot)) {
                *item = Err(self.start_load(slot));
            }
        }
    }

    pub(super) fn release_guard(&mut self, call: CallId) {
        for slot in self.guards.remove(call).into_iter().flatten() {
            self.catalog.unguard(slot);
        }
    }

    pub(super) fn expire_guards(&mut self) {
        for call in self.guards.expired(self.now) {
            self.release_guard(call);
        }
        let catalog = &mut self.catalog;
        let drained = catalog.contests.tick(&catalog.index, self.now);
        if !drained.is_empty() {
            for slots in self.guards.iter_mut() {
                let broken = slots.extract_if(.., |it| drained.contains(it));
                broken.for_each(|slot| catalog.unguard(slot));
            }
        }
    }

    fn ask(&mut self, call: CallId, keys: &Keys, verb: Verb, stops_at_miss: bool) -> Sighting {
        let seen = self.sight(call.session, keys, stops_at_miss);
        self.catalog.lease_all(seen.hits(), self.now);
        self.observe(&seen, verb);
        seen
    }

    fn tell_existence(&mut self, call: CallId, items: &[Item]) {
        self.count(MasterCall::Exists, items, &[Status::NotFound]);
        let hits = items.iter().flatten().count();
        self.meter.count_exists(items.len(), hits);
        self.reply(call, Reply::Statuses(items.iter().map(status_of).collect()));
    }

    fn tell_locations(&mut self, call: CallId, items: &[Item]) {
        let failed = settled(items).filter(|item| item.is_err()).count();
        self.tally.count(
            MasterCall::Lookup,
            settled(items).count() as u64,
            failed as u64,
        );
        self.reply(call, Reply::Located(self.catalog.locate(items, self.now)));
    }
}

/// A key that is loading counts when it is asked for again.
fn settled(items: &[Item]) -> impl Iterator<Item = &Item> {
    items.iter().filter(|&&item| item != Err(Status::Loading))
}
