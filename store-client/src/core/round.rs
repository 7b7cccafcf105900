//! What gets and puts have in common: transfers under one answer of the master.

use std::collections::BTreeMap;
use std::time::Duration;

use store_protocol::{Call, Id, Located, Object, Placement, Site, Welcome};
use transport_core::{Error, Protocol, Result};

use super::faults::{is_donors_fault, is_stall};

/// Keeps a master with absurd timers from making this client spin.
const SHORTEST_RENEWAL: Duration = Duration::from_millis(1);

/// A donor's silence below this says more about the machines' load than about the donor.
const SHORTEST_STALL_TIMEOUT: Duration = Duration::from_secs(1);

/// What a get or a put needs next.
#[derive(Debug)]
pub enum Action {
    /// Make this call, and hand its reply in before polling again. Its hold then replaces the one
    /// before. A [`Call::PutEnd`] ends the hold instead, and goes on that one's connection or
    /// [lapses](crate::Error::Lapsed). So does a [`Call::Publish`], beside which the put's
    /// [seals](super::Put::seals) are written.
    Call(Call),
    /// Start what `poll_transfers` gives.
    Transfer,
    /// Renew the hold.
    Renew,
    /// Release the hold.
    Release,
    /// Mark the donor of the site at this position so, until it answers again.
    MarkUnhealthy(usize, Unhealthy),
    /// Poll again once a transfer has ended, or at this time.
    Wait(Duration),
    /// Release the hold, and take the results.
    Finish,
}

/// The state of a donor that has failed a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unhealthy {
    /// It is the last choice.
    Degraded,
    /// A call has spent its whole timeout on the donor's silence, so no other waits for it.
    Down,
}

/// The donors that have failed lately, by id.
pub type UnhealthyDonors = BTreeMap<u64, Unhealthy>;

/// The times of a call's hold: the guard or reservation that it takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct HoldTiming {
    pub(crate) call: u64,
    /// When the call was sent, which is when the hold is taken to begin.
    pub(crate) began: Duration,
    pub(super) renewal: Duration,
    /// How long a donor may be silent before a transfer moves on: as long as the master waits.
    pub(crate) stall_timeout: Duration,
}

impl HoldTiming {
    /// That of the call with this id, which is sent `now` to the master that gave `welcome`.
    pub fn new(now: Duration, call: u64, welcome: &Welcome) -> Self {
        Self {
            call,
            began: now,
            renewal: Duration::from_micros(welcome.renew_micros).max(SHORTEST_RENEWAL),
            stall_timeout: Duration::from_micros(welcome.guard_micros).max(SHORTEST_STALL_TIMEOUT),
        }
    }
}

/// A read or a write of one copy.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// The position of its key in the batch.
    pub key: usize,
    /// The value.
    pub object: &'a Object,
    /// The copy.
    pub placement: &'a Placement,
    /// What a write goes under, so that it can be fenced.
    pub token: Option<Id>,
}

/// The copy that a key's latest transfer was of.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PlacementRef {
    pub(super) id: Id,
    pub(super) site: u32,
}

impl From<&Placement> for PlacementRef {
    fn from(&Placement { id, site, .. }: &Placement) -> Self {
        Self { id, site }
    }
}

#[derive(Debug, Default)]
pub(super) struct TransferRound {
    pub(super) located: Located,
    pub(super) hold: HoldTiming,
    pub(super) in_flight: usize,
    renewed_at: Duration,
    /// The sites that have failed, and how many of them have been reported.
    unhealthy: Vec<(u32, Unhealthy)>,
    reported: usize,
}

impl TransferRound {
    pub(super) fn new(located: Located, hold: HoldTiming) -> Self {
        Self {
            located,
            hold,
            renewed_at: hold.began,
            ..Self::default()
        }
    }

    /// Takes the end of a transfer, and whether its call still `has_time` for a silent donor.
    pub(super) fn handle_transfer(&mut self, site: u32, result: &Result<Protocol>, has_time: bool) {
        self.in_flight -= 1;
        match result {
            Err(error) if is_stall(error) && !has_time => {
                self.mark_unhealthy(site, Unhealthy::Down)
            }
            Err(error) if is_donors_fault(error) => self.mark_unhealthy(site, Unhealthy::Degraded),
            _ => {}
        }
    }

    pub(super) fn mark_unhealthy(&mut self, site: u32, health: Unhealthy) {
        if !self.unhealthy.contains(&(site, health)) {
            self.unhealthy.push((site, health));
        }
    }

    /// Gives nothing once all transfers have ended.
    pub(super) fn poll_action(&mut self, now: Duration) -> Option<Action> {
        let renew_at = self.renewed_at + self.hold.renewal;
        if let Some(&(site, health)) = self.unhealthy.get(self.reported) {
            self.reported += 1;
            Some(Action::MarkUnhealthy(site as usize, health))
        } else if self.in_flight == 0 {
            None
        } else if now < renew_at {
            Some(Action::Wait(renew_at))
        } else {
            self.renewed_at = now;
            Some(Action::Renew)
        }
    }
}

/// The error for a transfer that is not even tried, with a donor that is down.
pub(super) fn donor_is_down(site: &Site, after: Duration) -> crate::Error {
    let peer = site.address.clone();
    Error::TimedOut { peer, after }.into()
}
