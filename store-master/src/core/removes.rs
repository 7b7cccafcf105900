//! Removing objects.

use store_protocol::{Remove, Reply, Status};

use super::barriers::Sequel;
use super::{CallId, Core};

impl Core {
    pub(super) fn remove(&mut self, call: CallId, Remove { keys, force }: &Remove) {
        let statuses = keys.iter().map(|key| match self.catalog.find_live(key) {
            Ok(slot) if !force && self.catalog.is_leased(slot, self.now) => Status::Leased,
            Ok(slot) => {
                self.catalog.retire(slot);
                Status::Done
            }
            Err(status) => status,
        });
        let reply = Reply::Statuses(statuses.collect());

        // The answer promises that no manifest lists these keys, so it also waits for the copies
        // that were evicted or removed just before.
        let hashes: Vec<_> = keys
            .iter()
            .map(|key| self.catalog.index.hash(key))
            .collect();
        let owing = self.catalog.donors.matching(|donor| {
            donor.owes_forgets() && hashes.iter().any(|&hash| donor.owes_forget_of(hash))
        });
        self.after_orders(owing, Sequel::Reply(call, reply));
    }
}
