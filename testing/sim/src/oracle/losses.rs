//! The oracle for loss: a value whose bytes survive, and that nobody removed or evicted, comes back.
//!
//! The cases in which it need not are the ones that `docs/failures.md` lists.

use std::collections::{BTreeMap, BTreeSet};

use store_master::simulation::{SessionId, StoredRoster};
use store_protocol::{Id, Join, Orders};

use super::Oracle;
use crate::Checked;
use crate::election::Term;
use crate::keys::Key;

/// What the loss of the masters' state does to the guarantees.
#[derive(Default)]
pub(super) struct Amnesia {
    /// How many masters, up to each one, have started with no state.
    lineages: BTreeMap<Term, u32>,
    /// The donors that have been up since such a start, and that no master has admitted since.
    orphans: BTreeSet<u64>,
    /// Those whose joins each master has had.
    heard: BTreeMap<Term, BTreeSet<u64>>,
    /// The masters whose latest round may not have reached enough of the earlier witnesses.
    unwitnessed: BTreeSet<Term>,
    /// The witnesses of the latest round that was sent, who may include one that has died.
    witnesses: BTreeSet<u64>,
    /// What has happened since all donors were last serving one master.
    has_lost_state: bool,
    has_lost_a_witness: bool,
}

impl Amnesia {
    pub(super) fn lineage_of(&self, term: Term) -> u32 {
        self.lineages[&term]
    }

    /// Whether no master but the first has started with no state.
    pub(super) fn is_absent(&self) -> bool {
        self.lineages.values().next_back() <= Some(&1)
    }

    pub(super) fn note_join(&mut self, term: Term, join: &Join) {
        self.heard.entry(term).or_default().insert(join.donor);
        self.has_lost_a_witness |= !join.may_testify;
    }

    /// A donor has ended, or has asked to leave.
    pub(super) fn note_departure(&mut self) {
        self.has_lost_a_witness = true;
    }

    pub(super) fn note_orders(&mut self, term: Term, orders: &Orders) {
        self.has_lost_a_witness |= orders.report && self.is_blind(term);
        if let Some(amendment) = &orders.amendment {
            self.witnesses = amendment.view.witnesses.iter().map(|it| it.donor).collect();
            match amendment.earlier_views.is_empty() {
                true => self.unwitnessed.remove(&term),
                false => self.unwitnessed.insert(term),
            };
        }
    }

    /// Whether a write that skips a donor may be unknown to the next master that has no state.
    pub(super) fn may_forget(&self, term: Term, is_plain_put: bool) -> bool {
        self.is_blind(term) || is_plain_put && self.unwitnessed.contains(&term)
    }

    /// Whether some donor may hold a copy of the roster that this master knows nothing of.
    fn is_blind(&self, term: Term) -> bool {
        let heard = self.heard.get(&term);
        (self.orphans.iter()).any(|it| !heard.is_some_and(|heard| heard.contains(it)))
    }
}

impl Oracle {
    pub(super) fn note_stored_roster(&mut self, term: Term, stored: &StoredRoster) {
        let is_lost = !matches!(stored, StoredRoster::Kept(_));
        let amnesia = &mut self.amnesia;
        let lineage = amnesia.lineages.values().next_back().unwrap_or(&0) + u32::from(is_lost);
        amnesia.lineages.insert(term, lineage);
        if is_lost {
            amnesia.has_lost_state = true;
            let alive = self.donors.iter().filter(|(_, it)| !it.has_ended());
            amnesia.orphans = alive.map(|(&donor, _)| donor).collect();
        }
    }

    pub(super) fn note_admission(&mut self, term: Term, donor: u64) {
        self.amnesia.orphans.remove(&donor);
        let is_serving =
            |donor: &&u64| self.stays(term, **donor) && !self.donors[donor].has_ended();
        let connected = self.members.values().filter(|it| it.term == term).count();
        if [connected, self.donors.keys().filter(is_serving).count()] == [self.donor_count; 2]
            && self.amnesia.witnesses.iter().all(|it| is_serving(&it))
            && self.amnesia.lineages.keys().next_back() == Some(&term)
        {
            self.amnesia.orphans.clear();
            (self.amnesia.has_lost_state, self.amnesia.has_lost_a_witness) = (false, false);
        }
    }

    /// Whether the master may turn down the manifest of a donor that is joining.
    pub(super) fn may_wipe(&self, session: SessionId) -> bool {
        let member = &self.members[&session];
        let record = &self.donors[&member.donor];
        let is_overdue = self.now >= record.answered_at + self.disk_grace * 9 / 10;
        !self.donors_are_healthy
            && (is_overdue
                || record.has_asked_to_leave && member.disk_bytes == 0
                || self.amnesia.has_lost_state && self.amnesia.has_lost_a_witness)
    }

    /// Once the faults have healed, checks the copies that the donors' memory and disks really hold
    /// against the keys that the master finds.
    pub(crate) fn check_survivors(
        &self,
        copies: impl Iterator<Item = Id>,
        is_found: impl Fn(Key) -> bool,
    ) -> Checked {
        let mut survivors = copies.map(|it| self.by_id[&it]);
        match survivors.find(|&id| self.is_owed(id) && !is_found(self.writes[id].key)) {
            Some(id) => Err(self.lost(id, "a donor has its bytes, and the master does not know")),
            None => Ok(()),
        }
    }
}
