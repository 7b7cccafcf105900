//! What a get decides about one key: which copy to read, and what came of that.

use std::time::Duration;

use store_protocol::{Id, Object, Placement, Site, Status};
use transport_core::Protocol;

use crate::core::faults::{is_local_fault, is_stall};
use crate::core::round::{PlacementRef, Unhealthy, donor_is_down};
use crate::{Error, Found, Result, Source};

/// What the buffers of a key are to get.
#[derive(Clone, Copy, Debug)]
pub enum ReadTarget {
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

/// Donors are read from in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Preference {
    pub(super) health: Option<Unhealthy>,
    pub(super) distance: Distance,
    /// Whether the master has not heard from it for most of a guard.
    pub(super) is_quiet: bool,
}

/// One key of the batch.
#[derive(Debug)]
pub(super) struct KeyState {
    pub(super) target: ReadTarget,
    pub(super) read: ReadState,
    /// What was last read, or is being read.
    pub(super) placement: PlacementRef,
    len: usize,
    pub(super) was_loading: bool,
    /// The placements that could not be read, each with its donor's engine. A successor has the
    /// same placements.
    failed: Vec<(Id, u64)>,
    /// The placement of each read that was given up for its donor's silence.
    stalled: Vec<Id>,
}

#[derive(Debug)]
pub(super) enum ReadState {
    /// Has the error to give if no copy is left to try.
    Unread(Error),
    /// Read, but after the guard had ended.
    Unconfirmed(Found),
    Done(Result<Found>),
}

impl KeyState {
    pub(super) fn new(target: Result<ReadTarget>) -> Self {
        let (target, read) = match target {
            Ok(target) => (target, ReadState::Unread(Error::NotFound)),
            Err(error) => (ReadTarget::Whole(0), ReadState::Done(Err(error))),
        };
        Self {
            target,
            read,
            placement: PlacementRef::default(),
            len: 0,
            was_loading: false,
            failed: Vec::new(),
            stalled: Vec::new(),
        }
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.read, ReadState::Done(_))
    }

    pub(super) fn is_unconfirmed(&self) -> bool {
        matches!(self.read, ReadState::Unconfirmed(_))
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
        let has_guard = |placement: &Placement| sites[placement.site as usize].guard_micros > 0;
        if let ReadState::Unconfirmed(found) = self.read {
            let mut placements = object.placements.iter();
            if let Some(placement) = placements.find(|it| it.id == self.placement.id) {
                if has_guard(placement) {
                    self.read = ReadState::Done(Ok(found));
                }
                return true;
            }
            self.read = ReadState::Unread(Error::Lapsed);
        }

        if object.status == Status::Loading {
            self.was_loading = true;
            self.read = ReadState::Unread(Error::TimedOut { after: timeout });
            return true;
        }

        self.read = ReadState::Done(match self.target.fit(object) {
            Ok(len) => {
                self.len = len;
                if !(object.placements.iter().any(has_guard) && take_cached()) {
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
        preferences: &[Preference],
        sites: &[Site],
        timeout: Duration,
    ) -> Option<&'a Placement> {
        let attempt = |it: &Placement| (it.id, sites[it.site as usize].incarnation);
        let untried = (object.placements.iter()).filter(|it| !self.failed.contains(&attempt(it)));
        let stalls = |id| self.stalled.iter().filter(|&&it| it == id).count();
        let preference = |it: &Placement| preferences[it.site as usize];
        let is_down = |it: &Placement| preference(it).health == Some(Unhealthy::Down);
        let best = untried.min_by_key(|it| (is_down(it), stalls(it.id), preference(it)));
        self.read = ReadState::Done(Err(match (best, &self.read) {
            (Some(it), _) if is_down(it) => donor_is_down(&sites[it.site as usize], timeout),
            // The master is about to hide it, or to hear from it. Either comes sooner than the end
            // of another read's stall timeout.
            (Some(it), _) if stalls(it.id) > 0 && preference(it).is_quiet => return None,
            (Some(it), _) => {
                self.placement = it.into();
                return best;
            }
            (None, ReadState::Unread(error)) => error.clone(),
            (None, _) => return None,
        }));
        None
    }

    /// Takes the end of a read. A copy whose donor fell silent stays a candidate while the get
    /// `has_time`.
    pub(super) fn handle_transfer(
        &mut self,
        result: transport_core::Result<Protocol>,
        site: &Site,
        is_guarded: bool,
        has_time: bool,
    ) {
        self.read = match result.map(|protocol| self.found(Source::Transport(protocol))) {
            Ok(found) if is_guarded => ReadState::Done(Ok(found)),
            Ok(found) => ReadState::Unconfirmed(found),
            Err(error) if is_local_fault(&error) => ReadState::Done(Err(error.into())),
            Err(error) => {
                match has_time && is_stall(&error) {
                    true => self.stalled.push(self.placement.id),
                    false => self.failed.push((self.placement.id, site.incarnation)),
                }
                ReadState::Unread(error.into())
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

impl ReadTarget {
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
