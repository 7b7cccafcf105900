//! What a get decides about one key: which copy to read, and what came of that.

use std::time::Duration;

use store_protocol::{Id, Object, Placement, Site, Status};
use transport_core::Protocol;

use super::{Distance, Target};
use crate::core::faults::{is_local_fault, is_stall};
use crate::core::round::{Replica, Suspicion, given_up};
use crate::{Error, Found, Result, Source};

/// Donors are read from in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub(super) suspicion: Option<Suspicion>,
    pub(super) distance: Distance,
    /// Whether the master has not heard from it for most of a guard.
    pub(super) is_quiet: bool,
}

/// One key of the batch.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) target: Target,
    pub(super) progress: Progress,
    /// What was last read, or is being read.
    pub(super) replica: Replica,
    len: usize,
    pub(super) was_loading: bool,
    /// The placements that could not be read, each with its donor's engine. A successor has the
    /// same placements.
    failed: Vec<(Id, u64)>,
    /// The placement of each read that was given up for its donor's silence.
    stalled: Vec<Id>,
}

#[derive(Debug)]
pub(super) enum Progress {
    /// Has the error to give if no copy is left to try.
    Unread(Error),
    /// Read, but after the guard had ended.
    Unconfirmed(Found),
    Done(Result<Found>),
}

impl Entry {
    pub(super) fn new(target: Result<Target>) -> Self {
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

    pub(super) fn is_done(&self) -> bool {
        matches!(self.progress, Progress::Done(_))
    }

    pub(super) fn is_unconfirmed(&self) -> bool {
        matches!(self.progress, Progress::Unconfirmed(_))
    }

    /// Takes a lookup's answer, and says whether that spares the key a read in this round.
    pub(super) fn settle(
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
    pub(super) fn choose<'a>(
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
    pub(super) fn land(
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
    pub(super) fn version(self) -> Option<Id> {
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
