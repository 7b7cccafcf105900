//! What a new master has found and heard of its predecessors' rosters.

use std::collections::{BTreeMap, BTreeSet};

use store_protocol::{DonorIdentity, Id, Missed, Roster, SweepMark};

use super::members::{MAX_MISSED_KEYS, SWEEP_KEYS, within_limits};

#[derive(Default)]
pub(crate) struct RosterRecovery {
    /// Whether it is still waiting for the donors' word, at its start.
    pub(crate) is_listening: bool,
    /// The stored roster, for that long.
    pub(crate) stored: Option<Roster>,
    /// The origin of that. A copy with another may have been made in ignorance of it.
    pub(crate) origin: Option<u64>,
    /// The revision that it has inherited.
    pub(crate) basis: Option<Id>,
    /// The latest copy that a donor has brought, and whether writes wait for its witnesses yet.
    pub(crate) copy: Option<Roster>,
    pub(crate) is_copy_heeded: bool,
    pub(crate) heard: BTreeMap<DonorIdentity, Testimony>,
    /// All that this master has written, for as long as it may yet inherit from the donors.
    pub(crate) written: Option<Missed>,
    /// The inherited members that have yet to report.
    pub(crate) expected: BTreeSet<u64>,
    has_admitted: bool,
}

/// What a donor that no round of this master has reached says on joining.
pub(crate) struct Testimony {
    pub(crate) donor: u64,
    pub(crate) revision: Id,
    pub(crate) counts: bool,
}

impl RosterRecovery {
    pub(crate) fn new(stored: Option<Roster>) -> Self {
        Self {
            is_listening: true,
            origin: stored.as_ref().map(|it| it.origin),
            stored,
            written: Some(Missed::default()),
            ..Self::default()
        }
    }

    pub(crate) fn is_listening(&self) -> bool {
        self.is_listening
    }

    /// Whether it is known that no more donors are about to report.
    pub(crate) fn have_all_reported(&self) -> bool {
        self.basis.is_some() && self.expected.is_empty()
    }

    pub(crate) fn note_report(&mut self, donor: u64) {
        self.expected.remove(&donor);
    }

    pub(crate) fn note_admission(&mut self) {
        self.has_admitted = true;
    }

    /// Whether this master has neither heard of an earlier one nor left a trace for a later one.
    pub(crate) fn is_blind(&self) -> bool {
        self.basis.is_none() && !self.has_admitted
    }

    pub(crate) fn note_writes(
        &mut self,
        keys: impl Iterator<Item = u64>,
        sweep: Option<&SweepMark>,
    ) {
        let Some(written) = &mut self.written else {
            return;
        };
        written.keys.extend(keys);
        let sweep = sweep.map(|it| within_limits(it.clone(), written.sweeps.iter()));
        let sweep = sweep.filter(|it| !written.sweeps.contains(it));
        written.sweeps.extend(sweep);
        if written.keys.len() + written.sweeps.len() * SWEEP_KEYS > MAX_MISSED_KEYS {
            self.written = None;
        }
    }

    pub(crate) fn is_contradicted(&self, roster: &Roster) -> bool {
        let mut heard = self.heard.values();
        heard.any(|it| it.contradicts(roster.revision, roster))
    }

    pub(crate) fn is_confirmed(&self, roster: &Roster) -> bool {
        let testifies =
            |witness: &&DonorIdentity| self.heard.get(witness).is_some_and(|it| it.counts);
        let testifying = roster.view.witnesses.iter().filter(testifies).count();
        testifying >= roster.view.quorum().max(1) && !self.is_contradicted(roster)
    }
}

impl Testimony {
    /// A donor that has restarted knows only the epochs on its disk, which may be another store's.
    pub(crate) fn contradicts(&self, revision: Id, roster: &Roster) -> bool {
        self.revision > revision
            && (self.revision.serial > 0 || roster.members.contains_key(&self.donor))
    }
}
