//! The one durable record: which donors a later master may believe, and what each has missed.
//!
//! A donor is on it before it takes a put. A write that skips a donor is acknowledged only once the
//! roster says so, and no later master can take an earlier revision for the latest, whether it has
//! this one's state or only the donors' word.

mod members;
mod probes;
mod rounds;
mod succession;
mod witnesses;

use store_protocol::Roster;

pub(super) use self::members::Members;
use self::probes::Probes;
use self::rounds::Rounds;
use self::succession::Succession;
use self::witnesses::Witnesses;
use super::Core;

/// What a master finds of its predecessors.
#[derive(Clone, Debug)]
pub enum StoredRoster {
    /// It has nowhere to keep a roster.
    None,
    /// It has such a place, and that is empty.
    Blank,
    /// The roster that was saved last.
    Kept(Box<Roster>),
}

/// All that a master keeps about its roster.
pub(super) struct Registrar {
    pub(super) members: Members,
    pub(super) succession: Succession,
    witnesses: Witnesses,
    rounds: Rounds,
    probes: Probes,
}

impl Registrar {
    pub(super) fn new(stored: StoredRoster, epoch: u64) -> Self {
        let has_storage = !matches!(stored, StoredRoster::None);
        let stored = match stored {
            StoredRoster::Kept(roster) => Some(*roster),
            StoredRoster::None | StoredRoster::Blank => None,
        };
        Self {
            members: Members::new(epoch),
            succession: Succession::new(stored),
            witnesses: Witnesses::default(),
            rounds: Rounds::new(has_storage),
            probes: Probes::default(),
        }
    }

    /// Notes that a donor has come, gone or asked to leave, which may change who the witnesses are.
    pub(super) fn note_turnover(&mut self) {
        self.witnesses.note_turnover();
    }
}

impl Core {
    /// Notes on the roster that a donor has lost its connection.
    pub(super) fn note_absence(&mut self, donor: u64) {
        let deadline = self.now + self.config.disk_grace;
        let era = self.ids.issue();
        self.registrar.members.depart(donor, era, deadline);
        self.registrar.probes.hurry(self.now);
        self.registrar.note_turnover();
    }

    pub(super) fn run_roster_timers(&mut self) {
        self.settle_succession();
        let donors = &mut self.catalog.donors;
        let members = &mut self.registrar.members;
        members.expire(self.now, |donor| donors.connected_as(donor).is_some());
        if !members.has_absentees() {
            donors.left_behind.clear();
        }
        self.registrar.witnesses.note_tick();
        self.probe_the_missing();
    }
}
