//! The one path of every get.
//!
//! A get goes in rounds: a lookup, then reads under that lookup's guard. One round is the rule. A
//! key goes into another if it was still on disk, or its read failed or ended after the guard did.
//! Placement ids are never reused, so a late read was good if the next lookup still names its
//! placement. A batch that is too long for one lookup is got one part after another.

use std::mem;
use std::time::Duration;

use store_protocol::limits::MAX_REPLICAS;
use store_protocol::{Call, Id, Keys, Lookup, Object, Placement, Reply, Site, Status};
use transport_core::Protocol;

use super::answers;
use super::faults::{is_local_fault, is_stall};
use super::parts::{self, Parts};
use super::round::{Action, Hold, Replica, Round, Suspects, Suspicion, Transfer, given_up};
use crate::{Error, Found, Result, Source};

/// Enough to try every copy of an object, and of one that replaces it meanwhile.
const MAX_READS: u32 = 2 * MAX_REPLICAS;

/// The pause before asking again about a donor that the master has not heard from lately.
const DOUBT_PAUSE: Duration = Duration::from_millis(25);

/// A batch get, from its first lookup to its results.
#[derive(Debug)]
pub struct Get {
    keys: Keys,
    entries: Vec<Entry>,
    timeout: Duration,
    began: Duration,
    stage: Stage,
    /// The positions of the keys in this round.
    open: Vec<usize>,
    later: Parts,
    round: Round,
    /// Whether the last lookup found keys that are on their way from disk.
    awaits_disk: bool,
    /// Whether its keys have been looked up, by an earlier round or by their read session.
    is_repeat: bool,
    /// The rounds that have read, and when the last one ended or else the first lookup did.
    reads: u32,
    read_at: Option<Duration>,
}

/// What the buffers of a key are to get.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// Whichever value the key has, if it is no longer than this.
    Whole(usize),
    /// Parts of one value.
    Ranges {
        /// The value, or `None` for whichever the key has.
        version: Option<Id>,
        /// The length of the parts together.
        len: usize,
        /// Where the part that reaches furthest ends.
        end: u64,
    },
}

/// How far a donor is from the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// It lends through the client's own engine.
    ThisEngine,
    /// It is on the same host.
    ThisHost,
    /// It is on another.
    Elsewhere,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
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
        targets: impl IntoIterator<Item = Result<Target>>,
        timeout: Duration,
    ) -> Self {
        let entries: Vec<_> = targets.into_iter().map(Entry::new).collect();
        let lens = keys.iter().map(<[u8]>::len).enumerate();
        Self {
            later: parts::cut(lens.filter(|&(key, _)| !entries[key].is_done())),
            keys,
            timeout,
            began: now,
            stage: Stage::Idle,
            open: Vec::new(),
            round: Round::default(),
            awaits_disk: false,
            is_repeat: false,
            reads: 0,
            read_at: None,
            entries,
        }
    }

    /// What to do next.
    pub fn poll_action(&mut self, now: Duration) -> Action {
        loop {
            let action = match self.stage {
                Stage::Pausing(until) if now < until => Some(Action::Wait(until)),
                Stage::Pausing(_) => Some(self.look_up()),
                Stage::Located => Some(Action::Transfer),
                Stage::Reading { has_read } => {
                    (self.round.poll_action(now)).or_else(|| self.end_round(now, has_read))
                }
                Stage::Idle => self.begin_part(now),
            };
            if let Some(action) = action {
                return action;
            }
        }
    }

    /// Takes what came of an [`Action::Call`].
    pub fn handle_reply(&mut self, now: Duration, reply: Result<(Reply, Hold)>) {
        let round = reply.and_then(|(reply, guard)| {
            Ok(Round::new(answers::located(reply, self.open.len())?, guard))
        });
        self.round = match round {
            Ok(round) => round,
            Err(error) => return self.fail(&error),
        };
        let mut objects = self.round.located.objects.iter();
        self.awaits_disk = objects.any(|it| it.status == Status::Loading);
        self.read_at.get_or_insert(now);
        self.stage = Stage::Located;
    }

    /// The donors that the latest reply named.
    pub fn sites(&self) -> &[Site] {
        &self.round.located.sites
    }

    /// The reads to start, given how far each of the [sites](Self::sites) is and which donors are
    /// suspect. Where the hot cache may be believed, `take_cached` is asked to serve the key first.
    pub fn poll_transfers(
        &mut self,
        distances: impl IntoIterator<Item = Distance>,
        suspects: &Suspects,
        mut take_cached: impl FnMut(usize, &Object) -> bool,
    ) -> Vec<Transfer<'_>> {
        let (objects, sites) = (&self.round.located.objects, &self.round.located.sites);
        let rank = |(site, distance): (&Site, _)| Rank {
            suspicion: (suspects.get(&site.donor).copied())
                .or((site.guard_micros == 0).then_some(Suspicion::Ailing)),
            distance,
            is_quiet: Duration::from_micros(site.guard_micros) <= self.round.hold.renewal,
        };
        let ranks: Vec<_> = sites.iter().zip(distances).map(rank).collect();
        let mut reads = Vec::with_capacity(self.open.len());
        for (&key, object) in self.open.iter().zip(objects) {
            let entry = &mut self.entries[key];
            if !entry.settle(object, sites, self.timeout, || take_cached(key, object))
                && let Some(placement) = entry.choose(object, &ranks, sites, self.timeout)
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
        self.stage = Stage::Reading { has_read };
        reads
    }

    /// Takes the end of the read of the key at this position.
    pub fn handle_transfer(
        &mut self,
        now: Duration,
        key: usize,
        result: transport_core::Result<Protocol>,
    ) {
        let entry = &mut self.entries[key];
        let has_time = now - self.began < self.timeout;
        (self.round).handle_transfer(entry.replica.site, &result, has_time);
        let site = &self.round.located.sites[entry.replica.site as usize];
        let guard = Duration::from_micros(site.guard_micros);
        // The margin covers a clock here that runs slower than the master's.
        let is_guarded = now - self.round.hold.began < guard - guard / 64;
        entry.land(result, site, is_guarded, has_time);
    }

    /// The result of the key at this position, once nothing can change it.
    pub fn result(&self, key: usize) -> Option<&Result<Found>> {
        match &self.entries[key].progress {
            Progress::Done(result) => Some(result),
            Progress::Unread(_) | Progress::Unconfirmed(_) => None,
        }
    }

    /// How many keys were found after a wait for their value to come into memory.
    pub fn loaded_keys(&self) -> usize {
        let is_found = |it: &&Entry| {
            matches!(
                it.progress,
                Progress::Done(Ok(_) | Err(Error::TargetTooSmall { .. }))
            )
        };
        let found = self.entries.iter().filter(is_found);
        found.filter(|it| it.was_loading).count()
    }

    /// The result of each key.
    pub fn into_results(self) -> impl Iterator<Item = Result<Found>> {
        self.entries.into_iter().map(|entry| match entry.progress {
            Progress::Unread(error) => Err(error),
            Progress::Unconfirmed(_) => Err(Error::Lapsed),
            Progress::Done(result) => result,
        })
    }

    /// Goes on to the next part of the batch, with the whole timeout, or else finishes.
    fn begin_part(&mut self, now: Duration) -> Option<Action> {
        let Some(part) = self.later.next() else {
            return Some(Action::Finish);
        };
        self.is_repeat = self.entries[part[0]].target.version().is_some();
        (self.open, self.stage, self.awaits_disk) = (part, Stage::Pausing(now), false);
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
        self.open.retain(|&key| !self.entries[key].is_done());

        // Otherwise the old guard is held until there is a new one, so nothing is evicted between.
        let is_unconfirmed = |&key: &usize| self.entries[key].is_unconfirmed();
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
        self.stage = match !self.open.is_empty() && self.reads < MAX_READS && has_time {
            true => Stage::Pausing(next_at),
            false => Stage::Idle,
        };
        needs_room.then_some(Action::Release)
    }

    fn fail(&mut self, error: &Error) {
        for key in self.open.drain(..).chain(self.later.by_ref().flatten()) {
            self.entries[key].progress = Progress::Done(Err(error.clone()));
        }
        self.stage = Stage::Idle;
    }
}

/// Donors are read from in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    suspicion: Option<Suspicion>,
    distance: Distance,
    /// Whether the master has not heard from it for most of a guard.
    is_quiet: bool,
}

/// One key of the batch.
#[derive(Debug)]
struct Entry {
    target: Target,
    progress: Progress,
    /// What was last read, or is being read.
    replica: Replica,
    len: usize,
    was_loading: bool,
    /// The placements that could not be read, each with its donor's engine. A successor has the
    /// same placements.
    failed: Vec<(Id, u64)>,
    /// The placement of each read that was given up for its donor's silence.
    stalled: Vec<Id>,
}

#[derive(Debug)]
enum Progress {
    /// Has the error to give if no copy is left to try.
    Unread(Error),
    /// Read, but after the guard had ended.
    Unconfirmed(Found),
    Done(Result<Found>),
}

impl Entry {
    fn new(target: Result<Target>) -> Self {
        let (target, progress) = match target {
            Ok(target) => (target, Progress::Unread(Error::NotFound)),
            Err(error) => (Target::Whole(0), Progress::Done(Err(error))),
        };
        Self {
            target,
            progress,
            replica: Replica::default(),
            len: 0,
            was_loading: false,
            failed: Vec::new(),
            stalled: Vec::new(),
        }
    }

    fn is_done(&self) -> bool {
        matches!(self.progress, Progress::Done(_))
    }

    fn is_unconfirmed(&self) -> bool {
        matches!(self.progress, Progress::Unconfirmed(_))
    }

    /// Takes a lookup's answer, and says whether that spares the key a read in this round.
    fn settle(
        &mut self,
        object: &Object,
        sites: &[Site],
        timeout: Duration,
        take_cached: impl FnOnce() -> bool,
    ) -> bool {
        // With no word from the donor, this master cannot rule out that another took over.
        let is_vouched = |placement: &Placement| sites[placement.site as usize].guard_micros > 0;
        if let Progress::Unconfirmed(found) = self.progress {
            let mut placements = object.placements.iter();
            if let Some(placement) = placements.find(|it| it.id == self.replica.id) {
                if is_vouched(placement) {
                    self.progress = Progress::Done(Ok(found));
                }
                return true;
            }
            self.progress = Progress::Unread(Error::Lapsed);
        }

        if object.status == Status::Loading {
            self.was_loading = true;
            self.progress = Progress::Unread(Error::TimedOut { after: timeout });
            return true;
        }

        self.progress = Progress::Done(match self.target.fit(object) {
            Ok(len) => {
                self.len = len;
                if !(object.placements.iter().any(is_vouched) && take_cached()) {
                    return false;
                }
                Ok(self.found(Source::HotCache))
            }
            Err(error) => Err(error),
        });
        true
    }

    /// Picks the copy to read now, and fails the key if none is left that is worth trying.
    fn choose<'a>(
        &mut self,
        object: &'a Object,
        ranks: &[Rank],
        sites: &[Site],
        timeout: Duration,
    ) -> Option<&'a Placement> {
        let attempt = |it: &Placement| (it.id, sites[it.site as usize].incarnation);
        let untried = (object.placements.iter()).filter(|it| !self.failed.contains(&attempt(it)));
        let stalls = |id| self.stalled.iter().filter(|&&it| it == id).count();
        let rank = |it: &Placement| ranks[it.site as usize];
        let is_given_up = |it: &Placement| rank(it).suspicion == Some(Suspicion::GivenUp);
        let best = untried.min_by_key(|it| (is_given_up(it), stalls(it.id), rank(it)));
        self.progress = Progress::Done(Err(match (best, &self.progress) {
            (Some(it), _) if is_given_up(it) => given_up(&sites[it.site as usize], timeout),
            // The master is about to hide it, or to hear from it. Either comes sooner than the end
            // of another read's patience.
            (Some(it), _) if stalls(it.id) > 0 && rank(it).is_quiet => return None,
            (Some(it), _) => {
                self.replica = it.into();
                return best;
            }
            (None, Progress::Unread(error)) => error.clone(),
            (None, _) => return None,
        }));
        None
    }

    /// Takes the end of a read. A copy whose donor fell silent stays a candidate while the get
    /// `has_time`.
    fn land(
        &mut self,
        result: transport_core::Result<Protocol>,
        site: &Site,
        is_guarded: bool,
        has_time: bool,
    ) {
        self.progress = match result.map(|protocol| self.found(Source::Transport(protocol))) {
            Ok(found) if is_guarded => Progress::Done(Ok(found)),
            Ok(found) => Progress::Unconfirmed(found),
            Err(error) if is_local_fault(&error) => Progress::Done(Err(error.into())),
            Err(error) => {
                match has_time && is_stall(&error) {
                    true => self.stalled.push(self.replica.id),
                    false => self.failed.push((self.replica.id, site.incarnation)),
                }
                Progress::Unread(error.into())
            }
        };
    }

    fn found(&self, source: Source) -> Found {
        Found {
            len: self.len,
            source,
        }
    }
}

impl Target {
    fn version(self) -> Option<Id> {
        match self {
            Self::Whole(_) => None,
            Self::Ranges { version, .. } => version,
        }
    }

    /// How many bytes of `object` the buffers get, or why they get none.
    fn fit(self, object: &Object) -> Result<usize> {
        let needed = object.len;
        match (self, object.status) {
            (_, Status::Done | Status::NotFound)
                if self.version().is_some_and(|it| it != object.version) =>
            {
                Err(Error::VersionGone)
            }
            (Self::Whole(given), Status::Done) => match needed <= given as u64 {
                true => Ok(needed as usize),
                false => Err(Error::TargetTooSmall { needed, given }),
            },
            (Self::Ranges { len, end, .. }, Status::Done) => {
                let object_len = object.len;
                let fits = len > 0 && end <= object_len;
                fits.then_some(len)
                    .ok_or(Error::InvalidRange { object_len })
            }
            (_, status) => Err(Error::from_status(status)),
        }
    }
}

#[cfg(test)]
mod tests {
    use store_protocol::{Extent, Located, Welcome};

    use super::*;

    const GUARD: Duration = Duration::from_secs(2);

    #[test]
    fn a_donor_that_the_master_is_about_to_hide_is_waited_for_once() {
        let (mut get, mut now) = stalled_get();
        assert_eq!(look_up(&mut get, now, Some(Duration::ZERO)), 0);
        assert!(matches!(get.poll_action(now), Action::Wait(_)));
        now += DOUBT_PAUSE;
        assert_eq!(look_up(&mut get, now, None), 0);
        assert!(matches!(get.result(0), Some(Err(Error::NotFound))));
    }

    #[test]
    fn a_donor_that_the_master_hears_again_is_read_again() {
        let (mut get, now) = stalled_get();
        assert_eq!(look_up(&mut get, now, Some(GUARD / 8)), 0);
        assert!(matches!(get.poll_action(now), Action::Wait(_)));
        assert_eq!(look_up(&mut get, now + DOUBT_PAUSE, Some(GUARD)), 1);
    }

    /// A get of one key whose only donor has been silent for a guard, and the time.
    fn stalled_get() -> (Get, Duration) {
        let (keys, targets) = (Keys::from_iter(["key"]), [Ok(Target::Whole(1))]);
        let mut get = Get::new(Duration::ZERO, keys, targets, 5 * GUARD);
        assert_eq!(look_up(&mut get, Duration::ZERO, Some(GUARD)), 1);
        let (peer, after) = ("donor".into(), GUARD);
        let stall = transport_core::Error::TimedOut { peer, after };
        get.handle_transfer(GUARD, 0, Err(stall));
        assert!(matches!(get.poll_action(GUARD), Action::Suspect(..)));
        (get, GUARD)
    }

    /// Answers a lookup with a copy under `guard`, or with none, and counts the reads that follow.
    fn look_up(get: &mut Get, now: Duration, guard: Option<Duration>) -> usize {
        assert!(matches!(get.poll_action(now), Action::Call(_)));
        let micros = |it: Duration| it.as_micros() as u64;
        let mut object = Object::from(guard.map_or(Status::NotFound, |_| Status::Done));
        object.placements.extend(guard.map(|_| Placement {
            id: Id::default(),
            site: 0,
            extents: [Extent { addr: 0, len: 1 }].into(),
        }));
        let site = Site {
            guard_micros: guard.map_or(0, micros),
            ..Site::default()
        };
        let located = Located {
            objects: [object].into_iter().collect(),
            sites: vec![site],
            ..Located::default()
        };
        let welcome = Welcome {
            guard_micros: micros(GUARD),
            renew_micros: micros(GUARD / 4),
            ..Welcome::default()
        };
        let hold = Hold::new(now, 0, &welcome);
        get.handle_reply(now, Ok((Reply::Located(located), hold)));
        let reads = get.poll_transfers([Distance::Elsewhere], &Suspects::new(), |_, _| false);
        reads.len()
    }
}
