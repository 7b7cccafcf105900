//! Finding room for the copies of a value: a donor for each, and then what gives way there.

use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::Status;

use crate::core::catalog::Catalog;
use crate::core::donors::Donor;
use crate::core::ids::{DonorId, HostId, SessionId};
use crate::core::policy::Worth;
use crate::core::prompts::Shape;

pub(super) type Chosen = SmallVec<[DonorId; 4]>;

/// The donors of one put: what draws it, and where it is writing.
#[derive(Default)]
pub(crate) struct Targets<'a> {
    /// To be used only if no other will do.
    pub(crate) avoid: &'a [u64],
    /// Best first.
    pub(crate) prefer: &'a [DonorId],
    /// The donor of its prompt, and the writer's own.
    pub(crate) prompt: Option<DonorId>,
    pub(crate) own: Option<DonorId>,
    pub(crate) host: Option<HostId>,
    /// Present until the put has its first donor, if other ranks may make the same put.
    pub(crate) rank: Option<(SessionId, Shape)>,
    /// The length of its prompt.
    pub(crate) prompt_keys: usize,
    /// The bytes of its values that have no place yet.
    pub(crate) bytes_left: u64,
    /// The donor of each copy of the latest value.
    pub(crate) current: Chosen,
    /// The bytes that the first of those is to evict before the put looks elsewhere.
    pub(crate) quantum_left: u64,
    /// Those that could not make room for the value in hand after all.
    pub(crate) failed: Chosen,
    /// The least that it has been refused. Nothing as long is worth another search.
    pub(crate) refused: Option<(u64, Status)>,
}

/// One copy that is to be placed.
#[derive(Clone, Copy)]
pub(super) struct CopyRequest<'a> {
    pub(crate) now: Duration,
    pub(crate) bytes: u64,
    /// The donors of the object's other copies.
    pub(super) beside: &'a [DonorId],
    pub(super) resort: Resort,
}

/// What a copy accepts, once it has found no place without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Resort {
    First,
    EvictSoftPinned,
    UseAvoided,
}

impl Catalog {
    /// Chooses up to `copies` donors, and has each make `bytes` free. Only an object that is worth
    /// less than `claim` gives way to the first copy.
    pub(super) fn make_room(
        &mut self,
        now: Duration,
        bytes: u64,
        copies: usize,
        claim: Worth,
        targets: &mut Targets<'_>,
    ) -> Result<Chosen, Status> {
        if let Some((_, status)) = targets.refused.filter(|&(least, _)| bytes >= least) {
            return Err(status);
        }
        let (mut chosen, mut may_wait) = (Chosen::new(), false);
        while chosen.len() < copies {
            let copy = CopyRequest {
                now,
                bytes,
                beside: &chosen,
                resort: Resort::First,
            };
            let choice = self.choose(copy, claim, targets);
            let Some(donor) = choice.or_else(|| self.fall_back(copy, claim, targets)) else {
                break;
            };
            if chosen.is_empty() && self.would_stray(donor, bytes, targets) {
                may_wait = true;
                break;
            }
            match self.make_room_on(now, donor, bytes, claim) {
                Ok(()) => chosen.push(donor),
                Err(Status::Declined) => return Err(Status::Declined),
                Err(status) => {
                    may_wait |= status == Status::Again;
                    targets.failed.push(donor);
                }
            }
        }
        let failed = std::mem::take(&mut targets.failed);
        if chosen.is_empty() {
            let status = if may_wait {
                Status::Again
            } else {
                self.refusal(bytes, &failed)
            };
            targets.refused = Some((bytes, status));
            return Err(status);
        }
        targets.bytes_left = targets.bytes_left.saturating_sub(bytes);
        targets.current.clone_from(&chosen);
        Ok(chosen)
    }

    /// Chooses a donor that passes `test` for one more copy beside `holders`, and makes room there.
    pub(super) fn make_room_beside(
        &mut self,
        now: Duration,
        bytes: u64,
        holders: &[DonorId],
        test: impl Fn(&Donor) -> bool,
    ) -> Result<DonorId, Status> {
        let copy = CopyRequest {
            now,
            bytes,
            beside: holders,
            resort: Resort::First,
        };
        let mut targets = Targets::default();
        let last = CopyRequest {
            resort: Resort::EvictSoftPinned,
            ..copy
        };
        while let Some(donor) = [copy, last]
            .into_iter()
            .find_map(|it| self.search(it, &targets, &test))
        {
            match self.make_room_on(now, donor, bytes, Worth::INFINITY) {
                Ok(()) => return Ok(donor),
                Err(_) => targets.failed.push(donor),
            }
        }
        targets.failed.extend_from_slice(holders);
        Err(self.refusal(bytes, &targets.failed))
    }

    /// Looks at every donor, then at soft pins, and then at what can be moved to disks and at the
    /// donors that the writer would avoid. A further copy goes only as far as the pins.
    fn fall_back(
        &mut self,
        copy: CopyRequest<'_>,
        claim: Worth,
        targets: &mut Targets<'_>,
    ) -> Option<DonorId> {
        let [pinned, avoided] = [Resort::EvictSoftPinned, Resort::UseAvoided]
            .map(|resort| CopyRequest { resort, ..copy });
        let found = self.search(copy, targets, |_| true);
        let found = found.or_else(|| self.choose(pinned, claim, targets));
        if found.is_some() || !copy.beside.is_empty() {
            return found;
        }
        if self.has_disks {
            self.move_kept(copy.now, copy.bytes, |_, donor| donor.takes_puts(copy.now));
        }
        [pinned, avoided]
            .into_iter()
            .find_map(|it| self.search(it, targets, |_| true))
    }

    /// Whether a put that has itself filled the donors that it is bound to would now evict on
    /// another. It is better to wait a round, and take the place of its own first values.
    fn would_stray(&self, donor: DonorId, bytes: u64, targets: &Targets<'_>) -> bool {
        let is_bound = |id: DonorId| match targets.prefer {
            [] => self.local_first && Some(self.donors[id].host) == targets.host,
            preferred => preferred.contains(&id),
        };
        let current = targets.current.first();
        current.is_some_and(|&it| is_bound(it) && self.donors[it].capacity() >= bytes)
            && !is_bound(donor)
            && !self.has_room(donor, bytes)
    }

    /// What to tell a put for which no donor is able.
    fn refusal(&self, bytes: u64, except: &[DonorId]) -> Status {
        let mut others = self.donors.iter().filter(|(id, _)| !except.contains(id));
        let prospect = |it: &Donor| {
            self.prospect_bytes(it)
                .saturating_sub(self.reserve_bytes(it, bytes))
        };
        match others.any(|(_, donor)| prospect(donor) >= bytes) {
            true => Status::Again,
            false => Status::NoSpace,
        }
    }
}
