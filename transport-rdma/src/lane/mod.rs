//! One connection on a path: its queue pairs, and the slices that are posted on them.

mod send_queue;

use std::{
    fmt, io, mem,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use tokio::sync::Notify;
use tokio_util::task::task_tracker::TaskTrackerToken;
use transport_core::InjectedFault;

use self::send_queue::SendQueue;
pub(crate) use self::send_queue::{DEPTH, Landed, Posted};
use crate::{
    device::{Completion, CompletionError, WorkRequest},
    endpoint::Endpoint,
    failure::{Failure, FailureKind},
    nic_set::PathId,
    plan::{Job, Slice},
    silence::Doubt,
};

/// Cutting a lane disturbs its other batches, so cancelled slices get this long to finish.
const CANCEL_GRACE: Duration = Duration::from_millis(100);
/// A lossy path loses the answer to one chain in this many.
const LOSS_ODDS: u8 = 16;

#[derive(Debug)]
pub(crate) struct Lane {
    /// Declared first: the NIC must have let go before the jobs give their buffers back.
    endpoint: Endpoint,
    /// One for each of the endpoint's queue pairs.
    queues: Vec<SendQueue>,
    /// Where the search for the emptiest queue starts, so that equals take turns.
    next: usize,
    pub id: LaneId,
    pub path: PathId,
    pub role: Role,
    inquiry: Arc<Inquiry>,
    /// Its place in the endpoint cache. Without one it takes no more work, and drains.
    claim: Option<TaskTrackerToken>,
    /// Since the cache's hand last passed.
    was_used: bool,
    pub fault: Option<InjectedFault>,
    /// A request was kept from the NIC to play a silent path, so no later one may reach it.
    is_mute: bool,
    pub has_carried: bool,
}

/// What a connection is for. All but the first kind are *extra*: either end may decline them, and
/// they are closed when the link has not been busy for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Work has no other way.
    Needed,
    /// A further path, for more bandwidth.
    Spare,
    /// A further path, to see whether it answers.
    Scout,
    /// Further queue pairs on a path that is busy. It has no say in the path's health.
    Widening,
}

/// By which a silent lane has the peer asked whether its end still exists.
#[derive(Debug, Default)]
pub(crate) struct Inquiry {
    pub wanted: Notify,
    pub denial: OnceLock<Failure>,
}

/// A connection that is ready for a worker.
#[derive(Debug)]
pub(crate) struct Connected {
    pub path: PathId,
    pub role: Role,
    pub endpoint: Endpoint,
    pub inquiry: Arc<Inquiry>,
    pub claim: TaskTrackerToken,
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
    /// A probe was answered, after this long.
    Probed(Duration),
    Landed(Landed),
}

/// Why a lane cannot go on.
#[derive(Debug)]
pub(crate) enum Cause {
    /// The peer refused this slice, and so broke its end of the connection.
    Refused(Arc<Job>, Slice),
    /// The same, in a chain whose slices share work requests. Which is at fault is not known.
    RefusedMerged,
    /// The path does not work, for this reason.
    Failed(Failure),
    /// It has drained, to make room for another or because it was extra.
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
    pub(crate) fn new(id: LaneId, connected: Connected, now: Instant) -> Self {
        let queues = (0..connected.endpoint.width()).map(|index| SendQueue::new(id, index, now));
        Self {
            queues: queues.collect(),
            endpoint: connected.endpoint,
            next: 0,
            id,
            path: connected.path,
            role: connected.role,
            inquiry: connected.inquiry,
            claim: Some(connected.claim),
            was_used: false,
            fault: None,
            is_mute: false,
            has_carried: false,
        }
    }

    /// Asks the peer's NIC for a sign of life, on each queue pair that is not waiting for one.
    pub(crate) fn probe(&mut self, now: Instant) -> Result<(), Cause> {
        for index in 0..self.queues.len() {
            if !self.queues[index].is_waiting() {
                let id = self.queues[index].begin_probe(now);
                if !self.falls_silent() {
                    let queue_pair = self.endpoint.queue_pair(index);
                    queue_pair.probe(id).map_err(Cause::nic_error)?;
                }
            }
        }
        Ok(())
    }

    /// Whether the cache's hand passes over this lane, which uses up its mark.
    pub(crate) fn is_spared(&mut self) -> bool {
        mem::take(&mut self.was_used) || !self.is_proven() || self.claim.is_none()
    }

    pub(crate) fn give_up_claim(&mut self) {
        self.claim = None;
    }

    pub(crate) fn has_drained(&self) -> bool {
        self.claim.is_none() && !self.is_waiting()
    }

    /// Whether every queue pair has answered a probe. Each may take its own way through a fabric.
    pub(crate) fn is_proven(&self) -> bool {
        self.queues.iter().all(|queue| queue.is_proven)
    }

    /// The bytes in flight, once the lane is proven.
    pub(crate) fn depth(&self) -> Option<u64> {
        let bytes = self.queues.iter().map(|queue| queue.bytes);
        self.is_proven().then(|| bytes.sum())
    }

    pub(crate) fn posted(&self) -> usize {
        self.queues.iter().map(SendQueue::slices).sum()
    }

    /// The bytes in flight on the queue pair that would take the next chain, if any has room.
    pub(crate) fn opening(&self) -> Option<u64> {
        let open = self.queues.iter().filter(|queue| queue.has_room());
        let least = open.map(|queue| queue.bytes).min();
        least.filter(|_| self.claim.is_some() && self.is_proven())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.queues.iter().any(SendQueue::is_waiting)
    }

    /// Posts `chain`, which was cut from `job`, in the [`opening`](Self::opening). The lane keeps
    /// it even if that fails.
    pub(crate) fn post(
        &mut self,
        job: Arc<Job>,
        chain: &[Slice],
        max_len: usize,
        scratch: &mut Vec<WorkRequest>,
        now: Instant,
    ) -> Result<(), Cause> {
        let index = ((self.next..self.queues.len()).chain(0..self.next))
            .filter(|&index| self.queues[index].has_room())
            .min_by_key(|&index| self.queues[index].bytes)
            .expect("the lane has an opening");
        (self.next, self.was_used) = (index + 1, true);

        let max_gather = self.endpoint.queue_pair(index).max_gather();
        let is_merged = job.encode(chain, self.path, max_len, max_gather, scratch);
        let first_id = self.queues[index].push(job, chain, scratch.len(), is_merged, now);
        if self.falls_silent() {
            return Ok(());
        }
        // SAFETY: the slices lie in the job's buffers, which are out of their owner's reach while
        // the job is held. The queue holds it until the chain has completed or the endpoint is gone.
        #[allow(unsafe_code)]
        let posted = unsafe { self.endpoint.queue_pair(index).post(first_id, scratch) };
        posted.map_err(Cause::nic_error)
    }

    pub(crate) fn complete(
        &mut self,
        Completion { id, result }: Completion,
        now: Instant,
    ) -> Result<Progress, Cause> {
        let queue = &mut self.queues[SendQueue::index_of(id)];
        let silence = now.duration_since(queue.heard);
        let is_lost = self.fault == Some(InjectedFault::Lossy)
            && queue.slices() > 0
            && fastrand::u8(..LOSS_ODDS) == 0;
        let cause = match result {
            Ok(()) if is_lost => Cause::Failed(FailureKind::Injected.because("injected loss")),
            Ok(()) => {
                let landed = queue.succeed(id, now)?;
                self.has_carried |= landed.is_some();
                return Ok(landed.map_or(Progress::Probed(silence), Progress::Landed));
            }
            Err(error @ CompletionError::Refused) => {
                queue.blame(id).unwrap_or_else(|| Cause::nic_error(error))
            }
            Err(error @ CompletionError::NoAnswer) => {
                Cause::Failed(FailureKind::NoAnswer.because(error))
            }
            Err(error) => Cause::nic_error(error),
        };
        queue.note_flushed(id);
        Err(cause)
    }

    /// Doubts the queue pairs that have been silent for `after`. Returns whether any is new.
    pub(crate) fn raise_doubts(&mut self, after: Duration, now: Instant) -> bool {
        let mut is_new = false;
        for queue in &mut self.queues {
            if queue.is_waiting() && queue.doubt.is_none() && now - queue.heard >= after {
                (queue.doubt, is_new) = (Some(Doubt::new(now)), true);
            }
        }
        if is_new {
            self.inquiry.wanted.notify_one();
        }
        is_new
    }

    /// Some dead paths report no error at all, so `is_dead` judges each queue pair that is in
    /// doubt, by when it was last heard.
    pub(crate) fn check(
        &mut self,
        mut is_dead: impl FnMut(Instant, &mut Doubt) -> bool,
        now: Instant,
    ) -> Result<(), Cause> {
        for queue in self.queues.iter_mut().filter(|queue| queue.is_waiting()) {
            let silence = now - queue.heard;
            if let Some(doubt) = &mut queue.doubt {
                if let Some(denial) = self.inquiry.denial.get() {
                    return Err(Cause::Failed(denial.clone()));
                }
                if is_dead(queue.heard, doubt) {
                    let (kind, what) = match self.is_mute {
                        true => (FailureKind::Injected, "injected silence"),
                        false => (FailureKind::NoAnswer, "no answer"),
                    };
                    return Err(Cause::Failed(
                        kind.because(format!("{what} for {silence:.1?}")),
                    ));
                }
            }
            if silence >= CANCEL_GRACE && queue.has_cancelled_work() {
                return Err(Cause::Withdrawn);
            }
        }
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.endpoint.flush()
    }

    /// Takes a completion on a lane that will post no more.
    pub(crate) fn note_flushed(&mut self, id: u64) {
        self.queues[SendQueue::index_of(id)].note_flushed(id);
    }

    /// Whether the NIC is done with the memory of every slice here.
    pub(crate) fn has_let_go(&self) -> bool {
        self.queues.iter().all(SendQueue::has_let_go)
    }

    /// Takes out the slices, and the endpoint for the caller to destroy. If the NIC has not let go,
    /// the endpoint is destroyed here instead, which blocks.
    pub(crate) fn dismantle(self) -> (Vec<Posted>, Option<Endpoint>) {
        let endpoint = self.has_let_go().then_some(self.endpoint);
        let posted = self.queues.into_iter().map(|queue| queue.posted);
        (posted.collect(), endpoint)
    }

    fn falls_silent(&mut self) -> bool {
        self.is_mute |= self.fault == Some(InjectedFault::Silent);
        self.is_mute
    }
}
