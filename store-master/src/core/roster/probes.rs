//! Telling a donor that has died from one that is cut off: its port refuses connections.

use std::time::Duration;

use store_protocol::{DonorIdentity, Member};

use crate::core::{Core, Output};

/// The pause between two probes of a donor doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// The donors that are probed at once.
const MAX_PROBES: usize = 256;

#[derive(Default)]
pub(super) struct Probes {
    due_at: Duration,
    pause: Duration,
}

impl Probes {
    pub(super) fn hurry(&mut self, now: Duration) {
        (self.due_at, self.pause) = (now, Duration::ZERO);
    }
}

impl Core {
    /// Probes the donors whose absence slows writes: witnesses, and those that may hold any key.
    pub(super) fn probe_the_missing(&mut self) {
        let probes = &mut self.registrar.probes;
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
        let witnesses = self.registrar.witnesses.missing();
        let mut missing: Vec<_> = witnesses
            .chain(suspects)
            .take(MAX_PROBES)
            .cloned()
            .collect();
        missing.sort_unstable();
        missing.dedup();
        let replaced: Vec<_> = replaced.iter().map(|it| it.donor).collect();
        self.registrar.members.remove(replaced);
        self.outputs.extend(missing.into_iter().map(Output::Probe));
    }

    pub(in crate::core) fn note_death(&mut self, dead: &DonorIdentity) {
        let donors = &self.catalog.donors;
        if (donors.connected_as(dead.donor)).is_some_and(|it| donors[it].is(dead)) {
            return;
        }
        self.registrar.witnesses.discharge(dead);
        if self.suspects().any(|it| it == dead) {
            self.registrar.members.remove([dead.donor]);
        }
    }

    /// An earlier master's donors that are overdue, and have nothing to bring back if they are dead.
    fn suspects(&self) -> impl Iterator<Item = &DonorIdentity> {
        let is_suspect = |it: &&Member| {
            !it.has_disk
                && self.now >= self.config.donor_timeout
                && (self.catalog.donors.connected_as(it.identity.donor)).is_none()
        };
        let absentees = self.registrar.members.unknown_absentees();
        absentees.filter(is_suspect).map(|it| &it.identity)
    }
}
