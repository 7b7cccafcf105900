//! Removing objects, by key or in a sweep of the index.

use store_protocol::{Remove, Reply, Status, Sweep, Swept};
use te_metrics::store::MasterCall;

use super::barriers::Sequel;
use super::catalog::{Item, status_of};
use super::donors::Donor;
use super::index::Slot;
use super::{CallId, Core};

/// One step of a sweep ends after this many slots, or this many bytes of keys.
const STRETCH_SLOTS: usize = 1 << 10;
const STRETCH_KEY_BYTES: usize = 256 << 10;

impl Core {
    pub(super) fn remove(&mut self, call: CallId, Remove { keys, force }: &Remove) {
        let remove = |key| self.remove_object(self.catalog.find_live(key)?, *force);
        let items: Vec<_> = keys.iter().map(remove).collect();
        self.count(MasterCall::Remove, &items, &[]);
        let reply = Reply::Statuses(items.iter().map(status_of).collect());

        // The answer promises that no manifest lists these keys, so it also waits for the copies
        // that were evicted or removed just before.
        let owing = self.catalog.owing_forgets_of(keys.iter());
        self.after_orders(owing, Sequel::Reply(call, reply));
    }

    pub(super) fn sweep(
        &mut self,
        call: CallId,
        Sweep {
            from,
            remove,
            force,
            ..
        }: Sweep,
    ) {
        if !remove {
            return self.reply(call, Reply::Swept(self.list(from)));
        }
        self.tally
            .count(MasterCall::RemoveAll, u64::from(from == 0), 0);
        let (slots, next) = self.stretch(from);
        let removed = slots
            .into_iter()
            .flat_map(|slot| self.remove_object(slot, force));
        let swept = Swept {
            removed: removed.count() as u64,
            next,
            ..Swept::default()
        };
        let owing = self.catalog.donors.matching(Donor::owes_forgets);
        self.after_orders(owing, Sequel::Reply(call, Reply::Swept(swept)));
    }

    /// The keys in one stretch of the index.
    pub(crate) fn list(&self, from: u32) -> Swept {
        let (slots, next) = self.stretch(from);
        let keys = slots.into_iter().map(|slot| &self.catalog.index[slot].key);
        Swept {
            keys: keys.collect(),
            removed: 0,
            next,
        }
    }

    fn stretch(&self, from: u32) -> (Vec<Slot>, Option<u32>) {
        self.catalog
            .index
            .stretch(from, STRETCH_SLOTS, STRETCH_KEY_BYTES)
    }

    fn remove_object(&mut self, slot: Slot, force: bool) -> Item {
        if !force && self.catalog.is_leased(slot, self.now) {
            return Err(Status::Leased);
        }
        self.catalog.retire(slot);
        Ok(slot)
    }
}
