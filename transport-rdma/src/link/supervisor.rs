//! The task behind a link: it connects paths, clears up after them, and keeps the deadlines.

use std::{
    convert::Infallible,
    future, mem,
    sync::{Arc, Weak, atomic::Ordering},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::oneshot, time};
use transport_core::{Error, Result};

use super::{
    LinkState,
    dialer::{Dialled, Released},
    planner::{Plan, Situation},
};
use crate::{
    failure::{Failure, FailureKind},
    lane::{Cause, Connected, Inquiry, Role},
    nic_set::PathId,
    plan::{Job, Slice},
    wire::Message,
    worker::Command,
};

const TICK: Duration = Duration::from_millis(20);
/// How long a link that has ended waits for the peer to confirm that its connections are gone.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The pauses between tries at a fence that writes are waiting for.
const FENCE_PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(200)];

/// Ends the link when dropped, so that nobody waits on a runtime that has gone away.
pub(super) struct Supervisor(pub Arc<LinkState>);

enum Attempt {
    /// The connection was made, and has ended.
    Made,
    /// It was extra, and one end had no room for it.
    Declined,
}

/// A slice that the peer's NIC refused. The NIC does not say whether for its range or its key.
struct RefusedSlice {
    /// Weak, so that the batch does not wait for the peer to explain.
    job: Weak<Job>,
    slice: Slice,
    key: u32,
}

impl Supervisor {
    pub(super) async fn run(self) {
        let link = &self.0;
        let mut attempts = FuturesUnordered::new();
        while let Some((plan, in_use)) = self.look(Instant::now()) {
            attempts.extend(
                plan.connect
                    .into_iter()
                    .map(|(path, role)| self.attempt(path, role)),
            );
            if plan.shed {
                link.node.tell_workers(|| Command::Shed(link.id));
            }
            let again_at = in_use.then(|| Instant::now() + TICK).or(plan.again_at);
            let pause = async || match again_at {
                Some(at) => time::sleep_until(at.into()).await,
                None => future::pending().await,
            };
            tokio::select! {
                () = link.node.closing.cancelled() => break,
                Some(()) = attempts.next() => {}
                () = link.attention.notified() => {}
                () = pause() => {}
            }
        }
        link.end(Error::Closed);
        let _ = time::timeout(CLOSE_TIMEOUT, attempts.count()).await;
    }

    /// Applies the deadlines. Returns what to do next and whether the link is in use, or `None`
    /// once it is over.
    fn look(&self, now: Instant) -> Option<(Plan, bool)> {
        let link = &self.0;
        let is_abandoned = link.is_abandoned.load(Ordering::Acquire);
        let (peer, timeout) = (link.dialer.peer(), link.node.config.timeout);
        link.locked(|schedule| schedule.backlog.expire(peer, timeout, now));
        link.change(|schedule| {
            let has_jobs = !link.jobs.is_empty();
            if schedule.ended.is_some() || (is_abandoned && !has_jobs) {
                return None;
            }
            let in_use = mem::take(&mut schedule.was_used) || has_jobs;
            schedule.is_unwatched = !in_use;
            let situation = Situation {
                in_use,
                loads: &schedule.backlog.take_loads(),
                stall: schedule.silence.stall(now),
                carried: &|id| link.carried[id.local][id.remote].load(Ordering::Relaxed),
                now,
            };
            let mut plan = schedule.planner.plan(&mut schedule.paths, &situation);
            // Mooncake sends its own work on our connections, so none is ours to close.
            plan.shed &= link.dialer.is_kvferry();
            Some((plan, in_use))
        })
    }

    async fn attempt(&self, path: PathId, role: Role) {
        let link = &self.0;
        let failure = match link.conditions(path) {
            Err(failure) => Some(failure),
            Ok(_) => match self.use_path(path, role).await {
                Ok(Attempt::Made) => None,
                Ok(Attempt::Declined) => self.decline(),
                Err(error) => self.judge(error),
            },
        };
        match failure {
            _ if role == Role::Widening => link.schedule.lock().planner.back_off(Instant::now()),
            Some(failure) => link.fail_path(path, false, failure),
            None => {}
        }
        link.schedule.lock().paths.finish(path, role);
    }

    /// What an error in a handshake says of its path. Some end the link instead.
    fn judge(&self, error: Error) -> Option<Failure> {
        match error {
            Error::Stale { .. } | Error::Fenced { .. } | Error::Closed => {
                self.0.end(error);
                None
            }
            Error::Unreachable { reason, .. } => Some(FailureKind::Handshake.because(reason)),
            error => Some(FailureKind::Handshake.because(error)),
        }
    }

    /// A declined connection says nothing of its path, unless the link can wait no longer.
    fn decline(&self) -> Option<Failure> {
        let (mut schedule, now) = (self.0.schedule.lock(), Instant::now());
        schedule.planner.back_off(now);
        let is_desperate = schedule.planner.is_desperate(schedule.silence.stall(now));
        is_desperate
            .then(|| FailureKind::NoAnswer.because("no room to try it, and others are silent"))
    }

    /// Asks the peer after its end of a connection whenever the lane is in doubt. A NIC says
    /// nothing to packets for a queue pair that is gone, so that looks like a pause.
    async fn inquire(&self, inquiry: &Inquiry, ack: Option<Message>) -> Infallible {
        while let Some(ack) = &ack {
            inquiry.wanted.notified().await;
            if let Err(error) = self.0.dialer.confirm(ack).await {
                if let Some(failure) = self.judge(error) {
                    let _ = inquiry.denial.set(failure);
                }
                break;
            }
        }
        future::pending().await
    }

    /// One connection, from its handshake to its release.
    async fn use_path(&self, path: PathId, role: Role) -> Result<Attempt> {
        let (link, connection) = (&self.0, fastrand::u64(..));
        let nic = &link.node.nics[path.local];
        // Those to Mooncake are never shed, so they would keep the allowance for good.
        let counted = usize::from(link.dialer.is_kvferry()) * link.dialer.width(role);
        let _allowance = match (role != Role::Needed).then(|| nic.cache.extra(role, counted)) {
            Some(None) => return Ok(Attempt::Declined),
            allowance => allowance,
        };
        let claim = nic.cache.claim();
        if nic.cache.is_overbooked() {
            nic.worker.send(Command::MakeRoom);
        }
        let permit = nic.cache.permit().await;
        let Some(Dialled { endpoint, ack }) = link.dialer.connect(path, role, connection).await?
        else {
            return Ok(Attempt::Declined);
        };
        let ((back, returned), inquiry) = (oneshot::channel(), Arc::<Inquiry>::default());
        nic.worker.send(Command::Attach {
            link: link.clone(),
            connected: Connected {
                path,
                role,
                endpoint,
                inquiry: inquiry.clone(),
                claim,
            },
            back,
        });
        let (lane, cause) = tokio::select! {
            returned = returned => returned.map_err(|_| Error::Closed)?,
            never = self.inquire(&inquiry, ack) => match never {},
        };
        let has_carried = lane.has_carried;
        let (posted, endpoint) = link.node.blocking(|_| lane.dismantle()).await?;
        let refusal = match &cause {
            Cause::Refused(job, slice) => Some(RefusedSlice {
                job: Arc::downgrade(job),
                slice: *slice,
                key: job.remote_key(slice, path.remote),
            }),
            _ => None,
        };
        link.salvage((path, role), connection, posted, has_carried, cause);
        let destroy = async {
            let _permit = permit;
            link.node.blocking(|_| drop(endpoint)).await
        };
        tokio::join!(destroy, self.settle(path, connection, refusal)).0?;
        Ok(Attempt::Made)
    }

    /// Decides the fate of the writes that `connection` left unconfirmed, and of the slices that
    /// share a refused key: if it is gone, each would break a connection of its own.
    async fn settle(&self, path: PathId, connection: u64, refusal: Option<RefusedSlice>) {
        let link = &self.0;
        let refused_key = refusal.as_ref().map(|refusal| refusal.key);
        let fenced = match self.release(path, connection, refused_key).await {
            Ok(Released { key_is_gone }) => {
                if let Some(RefusedSlice { job, slice, .. }) = refusal.filter(|_| key_is_gone)
                    && let Some(job) = job.upgrade()
                {
                    let shares_key = |other: &Slice| other.shares_target(&slice);
                    link.locked(|schedule| schedule.backlog.refuse(&job, shares_key));
                }
                Ok(())
            }
            // The incarnation that could have taken the writes is over.
            Err(stale @ Error::Stale { .. }) => {
                link.end(stale);
                Ok(())
            }
            Err(error) => Err(error),
        };
        link.change(|schedule| {
            schedule
                .backlog
                .settle(connection, fenced.as_ref().copied())
        });
    }

    /// Has the peer destroy its end. Only a fence that writes are waiting for is tried again:
    /// otherwise the peer's keepalive clears up.
    async fn release(
        &self,
        path: PathId,
        connection: u64,
        refused_key: Option<u32>,
    ) -> Result<Released> {
        let link = &self.0;
        let is_awaited = || link.schedule.lock().backlog.awaits_fence(connection);
        let mut pauses = FENCE_PAUSES.into_iter();
        loop {
            let released = link
                .dialer
                .release(path, connection, refused_key, is_awaited())
                .await;
            match (&released, pauses.next()) {
                (Ok(_) | Err(Error::Stale { .. }), _) | (_, None) => return released,
                _ if !is_awaited() => return released,
                (_, Some(pause)) => time::sleep(pause).await,
            }
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.0.node.open_links.lock().remove(&self.0.id);
        self.0.end(Error::Closed);
        self.0.change(|schedule| {
            let reason = schedule.ended.as_ref().unwrap_or(&Error::Closed);
            schedule.backlog.fail_unfenced(reason);
        });
    }
}
