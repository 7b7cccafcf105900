//! Removing objects, by key or in a sweep of the index, and the copies that a client names.

use smallvec::SmallVec;
use store_protocol::{
    ClearReplicas, Keys, Miss, Reason, Remove, Reply, Status, Sweep, SweepMark, Swept, Tenant,
};
use te_metrics::store::MasterCall;

use crate::core::Core;
use crate::core::ids::{CallId, DonorId, Slot};
use crate::core::inflight::{Write, WrittenKey};
use crate::core::objects::{Item, Phase, Replica, TenantId};

/// One step of a sweep ends after this many slots, or this many bytes of keys.
const STRETCH_SLOTS: u32 = 1 << 10;
const STRETCH_KEY_BYTES: usize = 256 << 10;

impl Core {
    pub(super) fn remove(&mut self, call: CallId, Remove { keys, force }: &Remove) {
        let tenant = self.tenant_of(call.session);
        let mut gone = Vec::new();
        let remove = |key| {
            let key = self.catalog.index.hashed(tenant.key(key));
            let found = self.catalog.find_live(key);
            let item = found.and_then(|slot| self.remove_object(slot, *force));
            if let Ok(_) | Err(Status::NotFound) = item {
                gone.push(WrittenKey::new(key, &self.catalog.tenants));
            }
            item
        };
        let items: Vec<_> = keys.iter().map(remove).collect();
        self.count(MasterCall::Remove, &items, &[]);
        self.confirm_write(Write::of(call, &items, gone, true));
    }

    pub(super) fn sweep(&mut self, call: CallId, sweep: Sweep) {
        let tenant = self.tenant_of(call.session);
        if !sweep.remove && !sweep.prepares_removal {
            return self.reply(call, Reply::Swept(self.list(tenant, sweep.from)));
        }
        if self.is_overtaken(call) && sweep.from > 0 {
            let detail = "a donor went and came back during the removal; try again";
            return self.refuse(call, Reason::Unconfirmed, detail);
        }
        let (slots, next) = self.stretch(tenant, sweep.from);
        let mut swept = Swept {
            next,
            ..Swept::default()
        };
        if sweep.remove {
            let is_first = sweep.from == 0;
            self.counters
                .count(MasterCall::RemoveAll, is_first.into(), 0);
            let remove = |slot| self.remove_object(slot, sweep.force);
            swept.removed = slots.into_iter().flat_map(remove).count() as u64;
        } else {
            swept.keys = self.keys_of(slots.into_iter());
        }
        // Any key that is not in the index may be meant too.
        let mark = SweepMark {
            tenant: self.catalog.tenants[tenant].name.wire_name().into(),
            pattern: if sweep.remove {
                String::new()
            } else {
                sweep.pattern
            },
        };
        self.confirm_write(Write {
            call,
            reply: Reply::Swept(swept),
            keys: Vec::new(),
            sweep: Some(mark),
            revokes: true,
        });
    }

    /// Takes a step of a sweep, and says whether a donor has left and returned since the caller's
    /// last. Its keys may then lie in a stretch that is done.
    fn is_overtaken(&mut self, step: CallId) -> bool {
        let client = self.clients.get_mut(&step.session);
        client.is_some_and(|it| {
            std::mem::replace(&mut it.swept_at, self.catalog.ids.issue()) < self.latest_return
        })
    }

    /// The keys that the readers of `tenant` see in the stretch of the index that starts at `from`.
    pub fn list_of(&self, tenant: &Tenant, from: u32) -> Swept {
        let tenant = self.catalog.tenants.find(tenant);
        tenant.map_or_else(Swept::default, |tenant| self.list(tenant, from))
    }

    /// The keys that a tenant's readers see in one stretch of the index.
    fn list(&self, tenant: TenantId, from: u32) -> Swept {
        let (slots, next) = self.stretch(tenant, from);
        let visible = slots.into_iter().filter(|&it| self.catalog.is_visible(it));
        Swept {
            keys: self.keys_of(visible),
            removed: 0,
            next,
        }
    }

    fn keys_of(&self, slots: impl Iterator<Item = Slot>) -> Keys {
        slots
            .map(|it| self.catalog.index.key_of(it).bytes)
            .collect()
    }

    /// A tenant's live objects of one step, and where the next starts unless there is none.
    fn stretch(&self, tenant: TenantId, from: u32) -> (Vec<Slot>, Option<u32>) {
        let index = &self.catalog.index;
        let (mut slots, next) = index.slots(from, STRETCH_SLOTS);
        slots.retain(|&slot| index[slot].phase == Phase::Live && index.tenant_of(slot) == tenant);
        let mut bytes = 0;
        let cut = slots.iter().position(|&slot| {
            let is_full = bytes >= STRETCH_KEY_BYTES;
            bytes += index.key_of(slot).bytes.len();
            is_full
        });
        let next = cut.map(|at| slots[at].0).or(next);
        slots.truncate(cut.unwrap_or(slots.len()));
        (slots, next)
    }

    fn remove_object(&mut self, slot: Slot, force: bool) -> Item {
        if !force && self.catalog.is_leased(slot, self.now) {
            return Err(Status::Leased);
        }
        self.catalog.discard(slot, Miss::Removed);
        Ok(slot)
    }

    pub(super) fn clear_replicas(&mut self, call: CallId, clear: &ClearReplicas) {
        let tenant = self.tenant_of(call.session);
        let segment = self.catalog.donors.of_segment(&clear.segment);
        let is_cleared = |it: &Replica| segment.contains(&it.donor) && !it.is_on_disk();
        let (mut gone, mut told) = (Vec::new(), Vec::new());
        let clear_one = |key| {
            let key = self.catalog.index.hashed(tenant.key(key));
            let slot = self.catalog.find_live(key)?;
            if !self.catalog.index[slot].replicas.iter().any(is_cleared) {
                return Err(Status::NotFound);
            } else if self.catalog.is_leased(slot, self.now) {
                return Err(Status::Leased);
            } else if self.catalog.index[slot].replicas.iter().all(is_cleared) {
                self.catalog.discard(slot, Miss::Removed);
                gone.push(WrittenKey::new(key, &self.catalog.tenants));
            } else {
                told.extend(self.drop_copies(slot, is_cleared));
            }
            Ok(slot)
        };
        let items: Vec<Item> = clear.keys.iter().map(clear_one).collect();
        self.count(MasterCall::Remove, &items, &[]);
        // An object that went with its last copy is removed, and must stay so as after any remove.
        self.confirm_write_after(told, Write::of(call, &items, gone, true));
    }

    /// Drops some of a live object's copies, and has it want no more than it has left, so that no
    /// repair brings them back. Gives the connected donors that have orders for that.
    pub(super) fn drop_copies(
        &mut self,
        slot: Slot,
        is_dropped: impl Fn(&Replica) -> bool,
    ) -> SmallVec<[DonorId; 4]> {
        let catalog = &mut self.catalog;
        let dropped = catalog.index[slot]
            .replicas
            .iter()
            .filter(|it| is_dropped(it));
        let mut told: SmallVec<_> = dropped.map(|it| it.donor).collect();
        catalog.drop_replicas(slot, Miss::Removed, is_dropped);
        catalog.placed.insert(slot, ());
        let holders = catalog.index[slot].holders();
        if holders < catalog.index[slot].wanted_replicas.into() {
            catalog.index.set_wanted_replicas(slot, holders as u8);
            // The next master learns that number from the manifests.
            for copy in catalog.index[slot].memory_replicas() {
                let commit = catalog.commit_of(slot, copy, self.now);
                catalog.donors.commit(copy.donor, commit);
                told.push(copy.donor);
            }
        }
        told.retain(|it| catalog.donors[*it].is_connected());
        // A donor that is leaving may have the only copy now.
        self.hand_over_later(slot);
        told
    }
}
