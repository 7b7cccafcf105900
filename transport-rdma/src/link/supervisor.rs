//! The task behind a link: it connects paths, clears up after them, and keeps the deadlines.

use std::{
    mem,
    sync::{Arc, Weak, atomic::Ordering},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::oneshot, time};
use transport_core::{Error, Result};

use super::{LinkState, dialer::Released};
use crate::{
    failure::FailureKind,
    lane::Cause,
    nic_set::PathId,
    plan::{Job, Slice},
    worker::Command,
};

const TICK: Duration = Duration::from_millis(20);
/// How long a link that has ended waits for the peer to confirm that its connections are gone.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The pauses between tries at a fence that writes are waiting for.
const FENCE_PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(200)];

/// Ends the link when dropped, so that nobody waits on a runtime that has gone away.
pub(super) struct Supervisor(pub Arc<LinkState>);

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
        while let Some((due, in_use)) = self.look(Instant::now()) {
            attempts.extend(due.into_iter().map(|path| self.attempt(path)));
            tokio::select! {
                () = link.node.closing.cancelled() => break,
                Some(path) = attempts.next() => link.schedule.lock().paths.finish(path),
                () = link.attention.notified() => {}
                () = time::sleep(TICK), if in_use => {}
            }
        }
        link.end(Error::Closed);
        let _ = time::timeout(CLOSE_TIMEOUT, attempts.count()).await;
    }

    /// Applies the deadlines. Returns the paths to try and whether the link is in use, or `None`
    /// once it is over.
    fn look(&self, now: Instant) -> Option<(Vec<PathId>, bool)> {
        let link = &self.0;
        let is_abandoned = link.is_abandoned.load(Ordering::Acquire);
        let (peer, timeout) = (link.dialer.peer(), link.node.config.timeout);
        link.locked(|schedule| schedule.backlog.expire(peer, timeout, now));
        let has_room = |rail: usize| link.node.nics[rail].cache.has_room();
        link.change(|schedule| {
            let has_jobs = !link.jobs.is_empty();
            if schedule.ended.is_some() || (is_abandoned && !has_jobs) {
                return None;
            }
            let in_use = mem::take(&mut schedule.was_used) || has_jobs;
            schedule.is_unwatched = !in_use;
            Some((schedule.paths.start_due(in_use, has_room, now), in_use))
        })
    }

    async fn attempt(&self, path: PathId) -> PathId {
        let fail = |reason| (self.0).fail_path(path, false, FailureKind::Handshake.because(reason));
        match self.use_path(path).await {
            Ok(()) => {}
            Err(error @ (Error::Stale { .. } | Error::Fenced { .. } | Error::Closed)) => {
                self.0.end(error);
            }
            Err(Error::Unreachable { reason, .. }) => fail(reason),
            Err(error) => fail(error.to_string()),
        }
        path
    }

    /// One connection, from its handshake to its release.
    async fn use_path(&self, path: PathId) -> Result<()> {
        let (link, connection) = (&self.0, fastrand::u64(..));
        if let Err(failure) = link.conditions(path) {
            link.fail_path(path, false, failure);
            return Ok(());
        }
        let nic = &link.node.nics[path.local];
        let claim = nic.cache.claim();
        if nic.cache.is_overbooked() {
            nic.worker.send(Command::MakeRoom);
        }
        let permit = nic.cache.permit().await;
        let endpoint = link.dialer.connect(path, connection).await?;
        let (back, returned) = oneshot::channel();
        nic.worker.send(Command::Attach {
            link: link.clone(),
            path,
            endpoint,
            claim,
            back,
        });
        let (lane, cause) = returned.await.map_err(|_| Error::Closed)?;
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
        link.salvage(path, connection, posted, has_carried, cause);
        let destroy = async {
            let _permit = permit;
            link.node.blocking(|_| drop(endpoint)).await
        };
        tokio::join!(destroy, self.settle(path, connection, refusal)).0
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
