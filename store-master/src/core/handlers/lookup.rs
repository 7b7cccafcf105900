//! The calls that ask about keys, and the guards that lookups take.

use std::iter;

use store_protocol::{Keys, Lookup, Reason, Reply, Status};
use te_metrics::store::MasterCall;

use crate::core::Core;
use crate::core::donors::Donor;
use crate::core::ids::{CallId, Slot};
use crate::core::inflight::LookupWait;
use crate::core::objects::{Item, status_of};
use crate::core::prompts::{CallKind, ResolvedKeys};

impl Core {
    pub(super) fn exists(&mut self, call: CallId, keys: &Keys) {
        let seen = self.ask(call, keys, CallKind::Ask, false);
        self.tell_existence(call, &seen.items);
    }

    pub(super) fn probe(&mut self, call: CallId, keys: &Keys) {
        let seen = self.resolve(call.session, keys, false);
        self.tell_existence(call, &seen.items);
    }

    pub(super) fn leading_hits(&mut self, call: CallId, keys: &Keys) {
        let hits = self.ask(call, keys, CallKind::Ask, true).leading;
        self.counters
            .count(MasterCall::Exists, keys.len() as u64, 0);
        self.meter.count_exists(keys.len(), hits);
        let statuses = iter::repeat_n(Status::Done, hits).collect();
        self.reply(call, Reply::Statuses(statuses));
    }

    pub(super) fn stat(&mut self, call: CallId, keys: &Keys) {
        let seen = self.ask(call, keys, CallKind::Stat, false);
        self.tell_locations(call, &seen.items);
    }

    pub(super) fn lookup(&mut self, call: CallId, lookup: &Lookup, wait: LookupWait) {
        let Lookup { keys, is_repeat } = lookup;
        if !self.guards.admits(call) {
            let detail = "too many reads are open, or this call's id is in use";
            return self.refuse(call, Reason::OverLimit, detail);
        }
        let seen = self.resolve(call.session, keys, false);
        self.catalog.lease_all(seen.hits(), self.now);
        let is_first = !is_repeat && wait == LookupWait::None;
        self.observe_get(&seen, !is_first);
        let (mut items, catalog) = (seen.items, &self.catalog);
        catalog
            .upserts
            .defer(&catalog.index, &mut items, &seen.hashes);
        let mut hits = Vec::with_capacity(items.len());
        hits.extend(items.iter().flatten());
        let is_cold = |slot: &mut Slot| self.catalog.has_disks && !self.catalog.is_in_memory(*slot);
        let cold: Vec<_> = hits.extract_if(.., is_cold).collect();
        if is_first {
            let len = |&slot: &Slot| self.catalog.index[slot].len;
            (self.counters).count_get(keys.len(), hits.iter().map(len), cold.iter().map(len));
        }
        if !hits.is_empty() {
            hits.iter().for_each(|&slot| self.catalog.guard(slot));
            self.guards.insert(call, hits, self.now);
        }
        if !cold.is_empty() {
            self.load_cold(&mut items, &cold, wait);
        }
        if let LookupWait::Since(since) = wait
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
    fn load_cold(&mut self, items: &mut [Item], cold: &[Slot], wait: LookupWait) {
        if wait == LookupWait::None {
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

    /// Ends a reader's guard, and goes on with what that can help. Mostly that is nothing, since
    /// its lookup has leased the objects too.
    pub(super) fn release_guard(&mut self, guarded: Vec<Slot>) {
        let is_awaited = !self.puts.waiting.is_empty() || !self.loads.waiters.is_empty();
        let mut relieved = Vec::new();
        for slot in guarded {
            if is_awaited {
                relieved.extend(self.catalog.relieved_by_unguard(slot));
            }
            self.catalog.unguard(slot);
        }
        let donors = relieved.into_iter().map(|it| &self.catalog.donors[it]);
        if let Some(room_bytes) = donors.map(Donor::most_room_bytes).max() {
            self.resume_lookups();
            self.resume_puts_within(room_bytes);
        }
    }

    pub(super) fn expire_guards(&mut self) {
        for call in self.guards.expired(self.now) {
            let guarded = self.guards.remove(call).into_iter().flatten();
            guarded.for_each(|slot| self.catalog.unguard(slot));
        }
        let catalog = &mut self.catalog;
        let drained = catalog.upserts.tick(&catalog.index, self.now);
        if !drained.is_empty() {
            for slots in self.guards.iter_mut() {
                let broken = slots.extract_if(.., |it| drained.contains(it));
                broken.for_each(|slot| catalog.unguard(slot));
            }
        }
    }

    fn ask(
        &mut self,
        call: CallId,
        keys: &Keys,
        kind: CallKind,
        stops_at_miss: bool,
    ) -> ResolvedKeys {
        let seen = self.resolve(call.session, keys, stops_at_miss);
        self.catalog.lease_all(seen.hits(), self.now);
        self.observe(&seen, kind);
        seen
    }

    fn tell_existence(&mut self, call: CallId, items: &[Item]) {
        self.count(MasterCall::Exists, items, &[Status::NotFound]);
        let hits = items.iter().flatten().count();
        self.meter.count_exists(items.len(), hits);
        self.reply(call, Reply::Statuses(items.iter().map(status_of).collect()));
    }

    fn tell_locations(&mut self, call: CallId, items: &[Item]) {
        let keys = settled(items).count() as u64;
        let failed = settled(items).filter(|item| item.is_err()).count() as u64;
        self.counters.count(MasterCall::Lookup, keys, failed);
        self.reply(call, Reply::Located(self.catalog.locate(items, self.now)));
    }
}

/// A key that is loading counts when it is asked for again.
fn settled(items: &[Item]) -> impl Iterator<Item = &Item> {
    items.iter().filter(|&&item| item != Err(Status::Loading))
}
