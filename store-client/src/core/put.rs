//! A batch put, in rounds of reserve, write and commit.
//!
//! Where the master has prepared the donors and every write has landed, the commit is a seal on each
//! donor, written while the master publishes the keys. Otherwise the master asks the donors itself.
//!
//! One round is the rule. A key goes into another if the master had no room for it yet, if another
//! put of it was unfinished, if none of its copies could be written, or if a seal was lost. A batch
//! that is too long for one reservation is put one part after another.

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

#[cfg(test)]
mod tests {
    use store_protocol::limits::MAX_BATCH_KEYS;
    use store_protocol::{Extent, Object, Placement};

    use super::*;

    const NOW: Duration = Duration::ZERO;

    fn id(serial: u32) -> Id {
        let serial = serial.into();
        Id { epoch: 1, serial }
    }

    /// The answer to a put of one byte, whose copy on each site has that site's number.
    fn reservation(sites: u32) -> Located {
        let place = |site| Placement {
            id: id(site),
            site,
            extents: [Extent { addr: 0, len: 1 }].into(),
        };
        let object = Object {
            len: 1,
            placements: (0..sites).map(place).collect(),
            ..Status::Done.into()
        };
        Located {
            objects: [object].into_iter().collect(),
            sites: vec![Site::default(); sites as usize],
            token: Some(id(99)),
            ..Located::default()
        }
    }

    fn poll(put: &mut Put) -> Action {
        put.poll_action(NOW, UnhealthyDonors::new)
    }

    fn answer(put: &mut Put, reply: Reply) {
        let hold = HoldTiming::new(NOW, 1, &Default::default());
        put.handle_reply(NOW, Ok((reply, hold)));
    }

    /// A put that has started its writes under `located`, and the sites that they go to.
    fn writing(located: Located) -> (Put, Vec<u32>) {
        let (keys, timeout) = (["key"].into_iter().collect(), Duration::from_secs(1));
        let mut put = Put::new(NOW, keys, [Ok(1)], &PutOptions::default(), timeout);
        assert!(matches!(poll(&mut put), Action::Call(Call::PutStart(_))));
        answer(&mut put, Reply::Located(located));
        assert!(matches!(poll(&mut put), Action::Transfer));
        let writes = put.poll_transfers(&UnhealthyDonors::new());
        let sites = writes.iter().map(|it| it.placement.site).collect();
        (put, sites)
    }

    fn done() -> Reply {
        Reply::Statuses([Status::Done].into_iter().collect())
    }

    fn fenced() -> transport_core::Result<Protocol> {
        Err(transport_core::Error::Fenced { peer: "b".into() })
    }

    fn replicas_written(mut put: Put) -> u32 {
        assert!(matches!(poll(&mut put), Action::Finish));
        match put.into_results().next() {
            Some(Ok(Stored::Written { replicas, .. })) => replicas,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn all_copies_start_before_any_has_ended_and_each_has_its_own_result() {
        let (mut put, sites) = writing(prepared(3));
        assert_eq!(sites, [0, 1, 2]);
        for (site, result) in [
            (2, Ok(Protocol::Tcp)),
            (1, fenced()),
            (0, Ok(Protocol::Tcp)),
        ] {
            assert!(matches!(poll(&mut put), Action::Wait(_)));
            put.handle_transfer(NOW, 0, site, result);
        }
        assert!(matches!(poll(&mut put), Action::Call(Call::PutEnd(end)) if end.failed == [id(1)]));
        answer(&mut put, done());
        assert_eq!(replicas_written(put), 2);
    }

    fn prepared(sites: u32) -> Located {
        Located {
            seals: (0..sites.into()).map(|it| 100 + it).collect(),
            ..reservation(sites)
        }
    }

    /// A put of two copies that has been published, and whose second seal came to `result`.
    fn published(result: transport_core::Result<Protocol>) -> Put {
        let (mut put, sites) = writing(prepared(2));
        for site in sites {
            put.handle_transfer(NOW, 0, site, Ok(Protocol::Tcp));
        }
        assert!(matches!(poll(&mut put), Action::Call(Call::Publish(_))));
        let seals = put.seals().map(|it| (it.site, it.addr));
        assert_eq!(Vec::from_iter(seals), [(0, 100), (1, 101)]);
        put.handle_seal(Ok(Protocol::Tcp));
        put.handle_seal(result);
        answer(&mut put, done());
        put
    }

    #[test]
    fn a_published_put_is_done_once_every_seal_has_landed() {
        let put = published(Ok(Protocol::Tcp));
        assert!(put.is_sealed());
        assert_eq!(replicas_written(put), 2);
    }

    #[test]
    fn a_put_that_lost_a_seal_is_done_only_once_the_master_vouches_for_it() {
        let mut put = published(fenced());
        assert!(!put.is_sealed());
        assert!(matches!(poll(&mut put), Action::Call(Call::PutStart(_))));
        let located = Located {
            objects: [Status::Exists.into()].into_iter().collect(),
            ..Located::default()
        };
        answer(&mut put, Reply::Located(located));
        assert_eq!(replicas_written(put), 2);
    }

    #[test]
    fn a_key_that_stays_busy_does_not_fail_the_later_parts() {
        let (mut now, timeout) = (Duration::ZERO, Duration::from_secs(1));
        let keys = (0..=MAX_BATCH_KEYS).map(usize::to_le_bytes).collect();
        let lens = (0..=MAX_BATCH_KEYS).map(|_| Ok(1));
        let mut put = Put::new(now, keys, lens, &PutOptions::default(), timeout);
        while let Action::Call(Call::PutStart(start)) = put.poll_action(now, UnhealthyDonors::new) {
            let status = |key: &[u8]| match key == 0_usize.to_le_bytes() {
                true => Status::Again,
                false => Status::Exists,
            };
            let located = Located {
                objects: start.keys.iter().map(|key| status(key).into()).collect(),
                ..Located::default()
            };
            now += timeout;
            put.handle_reply(now, Ok((Reply::Located(located), HoldTiming::default())));
        }
        let failed = put.into_results().enumerate().filter(|it| it.1.is_err());
        assert_eq!(Vec::from_iter(failed.map(|it| it.0)), [0]);
    }
}
