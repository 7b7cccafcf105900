//! A put or a remove is acknowledged once no later master can bring back what it took away.
//!
//! Each donor that held an earlier value has then forgotten it for good, or the roster says that it
//! missed the write.

use crate::core::Core;
use crate::core::ids::{BarrierId, DonorId};
use crate::core::inflight::{Continuation, Write, WrittenKey};
use crate::core::objects::Hashed;

impl Core {
    pub(super) fn confirm_write(&mut self, write: Write) {
        self.confirm_write_after(Vec::new(), write);
    }

    /// The same for a write that has given the connected donors `told` other orders too.
    pub(super) fn confirm_write_after(&mut self, told: Vec<DonorId>, write: Write) {
        let fingerprints = write.keys.iter().map(|it| it.fingerprint);
        (self.roster.recovery).note_writes(fingerprints, write.sweep.as_ref());

        // This includes the copies that were evicted or removed just before.
        let mut owing = self.catalog.donors.owing_forgets();
        let donors = &self.catalog.donors;
        owing.retain(|&id| write.sweep.is_some() || write.owed_by(id, donors).next().is_some());
        let absent: Vec<_> = owing
            .extract_if(.., |id| !donors[*id].is_connected())
            .collect();
        let is_missed = |key: &&WrittenKey| {
            let owes = |&id: &DonorId| donors[id].stream.owes_forget_of(key.hash);
            self.may_be_left_behind(key.hash) || absent.iter().any(owes)
        };
        let missed = write.keys.iter().filter(is_missed).map(|it| it.fingerprint);
        let missed = missed.collect();
        let round = (self.roster.members).note_missed(missed, write.sweep.clone());

        let is_on_disk = |id: &mut DonorId| {
            let stream = &donors[*id].stream;
            match write.sweep {
                Some(_) => stream.owes_a_sync(),
                None => write.keys.iter().any(|it| stream.owes_sync_of(it.hash)),
            }
        };
        let syncing: Vec<_> = owing.extract_if(.., is_on_disk).collect();
        owing.extend(told);
        let then = Continuation::Confirm(Box::new(write), round);
        self.after_syncs(owing, syncing, then);
    }

    /// Notes on the roster what a donor that has just gone owed of the writes that waited for it.
    pub(super) fn note_missed_by(&mut self, donor: DonorId, barriers: &[BarrierId]) {
        for &barrier in barriers {
            let Continuation::Confirm(write, _) = self.barriers.continuation(barrier) else {
                continue;
            };
            let (owed, sweep) = (
                write.owed_by(donor, &self.catalog.donors).collect(),
                write.sweep.clone(),
            );
            let missed_in = self.roster.members.note_missed(owed, sweep);
            if let Continuation::Confirm(_, round) = self.barriers.continuation_mut(barrier) {
                *round = missed_in.max(*round);
            }
        }
    }

    /// Answers a write that no connected donor owes any more, and that `round` records for others.
    pub(super) fn acknowledge_write(&mut self, write: Write, round: u64) {
        let round = round.max(self.roster.members.binding_round());
        let then = Continuation::Reply(write.call, write.reply);
        self.after_round(round, write.revokes, then);
    }

    /// A key that was not stored, although its writer is content, is lost to donors yet to be heard of.
    pub(super) fn note_declined(&mut self, key: Hashed<'_>) {
        let fingerprint = WrittenKey::new(key, &self.catalog.tenants).fingerprint;
        (self.roster.recovery).note_writes([fingerprint].into_iter(), None);
    }

    /// Whether some manifest may list a value that the index lacks, under a key with this hash.
    pub(super) fn may_linger(&self, hash: u64) -> bool {
        self.may_be_left_behind(hash) || self.catalog.donors.is_forget_owed(hash)
    }

    /// Whether an absent donor that is not in the index may hold a key with this hash.
    pub(super) fn may_be_left_behind(&self, hash: u64) -> bool {
        let members = &self.roster.members;
        members.has_unknown_absentees()
            || members.has_absentees() && self.catalog.donors.left_behind.may_contain(hash)
    }
}
