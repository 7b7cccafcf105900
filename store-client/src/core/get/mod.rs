//! The one path of every get.
//!
//! A get goes in rounds: a lookup, then reads under that lookup's guard. One round is the rule. A
//! key goes into another if it was still on disk, or its read failed or ended after the guard did.
//! Placement ids are never reused, so a late read was good if the next lookup still names its
//! placement. A batch that is too long for one lookup is got one part after another.

mod key;
#[cfg(test)]
mod tests;

use std::mem;
use std::time::Duration;

use store_protocol::limits::MAX_REPLICAS;
use store_protocol::{Call, Keys, Lookup, Object, Reply, Site, Status};
use transport_core::Protocol;

pub use self::key::{Distance, ReadTarget};
use self::key::{KeyState, Preference, ReadState};
use super::parts::{self, Parts};
use super::replies;
use super::round::{Action, HoldTiming, Transfer, TransferRound, Unhealthy, UnhealthyDonors};
use crate::{Error, Found, Result};

/// Enough to try every copy of an object, and of one that replaces it meanwhile.
const MAX_READS: u32 = 2 * MAX_REPLICAS;

/// The pause before asking again about a donor that the master has not heard from lately.
const DOUBT_PAUSE: Duration = Duration::from_millis(25);

/// A batch get, from its first lookup to its results.
#[derive(Debug)]
pub struct Get {
    keys: Keys,
    states: Vec<KeyState>,
    timeout: Duration,
    began: Duration,
    phase: Phase,
    /// The positions of the keys in this round.
    open: Vec<usize>,
    later: Parts,
    round: TransferRound,
    /// Whether the last lookup found keys that are on their way from disk.
    awaits_disk: bool,
    /// Whether its keys have been looked up, by an earlier round or by their read session.
    is_repeat: bool,
    /// The rounds that have read, and when the last one ended or else the first lookup did.
    reads: u32,
    read_at: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// The next lookup is due at this time.
    Pausing(Duration),
    Located,
    Reading {
        has_read: bool,
    },
    /// No part of the batch is under way.
    Idle,
}

impl Get {
    /// A get of `keys`, each with its target or the reason why it is not to be read.
    pub fn new(
        now: Duration,
        keys: Keys,
        targets: impl IntoIterator<Item = Result<ReadTarget>>,
        timeout: Duration,
    ) -> Self {
        let states: Vec<_> = targets.into_iter().map(KeyState::new).collect();
        let lens = keys.iter().map(<[u8]>::len).enumerate();
        Self {
            later: parts::cut(lens.filter(|&(key, _)| !states[key].is_done())),
            keys,
            timeout,
            began: now,
            phase: Phase::Idle,
            open: Vec::new(),
            round: TransferRound::default(),
            awaits_disk: false,
            is_repeat: false,
            reads: 0,
            read_at: None,
            states,
        }
    }

    /// What to do next.
    pub fn poll_action(&mut self, now: Duration) -> Action {
        loop {
            let action = match self.phase {
                Phase::Pausing(until) if now < until => Some(Action::Wait(until)),
                Phase::Pausing(_) => Some(self.look_up()),
                Phase::Located => Some(Action::Transfer),
                Phase::Reading { has_read } => {
                    (self.round.poll_action(now)).or_else(|| self.end_round(now, has_read))
                }
                Phase::Idle => self.begin_part(now),
            };
            if let Some(action) = action {
                return action;
            }
        }
    }

    /// Takes what came of an [`Action::Call`].
    pub fn handle_reply(&mut self, now: Duration, reply: Result<(Reply, HoldTiming)>) {
        let round = reply.and_then(|(reply, guard)| {
            Ok(TransferRound::new(
                replies::located(reply, self.open.len())?,
                guard,
            ))
        });
        self.round = match round {
            Ok(round) => round,
            Err(error) => return self.fail(&error),
        };
        let mut objects = self.round.located.objects.iter();
        self.awaits_disk = objects.any(|it| it.status == Status::Loading);
        self.read_at.get_or_insert(now);
        self.phase = Phase::Located;
    }

    /// The donors that the latest reply named.
    pub fn sites(&self) -> &[Site] {
        &self.round.located.sites
    }

    /// The reads to start, given how far each of the [sites](Self::sites) is and which donors are
    /// unhealthy. Where the hot cache may be believed, `take_cached` is asked to serve the key first.
    pub fn poll_transfers(
        &mut self,
        distances: impl IntoIterator<Item = Distance>,
        unhealthy: &UnhealthyDonors,
        mut take_cached: impl FnMut(usize, &Object) -> bool,
    ) -> Vec<Transfer<'_>> {
        let (objects, sites) = (&self.round.located.objects, &self.round.located.sites);
        let preference = |(site, distance): (&Site, _)| Preference {
            health: (unhealthy.get(&site.donor).copied())
                .or((site.guard_micros == 0).then_some(Unhealthy::Degraded)),
            distance,
            is_quiet: Duration::from_micros(site.guard_micros) <= self.round.hold.renewal,
        };
        let preferences: Vec<_> = sites.iter().zip(distances).map(preference).collect();
        let mut reads = Vec::with_capacity(self.open.len());
        for (&key, object) in self.open.iter().zip(objects) {
            let state = &mut self.states[key];
            if !state.settle(object, sites, self.timeout, || take_cached(key, object))
                && let Some(placement) = state.choose(object, &preferences, sites, self.timeout)
            {
                reads.push(Transfer {
                    key,
                    object,
                    placement,
                    token: None,
                });
            }
        }
        self.round.in_flight = reads.len();
        let has_read = !reads.is_empty();
        self.phase = Phase::Reading { has_read };
        reads
    }

    /// Takes the end of the read of the key at this position.
    pub fn handle_transfer(
        &mut self,
        now: Duration,
        key: usize,
        result: transport_core::Result<Protocol>,
    ) {
        let state = &mut self.states[key];
        let has_time = now - self.began < self.timeout;
        (self.round).handle_transfer(state.placement.site, &result, has_time);
        let site = &self.round.located.sites[state.placement.site as usize];
        let guard = Duration::from_micros(site.guard_micros);
        // The margin covers a clock here that runs slower than the master's.
        let is_guarded = now - self.round.hold.began < guard - guard / 64;
        state.handle_transfer(result, site, is_guarded, has_time);
    }

    /// The result of the key at this position, once nothing can change it.
    pub fn result(&self, key: usize) -> Option<&Result<Found>> {
        match &self.states[key].read {
            ReadState::Done(result) => Some(result),
            ReadState::Unread(_) | ReadState::Unconfirmed(_) => None,
        }
    }

    /// How many keys were found after a wait for their value to come into memory.
    pub fn loaded_keys(&self) -> usize {
        let is_found = |it: &&KeyState| {
            matches!(
                it.read,
                ReadState::Done(Ok(_) | Err(Error::TargetTooSmall { .. }))
            )
        };
        let found = self.states.iter().filter(is_found);
        found.filter(|it| it.was_loading).count()
    }

    /// The result of each key.
    pub fn into_results(self) -> impl Iterator<Item = Result<Found>> {
        self.states.into_iter().map(|state| match state.read {
            ReadState::Unread(error) => Err(error),
            ReadState::Unconfirmed(_) => Err(Error::Lapsed),
            ReadState::Done(result) => result,
        })
    }

    /// Goes on to the next part of the batch, with the whole timeout, or else finishes.
    fn begin_part(&mut self, now: Duration) -> Option<Action> {
        let Some(part) = self.later.next() else {
            return Some(Action::Finish);
        };
        self.is_repeat = self.states[part[0]].target.version().is_some();
        (self.open, self.phase, self.awaits_disk) = (part, Phase::Pausing(now), false);
        (self.began, self.reads, self.read_at) = (now, 0, None);
        None
    }

    fn look_up(&mut self) -> Action {
        let lookup = Lookup {
            keys: self.keys.select(&self.open),
            is_repeat: mem::replace(&mut self.is_repeat, true),
        };
        Action::Call(match self.awaits_disk {
            true => Call::AwaitLookup(lookup),
            false => Call::Lookup(lookup),
        })
    }

    /// Goes on to another round, unless every key is done or is not worth one.
    fn end_round(&mut self, now: Duration, has_read: bool) -> Option<Action> {
        let were_open = self.open.len();
        self.open.retain(|&key| !self.states[key].is_done());

        // Otherwise the old guard is held until there is a new one, so nothing is evicted between.
        let is_unconfirmed = |&key: &usize| self.states[key].is_unconfirmed();
        let needs_room = self.awaits_disk && !self.open.iter().any(is_unconfirmed);
        let mut next_at = now;
        if self.awaits_disk && self.open.len() < were_open {
            self.read_at = Some(now);
        } else if has_read {
            (self.reads, self.read_at) = (self.reads + 1, Some(now));
        } else if !needs_room {
            next_at += DOUBT_PAUSE;
        }
        let has_time = next_at - self.read_at.unwrap_or(now) < self.timeout;
        self.phase = match !self.open.is_empty() && self.reads < MAX_READS && has_time {
            true => Phase::Pausing(next_at),
            false => Phase::Idle,
        };
        needs_room.then_some(Action::Release)
    }

    fn fail(&mut self, error: &Error) {
        for key in self.open.drain(..).chain(self.later.by_ref().flatten()) {
            self.states[key].read = ReadState::Done(Err(error.clone()));
        }
        self.phase = Phase::Idle;
    }
}
