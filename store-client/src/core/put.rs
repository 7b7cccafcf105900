//! A batch put, in rounds of reserve, write and commit.
//!
//! One round is the rule. A key goes into another if the master had no room for it yet, if another
//! put of it was unfinished, or if none of its copies could be written. A batch that is too
//! long for one reservation is put one part after another.

use std::mem;
use std::time::Duration;

use store_protocol::{
    Call, Id, Inheritance, Keys, PinAndGroup, PutEnd, PutStart, Reply, Site, Status,
};
use transport_core::Protocol;

use super::answers;
use super::faults::{is_donors_fault, is_fence, is_local_fault, is_stall};
use super::parts::{self, Parts};
use super::round::{Action, Hold, Replica, Round, Suspects, Suspicion, Transfer, given_up};
use crate::{Error, PutOptions, Result, Stored};

/// The rounds in which donors may fail a key before its put gives up.
const MAX_STRIKES: u32 = 3;

/// Rounds that settle no key are followed by a pause that grows by this much each time.
const BACKOFF_STEP: Duration = Duration::from_millis(2);

/// A batch put, from its first reservation to its results.
#[derive(Debug)]
pub struct Put {
    keys: Keys,
    entries: Vec<Entry>,
    options: PutOptions,
    timeout: Duration,
    stage: Stage,
    /// The positions of the keys in this round.
    open: Vec<usize>,
    later: Parts,
    round: Round,
    /// How many copies of each value this round has started on. A transfer owns its buffers, so the
    /// copies of one value go one after another.
    copies: usize,
    /// The placements of this round that were not written, and its sites that fell silent.
    failed: Vec<Id>,
    silent: Vec<u32>,
    /// The rounds since a key was last settled, and when that was.
    idle_rounds: u32,
    progressed_at: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// The next round is due at this time.
    Pausing(Duration),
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
        let entries: Vec<_> = lens.into_iter().map(Entry::new).collect();
        let lens = (keys.iter().zip(options.group_lens())).map(|(key, id)| key.len() + id);
        let mut later = parts::cut((0..).zip(lens).filter(|it| entries[it.0].result.is_none()));
        let mut put = Self {
            options: options.clone(),
            timeout,
            stage: Stage::Pausing(now),
            open: later.next().unwrap_or_default(),
            later,
            round: Round::default(),
            copies: 0,
            failed: Vec::new(),
            silent: Vec::new(),
            idle_rounds: 0,
            progressed_at: now,
            entries,
            keys,
        };
        if let Err(error) = options.check(put.keys.len()) {
            put.fail(&error);
        }
        put
    }

    /// What to do next. A reservation avoids the donors that are `suspects` when it is asked for.
    pub fn poll_action(&mut self, now: Duration, suspects: impl FnOnce() -> Suspects) -> Action {
        match self.stage {
            Stage::Finished => Action::Finish,
            Stage::Pausing(_) if self.open.is_empty() => Action::Finish,
            Stage::Pausing(until) if now < until => Action::Wait(until),
            Stage::Pausing(_) => Action::Call(Call::PutStart(self.reservation(suspects()))),
            Stage::Writing | Stage::Committing => match self.round.poll_action(now) {
                Some(action) => action,
                None if self.has_more_copies() => Action::Transfer,
                None => {
                    self.stage = Stage::Committing;
                    Action::Call(Call::PutEnd(PutEnd {
                        put: self.round.hold.call,
                        failed: mem::take(&mut self.failed),
                    }))
                }
            },
        }
    }

    /// Takes what came of an [`Action::Call`].
    pub fn handle_reply(&mut self, now: Duration, reply: Result<(Reply, Hold)>) {
        let is_writing = match self.stage {
            Stage::Committing => self.commit(reply.map(|it| it.0)).map(|()| false),
            _ => reply.and_then(|(reply, hold)| self.reserve(reply, hold)),
        };
        match is_writing {
            Ok(true) => self.stage = Stage::Writing,
            Ok(false) | Err(Error::Lapsed) => self.end_round(now),
            Err(error) => self.fail(&error),
        }
    }

    /// The donors that the latest reservation named.
    pub fn sites(&self) -> &[Site] {
        &self.round.located.sites
    }

    /// The writes to start: the next copy of each value.
    pub fn poll_transfers(&mut self, suspects: &Suspects) -> Vec<Transfer<'_>> {
        let located = &self.round.located;
        let mut writes = Vec::with_capacity(self.open.len());
        for (&key, object) in self.open.iter().zip(&located.objects) {
            let (entry, Some(placement)) =
                (&mut self.entries[key], object.placements.get(self.copies))
            else {
                continue;
            };
            let site = &located.sites[placement.site as usize];
            if suspects.get(&site.donor) == Some(&Suspicion::GivenUp) {
                (entry.is_struck, entry.last_failure) = (true, Some(given_up(site, self.timeout)));
                self.failed.push(placement.id);
            } else if entry.can_write(object.len) && !self.silent.contains(&placement.site) {
                entry.replica = placement.into();
                writes.push(Transfer {
                    key,
                    object,
                    placement,
                    token: located.token,
                });
            } else {
                self.failed.push(placement.id);
            }
        }
        self.copies += 1;
        self.round.in_flight = writes.len();
        writes
    }

    /// Takes the end of the write of the key at this position.
    pub fn handle_transfer(
        &mut self,
        now: Duration,
        key: usize,
        result: transport_core::Result<Protocol>,
    ) {
        let entry = &mut self.entries[key];
        let Replica { id, site } = entry.replica;
        let has_time = now - self.progressed_at < self.timeout;
        self.round.handle_transfer(site, &result, has_time);
        let error = match result {
            Ok(protocol) => return entry.written.get_or_insert((protocol, 0)).1 += 1,
            Err(error) => error,
        };
        self.failed.push(id);
        if is_local_fault(&error) {
            return entry.result = Some(Err(error.into()));
        }
        if is_stall(&error) && !self.silent.contains(&site) {
            self.silent.push(site);
        }
        // A donor that turns the next token away too may be shut to this master for good, and it
        // stays the emptiest, so the master would go on choosing it.
        let donor = self.round.located.sites[site as usize].donor;
        if is_fence(&error) && entry.fenced_by.contains(&donor) {
            self.round.suspect(site, Suspicion::Ailing);
        } else if is_fence(&error) {
            entry.fenced_by.push(donor);
        }
        // Silence may pass, so only the call's timeout limits those rounds.
        entry.is_struck |= is_donors_fault(&error) && !is_stall(&error);
        entry.last_failure = Some(error.into());
    }

    /// The result of each key.
    pub fn into_results(self) -> impl Iterator<Item = Result<Stored>> {
        self.entries.into_iter().map(|entry| {
            let unsettled = || Err(entry.last_failure.unwrap_or(Error::Lapsed));
            entry.result.unwrap_or_else(unsettled)
        })
    }

    fn reservation(&self, suspects: Suspects) -> PutStart {
        let lens = self.open.iter().map(|&key| self.entries[key].len as u64);
        let inherited = (0..).zip(&self.open).filter_map(|(at, &key)| {
            let pin_and_group = self.entries[key].inherited.as_deref()?.clone();
            Some(Inheritance { at, pin_and_group })
        });
        PutStart {
            keys: self.keys.select(&self.open),
            lens: lens.collect(),
            replicas: self.options.replicas,
            params: self.options.params_for(&self.open, inherited.collect()),
            avoid: suspects.into_keys().collect(),
        }
    }

    /// Takes the answer to a reservation, and says whether there is anything to write.
    fn reserve(&mut self, reply: Reply, hold: Hold) -> Result<bool> {
        let mut located = answers::located(reply, self.open.len())?;
        for Inheritance { at, pin_and_group } in mem::take(&mut located.inherited) {
            let &key = self
                .open
                .get(at as usize)
                .ok_or_else(Error::misfit_answer)?;
            self.entries[key].inherited = Some(pin_and_group.into());
        }
        let mut has_reserved = false;
        for (&key, object) in self.open.iter().zip(&located.objects) {
            let entry = &mut self.entries[key];
            match object.status {
                Status::Done if object.len == entry.len as u64 => has_reserved = true,
                Status::Done => return Err(Error::misfit_answer()),
                Status::Again => {}
                Status::Exists => entry.result = Some(Ok(Stored::Duplicate)),
                Status::Declined => entry.result = Some(Ok(Stored::Evicted)),
                status => entry.result = Some(Err(Error::from_status(status))),
            }
        }
        // A write under no token could not be fenced.
        if has_reserved && located.token.is_none() {
            return Err(Error::misfit_answer());
        }
        (self.round, self.copies) = (Round::new(located, hold), 0);
        self.silent.clear();
        Ok(has_reserved)
    }

    fn has_more_copies(&self) -> bool {
        let mut objects = self.round.located.objects.iter();
        objects.any(|it| it.placements.len() > self.copies)
    }

    fn commit(&mut self, reply: Result<Reply>) -> Result<()> {
        let statuses = reply.and_then(|reply| answers::statuses(reply, self.open.len()));
        for (nth, &key) in self.open.iter().enumerate() {
            let is_stored = statuses.as_ref().is_ok_and(|it| it[nth] == Status::Done);
            self.entries[key].end_round(is_stored);
        }
        statuses.map(drop)
    }

    /// Goes on with a part until every key is settled, or none has been for the length of the timeout.
    fn end_round(&mut self, now: Duration) {
        let were_open = self.open.len();
        self.open.retain(|&key| self.entries[key].result.is_none());
        // A single round may use up the time, by waiting for a master or a donor.
        let is_overdue = self.idle_rounds > 0 && now - self.progressed_at > self.timeout;
        if is_overdue && self.open.len() == were_open {
            self.open.clear();
        }
        self.stage = if self.open.len() < were_open {
            (self.idle_rounds, self.progressed_at) = (0, now);
            if self.open.is_empty() {
                self.open = self.later.next().unwrap_or_default();
            }
            Stage::Pausing(now)
        } else {
            self.idle_rounds += 1;
            Stage::Pausing(now + BACKOFF_STEP * (self.idle_rounds - 1))
        };
    }

    fn fail(&mut self, error: &Error) {
        for key in self.open.drain(..).chain(self.later.by_ref().flatten()) {
            (self.entries[key].result).get_or_insert_with(|| Err(error.clone()));
        }
        self.stage = Stage::Finished;
    }
}

/// One key of the batch.
#[derive(Debug, Default)]
struct Entry {
    len: usize,
    result: Option<Result<Stored>>,
    /// The pin and group of the value that it replaces, which may not last until the final round.
    inherited: Option<Box<PinAndGroup>>,
    /// What was last written, or is being written.
    replica: Replica,
    /// The transport and the number of the copies written in this round.
    written: Option<(Protocol, u32)>,
    last_failure: Option<Error>,
    strikes: u32,
    /// Whether a donor failed it in this round.
    is_struck: bool,
    /// The donors that have turned its token away.
    fenced_by: Vec<u64>,
}

impl Entry {
    fn new(len: Result<usize>) -> Self {
        Self {
            len: *len.as_ref().unwrap_or(&0),
            result: len.err().map(Err),
            ..Self::default()
        }
    }

    /// Whether the value is worth writing to a placement that was made for `len` bytes.
    fn can_write(&self, len: u64) -> bool {
        self.result.is_none() && len == self.len as u64
    }

    fn end_round(&mut self, is_stored: bool) {
        self.strikes += u32::from(mem::take(&mut self.is_struck));
        if let Some((protocol, replicas)) = self.written.take().filter(|_| is_stored) {
            self.result = Some(Ok(Stored::Written { protocol, replicas }));
        } else if self.strikes >= MAX_STRIKES && self.result.is_none() {
            self.result = self.last_failure.take().map(Err);
        }
    }
}

#[cfg(test)]
mod tests {
    use store_protocol::Located;
    use store_protocol::limits::MAX_BATCH_KEYS;

    use super::*;

    #[test]
    fn a_key_that_stays_busy_does_not_fail_the_later_parts() {
        let (mut now, timeout) = (Duration::ZERO, Duration::from_secs(1));
        let keys = (0..=MAX_BATCH_KEYS).map(usize::to_le_bytes).collect();
        let lens = (0..=MAX_BATCH_KEYS).map(|_| Ok(1));
        let mut put = Put::new(now, keys, lens, &PutOptions::default(), timeout);
        while let Action::Call(Call::PutStart(start)) = put.poll_action(now, Suspects::new) {
            let status = |key: &[u8]| match key == 0_usize.to_le_bytes() {
                true => Status::Again,
                false => Status::Exists,
            };
            let located = Located {
                objects: start.keys.iter().map(|key| status(key).into()).collect(),
                ..Located::default()
            };
            now += timeout;
            put.handle_reply(now, Ok((Reply::Located(located), Hold::default())));
        }
        let failed = put.into_results().enumerate().filter(|it| it.1.is_err());
        assert_eq!(Vec::from_iter(failed.map(|it| it.0)), [0]);
    }
}
