//! Keeping the roster: absences, and the probes that tell a dead donor from one that is cut off.

mod recovery;
mod rounds;

use std::time::Duration;

use store_protocol::{DonorIdentity, Member};

use crate::core::{Core, Output};

impl Core {
    /// Notes on the roster that a donor has lost its connection.
    pub(crate) fn note_absence(&mut self, donor: u64) {
        let deadline = self.now + self.config.disk_grace;
        let era = self.catalog.ids.issue();
        self.roster.members.depart(donor, era, deadline);
        self.roster.probes.hurry(self.now);
        self.roster.note_turnover();
    }

    pub(crate) fn run_roster_timers(&mut self) {
        self.settle_roster();
        let donors = &mut self.catalog.donors;
        let members = &mut self.roster.members;
        members.expire(self.now, |donor| donors.connected_as(donor).is_some());
        if !members.has_absentees() && !donors.left_behind.is_empty() {
            (self.catalog.garbage).push(std::mem::take(&mut donors.left_behind));
        }
        self.roster.witnesses.note_tick();
        self.probe_missing();
    }
}

/// The pause between two probes of a donor doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// The donors that are probed at once.
const MAX_PROBES: usize = 256;

impl Core {
    /// Probes the donors whose absence slows writes: witnesses, and those that may hold any key.
    fn probe_missing(&mut self) {
        let probes = &mut self.roster.probes;
        if self.now < probes.due_at {
            return;
        }
        probes.pause = (probes.pause * 2)
            .max(self.config.tick())
            .min(LONGEST_PAUSE);
        probes.due_at = self.now + probes.pause;

        let donors = &self.catalog.donors;
        let has_successor = |it: &&DonorIdentity| donors.has_successor(it, Duration::ZERO);
        let (replaced, suspects): (Vec<_>, Vec<_>) = self.suspects().partition(has_successor);
        let witnesses = self.roster.witnesses.missing();
        let mut missing = Vec::from_iter(witnesses.chain(suspects).take(MAX_PROBES).cloned());
        missing.sort_unstable();
        missing.dedup();
        let replaced: Vec<_> = replaced.iter().map(|it| it.donor).collect();
        self.roster.members.remove(replaced);
        self.outputs.extend(missing.into_iter().map(Output::Probe));
    }

    pub(crate) fn note_death(&mut self, dead: &DonorIdentity) {
        let donors = &self.catalog.donors;
        if (donors.connected_as(dead.donor)).is_some_and(|it| donors[it].is(dead)) {
            return;
        }
        self.roster.witnesses.retire_witness(dead);
        if self.suspects().any(|it| it == dead) {
            self.roster.members.remove([dead.donor]);
        }
    }

    /// An earlier master's donors that are overdue, and have nothing to bring back if they are dead.
    fn suspects(&self) -> impl Iterator<Item = &DonorIdentity> {
        let is_suspect = |it: &&Member| {
            !it.has_disk
                && self.now >= self.config.donor_timeout
                && (self.catalog.donors.connected_as(it.identity.donor)).is_none()
        };
        let absentees = self.roster.members.unknown_absentees();
        absentees.filter(is_suspect).map(|it| &it.identity)
    }
}
