//! The one durable record: which donors a later master may believe, and what each has missed.
//!
//! A donor is on it before it takes a put. A write that skips a donor is acknowledged only once the
//! roster says so, and no later master can take an earlier revision for the latest, whether it has
//! this one's state or only the donors' word.

mod members;
mod recovery;
mod rounds;
mod witnesses;

use std::time::Duration;

use store_protocol::Roster;

use self::members::Members;
use self::recovery::RosterRecovery;
pub(crate) use self::recovery::Testimony;
pub(crate) use self::rounds::RoundWaiter;
use self::rounds::Rounds;
use self::witnesses::Witnesses;
pub(crate) use self::witnesses::{LAPSE, MAX_WITNESSES};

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
pub(crate) struct RosterState {
    pub(crate) members: Members,
    pub(crate) recovery: RosterRecovery,
    pub(crate) witnesses: Witnesses,
    pub(crate) rounds: Rounds,
    pub(crate) probes: Probes,
}

impl RosterState {
    pub(crate) fn new(stored: StoredRoster, epoch: u64) -> Self {
        let has_storage = !matches!(stored, StoredRoster::None);
        let stored = match stored {
            StoredRoster::Kept(roster) => Some(*roster),
            StoredRoster::None | StoredRoster::Blank => None,
        };
        Self {
            members: Members::new(epoch),
            recovery: RosterRecovery::new(stored),
            witnesses: Witnesses::default(),
            rounds: Rounds {
                has_storage,
                ..Rounds::default()
            },
            probes: Probes::default(),
        }
    }

    /// Notes that a donor has come, gone or asked to leave, which may change who the witnesses are.
    pub(crate) fn note_turnover(&mut self) {
        self.witnesses.note_turnover();
    }
}

#[derive(Default)]
pub(crate) struct Probes {
    pub(crate) due_at: Duration,
    pub(crate) pause: Duration,
}

impl Probes {
    pub(crate) fn hurry(&mut self, now: Duration) {
        (self.due_at, self.pause) = (now, Duration::ZERO);
    }
}
