//! A put or a remove is acknowledged once no later master can bring back what it took away.
//!
//! Each donor that held an earlier value has then forgotten it for good, or the roster says that it
//! missed the write.

use store_protocol::{Reply, SweepMark, fingerprint};

use super::barriers::{BarrierId, Continuation};
use super::donors::DonorId;
use super::index::Hashed;
use super::tenants::Tenants;
use super::{CallId, Core};

/// A write that has taken effect in the index.
pub(super) struct Write {
    pub(super) call: CallId,
    pub(super) reply: Reply,
    pub(super) keys: Vec<WrittenKey>,
    pub(super) sweep: Option<SweepMark>,
    /// Whether it takes a value back, as a remove or an upsert does and a plain put does not.
    pub(super) revokes: bool,
}

/// A key's hash in this master's index, and in every master's roster.
#[derive(Clone, Copy)]
pub(super) struct WrittenKey {
    hash: u64,
    fingerprint: u64,
}

impl WrittenKey {
    pub(super) fn new(Hashed { key, hash }: Hashed<'_>, tenants: &Tenants) -> Self {
        let fingerprint = fingerprint(tenants[key.tenant].name.wire_name(), key.bytes);
        Self { hash, fingerprint }
    }
}

impl Core {
    pub(super) fn confirm_write(&mut self, write: Write) {
        self.confirm_write_after(Vec::new(), write);
    }

    /// The same for a write that has given the connected donors `told` other orders too.
    pub(super) fn confirm_write_after(&mut self, told: Vec<DonorId>, write: Write) {
        let fingerprints = write.keys.iter().map(|it| it.fingerprint);
        (self.registrar.succession).note_writes(fingerprints, write.sweep.as_ref());

        // This includes the copies that were evicted or removed just before.
        let mut owing = self.catalog.donors.owing_forgets();
        let donors = &self.catalog.donors;
        owing.retain(|&id| write.sweep.is_some() || write.owed_by(id, self).next().is_some());
        let absent: Vec<_> = owing
            .extract_if(.., |id| !donors[*id].is_connected())
            .collect();
        let is_missed = |key: &&WrittenKey| {
            self.may_be_left_behind(key.hash)
                || absent
                    .iter()
                    .any(|&id| donors[id].stream.owes_forget_of(key.hash))
        };
        let missed = write.keys.iter().filter(is_missed).map(|it| it.fingerprint);
        let missed = missed.collect();
        let round = (self.registrar.members).note_missed(missed, write.sweep.clone());

        let is_on_disk = |id: &mut DonorId| {
            let stream = &donors[*id].stream;
            match write.sweep {
                Some(_) => stream.owes_a_sync(),
                None => write.keys.iter().any(|it| stream.owes_sync_of(it.hash)),
            }
        };
        let syncing: Vec<_> = owing.extract_if(.., is_on_disk).collect();
        owing.extend(told);
        self.after_syncs(
            owing,
            syncing,
            Continuation::Confirm(Box::new(write), round),
        );
    }

    /// Notes on the roster what a donor that has just gone owed of the writes that waited for it.
    pub(super) fn skip(&mut self, donor: DonorId, barriers: &[BarrierId]) {
        for &barrier in barriers {
            let Continuation::Confirm(write, _) = self.barriers.sequel(barrier) else {
                continue;
            };
            let (owed, sweep) = (write.owed_by(donor, self).collect(), write.sweep.clone());
            let missed_in = self.registrar.members.note_missed(owed, sweep);
            if let Continuation::Confirm(_, round) = self.barriers.sequel_mut(barrier) {
                *round = missed_in.max(*round);
            }
        }
    }

    /// Answers a write that no connected donor owes any more, and that `round` records for others.
    pub(super) fn acknowledge_write(&mut self, write: Write, round: u64) {
        let round = round.max(self.registrar.members.binding_round());
        self.after_round(
            round,
            write.revokes,
            Continuation::Reply(write.call, write.reply),
        );
    }

    /// A key that was not stored, although its writer is content, is lost to donors yet to be heard of.
    pub(super) fn note_declined(&mut self, key: Hashed<'_>) {
        let fingerprint = WrittenKey::new(key, &self.catalog.tenants).fingerprint;
        (self.registrar.succession).note_writes([fingerprint].into_iter(), None);
    }

    /// Whether some manifest may list a value that the index lacks, under a key with this hash.
    pub(super) fn may_linger(&self, hash: u64) -> bool {
        self.may_be_left_behind(hash) || self.catalog.donors.is_forget_owed(hash)
    }

    fn may_be_left_behind(&self, hash: u64) -> bool {
        let members = &self.registrar.members;
        members.has_unknown_absentees()
            || members.has_absentees() && self.catalog.donors.left_behind.may_contain(hash)
    }
}

impl Write {
    /// The fingerprints of its keys under which a donor has yet to forget a copy.
    fn owed_by(&self, donor: DonorId, core: &Core) -> impl Iterator<Item = u64> {
        let stream = &core.catalog.donors[donor].stream;
        let owed = self.keys.iter().filter(|it| stream.owes_forget_of(it.hash));
        owed.map(|it| it.fingerprint)
    }
}
