//! The way to one peer: every path to it, and the work that waits for them.
//!
//! Callers add to the link's [`Backlog`] and workers take from it, a chain at a time. A
//! [`supervisor`] task does all that can wait or block: handshakes, fences and deadlines.

mod backlog;
mod class;
mod dialer;
mod paths;
mod planner;
mod status;
mod supervisor;

use std::{
    fmt, mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Instant,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;
use transport_core::{
    Error, Link, Operation, Protocol, Remote, Result, SegmentDescriptor, provider::Batch,
};

pub(crate) use self::backlog::Backlog;
use self::{dialer::Dialer, paths::Paths, planner::Planner, supervisor::Supervisor};
use crate::{
    failure::Failure,
    lane::{Cause, Posted, Role},
    nic_set::{NicSet, PathId},
    node::Node,
    plan::{Job, Slice, Targets, Work},
    silence::{Silence, Timeouts},
    worker::Command,
};

/// A slice that this many paths have failed under is the likelier culprit.
const MAX_FAILURES: u8 = 16;

/// The caller's handle. The link closes once this is dropped and its batches have ended.
#[derive(Debug)]
pub(crate) struct RdmaLink(Arc<LinkState>);

impl RdmaLink {
    pub(crate) fn open(node: &Arc<Node>, remote: Remote) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);

        let dialer = Dialer::new(node.clone(), &remote)?;
        let (rails, now) = (node.nics.len(), Instant::now());
        let metrics = node.nics.iter().map(|nic| nic.metrics).collect();
        let counters = |_| dialer.nics().map(|_| AtomicU64::new(0)).collect();
        let paths = Paths::new(metrics, dialer.nics().count(), dialer.tries());
        let link = Arc::new(LinkState {
            id: LinkId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            node: node.clone(),
            targets: RwLock::new(Arc::new(Targets::new(&remote.descriptor, dialer.nics()))),
            schedule: Mutex::new(Schedule {
                backlog: Backlog::new(rails, &node.config, now),
                planner: Planner::new(&node.config, &paths, dialer.is_kvferry(), now),
                paths,
                silence: Silence::new(Timeouts::new(&node.config), now),
                ended: None,
                was_used: false,
                is_unwatched: true,
            }),
            carried: (0..rails).map(counters).collect(),
            dialer,
            jobs: TaskTracker::default(),
            attention: Notify::new(),
            is_abandoned: AtomicBool::new(false),
        });
        link.warn_of_unknown_nics();
        (node.open_links.lock()).insert(link.id, Arc::downgrade(&link));
        node.links
            .spawn_on(Supervisor(link.clone()).run(), &node.runtime);
        Ok(Self(link))
    }
}

impl Link for RdmaLink {
    fn submit(&self, batch: Batch) {
        let (link, now) = (&self.0, Instant::now());
        let is_survey = batch.is_empty();
        if is_survey {
            link.probe();
        }
        let batch = batch.start(Protocol::Rdma, te_metrics::record_batch);
        let targets = link.targets.read().clone();
        let preferred = |location| link.node.preferences.preferred(location);
        let work = link.node.registry.with_keys(|keys_of| {
            Work::plan(batch, keys_of, preferred, targets, link.jobs.token(), now)
        });
        link.change(|schedule| {
            schedule.paths.reconsider(now);
            schedule.planner.is_surveying |= is_survey;
            schedule.backlog.push(work);
            link.note_use(schedule);
            if schedule.backlog.is_stranded(schedule.paths.live()) {
                link.attention.notify_one();
            }
        });
    }

    fn update(&self, descriptor: Arc<SegmentDescriptor>) {
        let targets = Arc::new(Targets::new(&descriptor, self.0.dialer.nics()));
        *self.0.targets.write() = targets;
    }

    fn health(&self) -> Result<()> {
        let mut schedule = self.0.schedule.lock();
        let Some(error) = self.0.refusal(&schedule) else {
            return Ok(());
        };
        // A caller that steers round the link wants it back, so keep probing.
        self.0.note_use(&mut schedule);
        Err(error)
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.0.is_abandoned.store(true, Ordering::Release);
        self.0.attention.notify_one();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LinkId(u64);

/// What callers, workers and the supervisor share.
pub(crate) struct LinkState {
    pub id: LinkId,
    node: Arc<Node>,
    dialer: Dialer,
    targets: RwLock<Arc<Targets>>,
    schedule: Mutex<Schedule>,
    /// Bytes, by local and remote NIC.
    carried: Vec<Vec<AtomicU64>>,
    jobs: TaskTracker,
    attention: Notify,
    is_abandoned: AtomicBool,
}

struct Schedule {
    backlog: Backlog,
    paths: Paths,
    planner: Planner,
    silence: Silence,
    /// Why the link will never work again.
    ended: Option<Error>,
    /// Since the supervisor last looked.
    was_used: bool,
    /// The supervisor has stopped ticking, and needs waking.
    is_unwatched: bool,
}

impl LinkState {
    pub(crate) fn take(
        &self,
        rail: usize,
        open: NicSet,
        chain: &mut Vec<Slice>,
    ) -> Option<(Arc<Job>, NicSet)> {
        self.locked(|schedule| schedule.backlog.take(rail, open, chain))
    }

    pub(crate) fn report(&self, rail: usize, depth: Option<u64>, landed: Option<Instant>) {
        let mut schedule = self.schedule.lock();
        schedule.backlog.report(rail, depth, landed);
        if let Some(at) = landed {
            schedule.silence.note_answer(at);
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.schedule.lock().ended.is_some()
    }

    /// Runs `call` under the lock, and lets go of the work that it finished after unlocking.
    fn locked<T>(&self, call: impl FnOnce(&mut Schedule) -> T) -> T {
        let mut schedule = self.schedule.lock();
        let result = call(&mut schedule);
        let finished = schedule.backlog.take_finished();
        drop(schedule);
        drop(finished);
        result
    }

    /// Applies `change`, then fails the queue if nothing can carry it, or else calls the rails.
    fn change<T>(&self, change: impl FnOnce(&mut Schedule) -> T) -> T {
        let (result, rails) = self.locked(|schedule| {
            let result = change(schedule);
            schedule.backlog.reroute(schedule.paths.usable());
            if let Some(error) = self.refusal(schedule) {
                schedule.backlog.fail_queued(&error);
            }
            (result, schedule.backlog.call_rails())
        });
        rails.for_each(|rail| self.node.nics[rail].worker.send(Command::Feed(self.id)));
        result
    }

    fn refusal(&self, schedule: &Schedule) -> Option<Error> {
        schedule.ended.clone().or_else(|| {
            let (_, path, failure) = schedule.paths.outage()?;
            let path = self.dialer.label(path);
            let reason = format!("no RDMA path works; the last to fail was {path}: {failure}");
            Some(self.dialer.unreachable(reason))
        })
    }

    fn note_use(&self, schedule: &mut Schedule) {
        schedule.was_used = true;
        if mem::take(&mut schedule.is_unwatched) {
            self.attention.notify_one();
        }
    }

    /// Ends the link for good. The first reason stands.
    fn end(&self, reason: Error) {
        self.change(|schedule| _ = schedule.ended.get_or_insert(reason));
        self.node.tell_workers(|| Command::Detach(self.id));
        self.attention.notify_one();
    }

    /// Takes back what `connection` left unfinished. Reads can go again at once, since our NIC has
    /// let go. Writes may still be on their way, and are held until the other end is destroyed.
    fn salvage(
        &self,
        (id, role): (PathId, Role),
        connection: u64,
        posted: Vec<Posted>,
        has_carried: bool,
        cause: Cause,
    ) {
        let speaks_for_path = role != Role::Widening;
        match &cause {
            Cause::Failed(reason) if speaks_for_path => {
                self.fail_path(id, has_carried, reason.clone());
            }
            Cause::Failed(_) => self.probe(),
            Cause::Refused(job, slice) => job.batch.fail(slice.request, slice.out_of_range()),
            Cause::RefusedMerged | Cause::Evicted | Cause::Withdrawn => {}
        }
        self.change(|Schedule { backlog, paths, .. }| {
            if speaks_for_path {
                paths.interrupt(id, has_carried);
            }
            for mut posted in posted {
                let unfinished: Vec<_> = posted.drain().collect();
                for mut work in unfinished.into_iter().rev() {
                    if matches!(cause, Cause::Failed(_) | Cause::RefusedMerged) {
                        let slices = work.slices.iter_mut();
                        slices.for_each(|it| it.failures = it.failures.saturating_add(1));
                    }
                    if let Cause::Failed(reason) = &cause {
                        self.give_up_hopeless(&mut work, reason);
                    }
                    if !posted.is_refused {
                        let writes = work.split_off(|slice| slice.operation == Operation::Write);
                        backlog.await_fence(connection, writes);
                    }
                    backlog.put_back(work);
                }
            }
            if let Cause::Refused(job, slice) = &cause {
                backlog.refuse(job, |other| other.request == slice.request);
            }
        });
    }

    fn give_up_hopeless(&self, work: &mut Work, reason: &Failure) {
        for slice in work.split_off(|s| s.failures >= MAX_FAILURES).slices {
            let reason = format!("{MAX_FAILURES} RDMA paths failed, the last with: {reason}");
            let error = match slice.operation {
                Operation::Read => self.dialer.unreachable(reason),
                Operation::Write => self.dialer.unreachable(reason).with_unknown_outcome(),
            };
            work.job.batch.fail(slice.request, error);
        }
    }
}

impl fmt::Debug for LinkState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} to {}", self.id, self.dialer.peer())
    }
}
