//! One path's queue pair, and the slices that are posted on it.

use std::{
    collections::VecDeque,
    fmt, io, mem,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_util::task::task_tracker::TaskTrackerToken;
use transport_core::{Error, InjectedFault, Operation};

use crate::{
    device::{Completion, CompletionError, WorkRequest},
    endpoint::Endpoint,
    failure::{Failure, FailureKind},
    nic_set::PathId,
    plan::{CHAIN_SLICES, Job, Slice, Work},
};

/// The work requests that a lane can hold.
pub(crate) const DEPTH: usize = 4 * CHAIN_SLICES;
/// Cutting a lane disturbs its other batches, so cancelled slices get this long to finish.
const CANCEL_GRACE: Duration = Duration::from_millis(100);
/// A lossy path loses the answer to one chain in this many.
const LOSS_ODDS: u8 = 16;

#[derive(Debug)]
pub(crate) struct Lane {
    /// Declared first: the NIC must have let go before the jobs give their buffers back.
    endpoint: Endpoint,
    posted: Posted,
    pub id: LaneId,
    pub path: PathId,
    sequence: u32,
    bytes: u64,
    /// Its place in the endpoint cache. Without one it takes no more work, and drains.
    claim: Option<TaskTrackerToken>,
    /// Since the cache's hand last passed.
    was_used: bool,
    pub fault: Option<InjectedFault>,
    /// A request was kept from the NIC to play a silent path, so no later one may reach it.
    is_mute: bool,
    is_probing: bool,
    is_proven: bool,
    pub has_carried: bool,
    /// The lane has stopped, and the last request posted has completed.
    is_flushed: bool,
    /// The last answer, or the post that ended an idle spell.
    heard: Instant,
}

/// Slices that were posted and not confirmed.
#[derive(Debug, Default)]
pub(crate) struct Posted {
    chains: VecDeque<Chain>,
    /// The slices of all the chains, in order.
    slices: VecDeque<Slice>,
}

impl Posted {
    /// The caller takes over the duty to fence the writes.
    pub(crate) fn into_work(mut self) -> Vec<Work> {
        self.drain().collect()
    }

    fn drain(&mut self) -> impl Iterator<Item = Work> {
        self.chains.drain(..).map(|chain| Work {
            job: chain.job,
            slices: self.slices.drain(..chain.len).collect(),
        })
    }
}

impl Drop for Posted {
    // Nobody will fence these writes, and their requests may already have failed plainly.
    fn drop(&mut self) {
        for mut work in self.drain() {
            let writes = work.split_off(|slice| slice.operation == Operation::Write);
            writes.fail(&Error::Closed.with_unknown_outcome());
        }
    }
}

#[derive(Debug)]
struct Chain {
    job: Arc<Job>,
    first_id: u64,
    len: usize,
}

impl Chain {
    fn last_id(&self) -> u64 {
        self.first_id + self.len as u64 - 1
    }
}

/// The upper half of a work request's id. Completions can outlive their lane, so it is not reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LaneId(u32);

impl LaneId {
    pub(crate) fn of(completion: &Completion) -> Self {
        Self((completion.id >> 32) as u32)
    }

    pub(crate) fn advance(&mut self) -> Self {
        self.0 = self.0.wrapping_add(1);
        *self
    }
}

#[derive(Debug)]
pub(crate) enum Progress {
    /// The probe was answered, after this long.
    Proven(Duration),
    /// A chain landed. Dropping its job may end the batch.
    Landed {
        job: Arc<Job>,
        slices: usize,
        bytes: u64,
    },
}

/// Why a lane cannot go on.
#[derive(Debug)]
pub(crate) enum Cause {
    /// The peer refused this slice, and so broke its end of the connection.
    Refused(Arc<Job>, Slice),
    /// The path does not work, for this reason.
    Failed(Failure),
    /// It has drained to make room for another.
    Evicted,
    /// The link has ended, or a cancelled batch is stuck here.
    Withdrawn,
}

impl Cause {
    fn nic_error(error: impl fmt::Display) -> Self {
        Self::Failed(FailureKind::NicError.because(error))
    }
}

impl Lane {
    pub(crate) fn new(
        id: LaneId,
        path: PathId,
        endpoint: Endpoint,
        claim: TaskTrackerToken,
        now: Instant,
    ) -> Self {
        Self {
            endpoint,
            posted: Posted::default(),
            id,
            path,
            sequence: 0,
            bytes: 0,
            claim: Some(claim),
            was_used: false,
            fault: None,
            is_mute: false,
            is_probing: false,
            is_proven: false,
            has_carried: false,
            is_flushed: false,
            heard: now,
        }
    }

    /// Asks the peer's NIC for a sign of life, unless the lane is waiting for one already.
    pub(crate) fn probe(&mut self, now: Instant) -> Result<(), Cause> {
        if self.is_waiting() {
            return Ok(());
        }
        (self.is_probing, self.heard) = (true, now);
        let id = self.take_ids(1);
        match self.falls_silent() {
            true => Ok(()),
            false => self.endpoint.probe(id).map_err(Cause::nic_error),
        }
    }

    /// Whether the cache's hand passes over this lane, which uses up its mark.
    pub(crate) fn is_spared(&mut self) -> bool {
        mem::take(&mut self.was_used) || !self.is_proven || self.claim.is_none()
    }

    pub(crate) fn give_up_claim(&mut self) {
        self.claim = None;
    }

    pub(crate) fn has_drained(&self) -> bool {
        self.claim.is_none() && !self.is_waiting()
    }

    /// The bytes in flight, once the probe has been answered.
    pub(crate) fn depth(&self) -> Option<u64> {
        self.is_proven.then_some(self.bytes)
    }

    pub(crate) fn posted(&self) -> usize {
        self.posted.slices.len()
    }

    pub(crate) fn has_room(&self) -> bool {
        !self.is_probing && self.claim.is_some() && self.posted() + CHAIN_SLICES <= DEPTH
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.is_probing || !self.posted.chains.is_empty()
    }

    /// Posts `chain`, which was cut from `job`. The lane keeps it even if that fails.
    pub(crate) fn post(
        &mut self,
        job: Arc<Job>,
        chain: &[Slice],
        scratch: &mut Vec<WorkRequest>,
        now: Instant,
    ) -> Result<(), Cause> {
        let PathId { local, remote } = self.path;
        scratch.clear();
        scratch.extend(chain.iter().map(|s| job.work_request(s, local, remote)));
        if self.posted.chains.is_empty() {
            self.heard = now;
        }
        let (first_id, len) = (self.take_ids(chain.len()), chain.len());
        self.bytes += chain.iter().map(|slice| slice.len as u64).sum::<u64>();
        self.posted.slices.extend(chain);
        self.posted.chains.push_back(Chain { job, first_id, len });
        self.was_used = true;
        if self.falls_silent() {
            return Ok(());
        }
        // SAFETY: the slices lie in the job's buffers, which are out of their owner's reach while
        // the job is held. `posted` holds it until the chain has completed or the endpoint is gone.
        #[allow(unsafe_code)]
        let posted = unsafe { self.endpoint.post(first_id, scratch) };
        posted.map_err(Cause::nic_error)
    }

    pub(crate) fn complete(
        &mut self,
        completion: Completion,
        now: Instant,
    ) -> Result<Progress, Cause> {
        let silence = now.duration_since(self.heard);
        let is_lost = !self.is_probing
            && self.fault == Some(InjectedFault::Lossy)
            && fastrand::u8(..LOSS_ODDS) == 0;
        if completion.result.is_err() || is_lost {
            self.note_flushed(completion.id);
        }
        match completion.result {
            Ok(()) if is_lost => {
                return Err(Cause::Failed(
                    FailureKind::Injected.because("injected loss"),
                ));
            }
            Ok(()) => self.heard = now,
            Err(CompletionError::Refused) => return Err(self.blame(completion.id)),
            Err(error @ CompletionError::NoAnswer) => {
                return Err(Cause::Failed(FailureKind::NoAnswer.because(error)));
            }
            Err(error) => return Err(Cause::nic_error(error)),
        }
        if mem::take(&mut self.is_probing) {
            self.is_proven = true;
            return Ok(Progress::Proven(silence));
        }
        let is_next = |chain: &mut Chain| chain.last_id() == completion.id;
        let Some(chain) = self.posted.chains.pop_front_if(is_next) else {
            return Err(Cause::nic_error("the NIC reported work out of order"));
        };
        let mut bytes = 0;
        for slice in self.posted.slices.drain(..chain.len) {
            bytes += slice.len as u64;
            chain.job.batch.landed(slice.request, slice.len);
        }
        self.has_carried = true;
        self.bytes -= bytes;
        Ok(Progress::Landed {
            job: chain.job,
            slices: chain.len,
            bytes,
        })
    }

    /// Some dead paths report no error at all, so silence has a deadline of its own.
    pub(crate) fn check(&self, timeout: Duration, now: Instant) -> Result<(), Cause> {
        let silence = now.duration_since(self.heard);
        let is_cancelled = |chain: &Chain| chain.job.batch.is_cancelled();
        if self.is_waiting() && silence >= timeout {
            Err(Cause::Failed(match self.is_mute {
                true => FailureKind::Injected.because(format!("injected silence for {timeout:?}")),
                false => FailureKind::NoAnswer.because(format!("no answer for {timeout:?}")),
            }))
        } else if silence >= CANCEL_GRACE && self.posted.chains.iter().any(is_cancelled) {
            Err(Cause::Withdrawn)
        } else {
            Ok(())
        }
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.endpoint.flush()
    }

    /// Takes a completion on a lane that will post no more.
    pub(crate) fn note_flushed(&mut self, id: u64) {
        self.is_flushed |= self
            .posted
            .chains
            .back()
            .is_some_and(|last| last.last_id() == id);
    }

    /// Whether the NIC is done with the memory of every slice here.
    pub(crate) fn has_let_go(&self) -> bool {
        self.is_flushed || self.posted.chains.is_empty()
    }

    /// Takes out the slices, and the endpoint for the caller to destroy. If the NIC has not let go,
    /// the endpoint is destroyed here instead, which blocks.
    pub(crate) fn dismantle(self) -> (Posted, Option<Endpoint>) {
        let endpoint = self.has_let_go().then_some(self.endpoint);
        (self.posted, endpoint)
    }

    fn falls_silent(&mut self) -> bool {
        self.is_mute |= self.fault == Some(InjectedFault::Silent);
        self.is_mute
    }

    /// Earlier chains have reported their success by now, so a refused slice is in the first.
    fn blame(&self, id: u64) -> Cause {
        let culprit = self.posted.chains.front().and_then(|chain| {
            let index = id.checked_sub(chain.first_id)? as usize;
            (index < chain.len)
                .then(|| Cause::Refused(chain.job.clone(), self.posted.slices[index]))
        });
        culprit.unwrap_or_else(|| Cause::nic_error(CompletionError::Refused))
    }

    /// The first of `count` consecutive ids. They wrap well before they reach the lane's half.
    fn take_ids(&mut self, count: usize) -> u64 {
        let first = u64::from(self.id.0) << 32 | u64::from(self.sequence);
        self.sequence = (self.sequence + count as u32) % (1 << 31);
        first
    }
}
