//! A batch put, in rounds of reserve, write and commit.
//!
//! Where the master has prepared the donors and every write has landed, the commit is a seal on each
//! donor, written while the master publishes the keys. Otherwise the master asks the donors itself.
//!
//! One round is the rule. A key goes into another if the master had no room for it yet, if another
//! put of it was unfinished, if none of its copies could be written, or if a seal was lost. A batch
//! that is too long for one reservation is put one part after another.

#[cfg(test)]
mod tests;

use std::mem;
use std::time::Duration;

use store_protocol::{
    Call, CallRef, Id, Inheritance, Keys, Located, PinAndGroup, PutEnd, PutStart, Reply, Site,
    Status,
};
use transport_core::Protocol;

use super::faults::{is_donors_fault, is_fence, is_local_fault, is_stall};
use super::parts::{self, Parts};
use super::replies;
use super::round::{
    Action, HoldTiming, Transfer, TransferRound, Unhealthy, UnhealthyDonors, donor_is_down,
};
use crate::{Error, PutOptions, Result, Stored};

/// The rounds in which donors may fail a key before its put gives up.
const MAX_RETRY_COUNT: u32 = 3;

/// Rounds that settle no key are followed by a pause that grows by this much each time.
const BACKOFF_STEP: Duration = Duration::from_millis(2);

/// A batch put, from its first reservation to its results.
#[derive(Debug)]
pub struct Put {
    keys: Keys,
    states: Vec<KeyState>,
    options: PutOptions,
    timeout: Duration,
    phase: Phase,
    /// The positions of the keys in this round.
    open: Vec<usize>,
    later: Parts,
    round: TransferRound,
    /// The placements of this round that were not written.
    failed: Vec<Id>,
    /// The seals that this round has begun on, and that have not landed.
    unsealed: usize,
    /// The rounds since a key was last settled, and when that was.
    idle_rounds: u32,
    progressed_at: Duration,
}

/// The byte by which a donor can tell that its part of a put has landed.
#[derive(Clone, Copy, Debug)]
pub struct Seal {
    /// The position of the donor's site.
    pub site: usize,
    /// Where to write [`SEAL`](store_protocol::SEAL).
    pub addr: u64,
    /// What to write it under.
    pub token: Id,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// The next round is due at this time.
    Pausing(Duration),
    Reserved,
    Writing,
    Committing,
    Finished,
}

impl Put {
    /// A put of `keys`, each with the length of its value or the reason why it is not to be put.
    pub fn new(
        now: Duration,
        keys: Keys,
        lens: impl IntoIterator<Item = Result<usize>>,
        options: &PutOptions,
        timeout: Duration,
    ) -> Self {
        let states: Vec<_> = lens.into_iter().map(KeyState::new).collect();
        let lens = (keys.iter().zip(options.group_lens())).map(|(key, id)| key.len() + id);
        let mut later = parts::cut((0..).zip(lens).filter(|it| states[it.0].result.is_none()));
        let mut put = Self {
            options: options.clone(),
            timeout,
            phase: Phase::Pausing(now),
            open: later.next().unwrap_or_default(),
            later,
            round: TransferRound::default(),
            failed: Vec::new(),
            unsealed: 0,
            idle_rounds: 0,
            progressed_at: now,
            states,
            keys,
        };
        if let Err(error) = options.check(put.keys.len()) {
            put.fail(&error);
        }
        put
    }

    /// What to do next. A reservation avoids the donors that are `unhealthy` when it is asked for.
    pub fn poll_action(
        &mut self,
        now: Duration,
        unhealthy: impl FnOnce() -> UnhealthyDonors,
    ) -> Action {
        match self.phase {
            Phase::Finished => Action::Finish,
            Phase::Pausing(_) if self.open.is_empty() => Action::Finish,
            Phase::Pausing(until) if now < until => Action::Wait(until),
            Phase::Pausing(_) => Action::Call(Call::PutStart(self.reservation(unhealthy()))),
            Phase::Reserved => Action::Transfer,
            Phase::Writing | Phase::Committing => match self.round.poll_action(now) {
                Some(action) => action,
                None => Action::Call(self.end_writes()),
            },
        }
    }

    /// Takes what came of an [`Action::Call`].
    pub fn handle_reply(&mut self, now: Duration, reply: Result<(Reply, HoldTiming)>) {
        let is_writing = match self.phase {
            Phase::Committing => self.commit(reply.map(|it| it.0)).map(|()| false),
            _ => reply.and_then(|(reply, hold)| self.reserve(reply, hold)),
        };
        match is_writing {
            Ok(true) => self.phase = Phase::Reserved,
            Ok(false) | Err(Error::Lapsed) => self.end_round(now),
            Err(error) => self.fail(&error),
        }
    }

    /// The donors that the latest reservation named.
    pub fn sites(&self) -> &[Site] {
        &self.round.located.sites
    }

    /// The writes to start: every copy of every value, with those of one value side by side.
    pub fn poll_transfers(&mut self, unhealthy: &UnhealthyDonors) -> Vec<Transfer<'_>> {
        let located = &self.round.located;
        let mut writes = Vec::with_capacity(self.open.len());
        for (nth, (&key, object)) in self.open.iter().zip(&located.objects).enumerate() {
            let state = &mut self.states[key];
            state.nth = nth;
            for placement in &object.placements {
                let site = &located.sites[placement.site as usize];
                if unhealthy.get(&site.donor) == Some(&Unhealthy::Down) {
                    (state.has_failed, state.last_failure) =
                        (true, Some(donor_is_down(site, self.timeout)));
                    self.failed.push(placement.id);
                } else {
                    writes.push(Transfer {
                        key,
                        object,
                        placement,
                        token: located.token,
                    });
                }
            }
        }
        (self.phase, self.round.in_flight) = (Phase::Writing, writes.len());
        writes
    }

    /// Takes the end of the write of the key at this position, to the site at this one.
    pub fn handle_transfer(
        &mut self,
        now: Duration,
        key: usize,
        site: u32,
        result: transport_core::Result<Protocol>,
    ) {
        let state = &mut self.states[key];
        let has_time = now - self.progressed_at < self.timeout;
        self.round.handle_transfer(site, &result, has_time);
        let error = match result {
            Ok(protocol) => return state.written.get_or_insert((protocol, 0)).1 += 1,
            Err(error) => error,
        };
        let copies = self.round.located.objects[state.nth].placements.iter();
        (self.failed).extend(copies.filter(|it| it.site == site).map(|it| it.id));
        if is_local_fault(&error) {
            return state.result = Some(Err(error.into()));
        }
        // A donor that turns the next token away too may be shut to this master for good, and it
        // stays the emptiest, so the master would go on choosing it.
        let donor = self.round.located.sites[site as usize].donor;
        if is_fence(&error) && state.fenced_by.contains(&donor) {
            self.round.mark_unhealthy(site, Unhealthy::Degraded);
        } else if is_fence(&error) {
            state.fenced_by.push(donor);
        }
        // Silence may pass, so only the call's timeout limits those rounds.
        state.has_failed |= is_donors_fault(&error) && !is_stall(&error);
        state.last_failure = Some(error.into());
    }

    /// What to write beside a [`Call::Publish`]. Their ends are to be handed in before its reply.
    pub fn seals(&self) -> impl Iterator<Item = Seal> {
        let Located { seals, token, .. } = &self.round.located;
        let seal = |(site, &addr)| token.map(|token| Seal { site, addr, token });
        seals.iter().enumerate().filter_map(seal)
    }

    /// Takes the end of the write of a seal.
    pub fn handle_seal(&mut self, result: transport_core::Result<Protocol>) {
        self.unsealed -= usize::from(result.is_ok());
    }

    /// Whether all seals have landed. The hold then ends with a [`Call::Sealed`], and no release.
    pub fn is_sealed(&self) -> bool {
        self.unsealed == 0
    }

    /// The result of each key.
    pub fn into_results(self) -> impl Iterator<Item = Result<Stored>> {
        self.states.into_iter().map(|state| {
            let unsettled = || Err(state.last_failure.unwrap_or(Error::Lapsed));
            state.result.unwrap_or_else(unsettled)
        })
    }

    fn reservation(&self, unhealthy: UnhealthyDonors) -> PutStart {
        let lens = self.open.iter().map(|&key| self.states[key].len as u64);
        let inherited = (0..).zip(&self.open).filter_map(|(at, &key)| {
            let pin_and_group = self.states[key].inherited.as_deref()?.clone();
            Some(Inheritance { at, pin_and_group })
        });
        PutStart {
            keys: self.keys.select(&self.open),
            lens: lens.collect(),
            replicas: self.options.replicas,
            params: self.options.params_for(&self.open, inherited.collect()),
            avoid: unhealthy.into_keys().collect(),
        }
    }

    /// Takes the answer to a reservation, and says whether there is anything to write.
    fn reserve(&mut self, reply: Reply, hold: HoldTiming) -> Result<bool> {
        let mut located = replies::located(reply, self.open.len())?;
        for Inheritance { at, pin_and_group } in mem::take(&mut located.inherited) {
            let &key = self
                .open
                .get(at as usize)
                .ok_or_else(Error::unexpected_reply)?;
            self.states[key].inherited = Some(pin_and_group.into());
        }
        let mut has_reserved = false;
        for (&key, object) in self.open.iter().zip(&located.objects) {
            let state = &mut self.states[key];
            match object.status {
                Status::Done if object.len == state.len as u64 => has_reserved = true,
                Status::Done => return Err(Error::unexpected_reply()),
                Status::Again => {}
                Status::Exists => {
                    state.result = Some(Ok(state.published.unwrap_or(Stored::Duplicate)));
                }
                Status::Declined => state.result = Some(Ok(Stored::Evicted)),
                status => state.result = Some(Err(Error::from_status(status))),
            }
        }
        // A write under no token could not be fenced.
        let are_seals_sound = [0, located.sites.len()].contains(&located.seals.len());
        if has_reserved && (located.token.is_none() || !are_seals_sound) {
            return Err(Error::unexpected_reply());
        }
        self.round = TransferRound::new(located, hold);
        Ok(has_reserved)
    }

    fn end_writes(&mut self) -> Call {
        let (put, failed) = (self.round.hold.call, mem::take(&mut self.failed));
        let seals = self.round.located.seals.len();
        self.phase = Phase::Committing;
        if seals > 0 && failed.is_empty() {
            self.unsealed = seals;
            Call::Publish(CallRef { call: put })
        } else {
            self.unsealed = 0;
            Call::PutEnd(PutEnd { put, failed })
        }
    }

    fn commit(&mut self, reply: Result<Reply>) -> Result<()> {
        let statuses = reply.and_then(|reply| replies::statuses(reply, self.open.len()));
        for (nth, &key) in self.open.iter().enumerate() {
            let is_stored = statuses.as_ref().is_ok_and(|it| it[nth] == Status::Done);
            let state = &mut self.states[key];
            state.end_round(is_stored);
            if is_stored && self.unsealed > 0 {
                // The master says that a key exists only once that would outlive it.
                state.published = state.result.take_if(|it| it.is_ok()).and_then(Result::ok);
                let after = self.timeout;
                state.last_failure = Some(Error::TimedOut { after });
            }
        }
        statuses.map(drop)
    }

    /// Goes on with a part until every key is settled, or none has been for the length of the timeout.
    fn end_round(&mut self, now: Duration) {
        let were_open = self.open.len();
        self.open.retain(|&key| self.states[key].result.is_none());
        // A single round may use up the time, by waiting for a master or a donor.
        let is_overdue = self.idle_rounds > 0 && now - self.progressed_at > self.timeout;
        if is_overdue && self.open.len() == were_open {
            self.open.clear();
        }
        self.phase = if self.open.len() < were_open {
            (self.idle_rounds, self.progressed_at) = (0, now);
            if self.open.is_empty() {
                self.open = self.later.next().unwrap_or_default();
            }
            Phase::Pausing(now)
        } else {
            self.idle_rounds += 1;
            Phase::Pausing(now + BACKOFF_STEP * (self.idle_rounds - 1))
        };
    }

    fn fail(&mut self, error: &Error) {
        for key in self.open.drain(..).chain(self.later.by_ref().flatten()) {
            (self.states[key].result).get_or_insert_with(|| Err(error.clone()));
        }
        self.phase = Phase::Finished;
    }
}

/// One key of the batch.
#[derive(Debug, Default)]
struct KeyState {
    len: usize,
    result: Option<Result<Stored>>,
    /// The pin and group of the value that it replaces, which may not last until the final round.
    inherited: Option<Box<PinAndGroup>>,
    /// Its position among the keys of this round.
    nth: usize,
    /// The transport and the number of the copies written in this round.
    written: Option<(Protocol, u32)>,
    /// What it came to in a round that lost a seal.
    published: Option<Stored>,
    last_failure: Option<Error>,
    retry_count: u32,
    /// Whether a donor failed it in this round.
    has_failed: bool,
    /// The donors that have turned its token away.
    fenced_by: Vec<u64>,
}

impl KeyState {
    fn new(len: Result<usize>) -> Self {
        Self {
            len: *len.as_ref().unwrap_or(&0),
            result: len.err().map(Err),
            ..Self::default()
        }
    }

    fn end_round(&mut self, is_stored: bool) {
        self.retry_count += u32::from(mem::take(&mut self.has_failed));
        if let Some((protocol, replicas)) = self.written.take().filter(|_| is_stored) {
            self.result = Some(Ok(Stored::Written { protocol, replicas }));
        } else if self.retry_count >= MAX_RETRY_COUNT && self.result.is_none() {
            self.result = self.last_failure.take().map(Err);
        }
    }
}
