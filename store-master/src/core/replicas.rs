//! Dropping the copies that a client names, for a clear or at the end of a move.

use smallvec::SmallVec;
use store_protocol::{ClearReplicas, Miss, Reply, Status};
use te_metrics::store::MasterCall;

use super::catalog::{Item, status_of};
use super::donors::DonorId;
use super::index::{Replica, Slot};
use super::stream::PendingOrder;
use super::writes::{Write, WrittenKey};
use super::{CallId, Core};

impl Core {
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
                told.extend(self.thin_out(slot, is_cleared));
            }
            Ok(slot)
        };
        let items: Vec<Item> = clear.keys.iter().map(clear_one).collect();
        self.count(MasterCall::Remove, &items, &[]);
        // An object that went with its last copy is removed, and must stay so as after any remove.
        let write = Write {
            call,
            reply: Reply::Statuses(items.iter().map(status_of).collect()),
            revokes: !gone.is_empty(),
            keys: gone,
            sweep: None,
        };
        self.confirm_write_after(told, write);
    }

    /// Drops some of a live object's copies, and has it want no more than it has left, so that no
    /// repair brings them back. Gives the connected donors that have orders for that.
    pub(super) fn thin_out(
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
        catalog.placed.insert(slot);
        let holders = catalog.index[slot].holders();
        if holders < catalog.index[slot].wanted_replicas.into() {
            catalog.index.set_wanted_replicas(slot, holders as u8);
            // The next master learns that number from the manifests.
            for copy in catalog.index[slot].memory_replicas() {
                let commit = catalog.commit_of(slot, copy, self.now);
                catalog
                    .donors
                    .charge(copy.donor, PendingOrder::Commit(commit.into()));
                told.push(copy.donor);
            }
        }
        told.retain(|it| catalog.donors[*it].is_connected());
        // A donor that is leaving may have the only copy now.
        self.hand_over_later(slot);
        told
    }
}
