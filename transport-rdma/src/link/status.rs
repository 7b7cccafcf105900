//! What a link tells of its paths, and what it is told of its NICs.

use std::{
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use transport_core::{InjectedFault, PathStatus};

use super::LinkState;
use crate::{
    failure::{Failure, FailureKind},
    nic_set::PathId,
    silence::Doubt,
    worker::Command,
};

impl LinkState {
    pub(crate) fn statuses(&self) -> Vec<PathStatus> {
        let complete = |(id, mut status): (PathId, PathStatus)| {
            let (local, remote) = self.dialer.names(id);
            status.peer = self.dialer.peer().to_owned();
            (status.local_nic, status.remote_nic) = (local.to_owned(), remote.to_owned());
            status.bytes = self.carried[id.local][id.remote].load(Ordering::Relaxed);
            status
        };
        let schedule = self.schedule.lock();
        schedule.paths.statuses().map(complete).collect()
    }

    pub(crate) fn note_carried(&self, id: PathId, bytes: u64) {
        self.carried[id.local][id.remote].fetch_add(bytes, Ordering::Relaxed);
        self.node.nics[id.local].note_carried(bytes);
    }

    pub(crate) fn note_eviction(&self, id: PathId) {
        self.node.nics[id.local].metrics.record_eviction();
    }

    /// Has the queue pairs that are not at work show whether the peer's NICs answer.
    pub(crate) fn probe(&self) {
        self.node.tell_workers(|| Command::Probe(self.id));
    }

    /// Whether to give up a queue pair that is in `doubt`, and was last `heard` then.
    pub(crate) fn is_dead(&self, heard: Instant, doubt: &mut Doubt, now: Instant) -> bool {
        self.schedule.lock().silence.is_dead(heard, doubt, now)
    }

    pub(crate) fn note_answer(&self, now: Instant) {
        self.schedule.lock().silence.note_answer(now);
    }

    /// The fault to play on a path, or why the path must not be used at all.
    pub(crate) fn conditions(&self, id: PathId) -> Result<Option<InjectedFault>, Failure> {
        if let Some(outage) = self.node.nics[id.local].outage() {
            return Err(FailureKind::PortDown.because(outage));
        }
        let (local, remote) = self.dialer.names(id);
        match self.node.faults.read().on_path(local, remote) {
            Some(InjectedFault::Failed) => Err(FailureKind::Injected.because("injected failure")),
            fault => Ok(fault),
        }
    }

    /// Ends the back-off of the paths that are down, since something has changed. That is no use
    /// of the link, or every idle link would connect all its paths and evict those at work.
    pub(crate) fn retry_paths(&self) {
        self.schedule.lock().paths.hurry();
        self.attention.notify_one();
    }

    /// Only this node's names can be checked when faults are set.
    pub(crate) fn warn_of_unknown_nics(&self) {
        let faults = self.node.faults.read();
        for nic in faults.nics().filter_map(|(_, remote)| remote) {
            if !self.dialer.nics().any(|own| own.eq_ignore_ascii_case(nic)) {
                let peer = self.dialer.peer();
                tracing::warn!(
                    peer,
                    nic,
                    "an injected fault names a NIC that this peer lacks"
                );
            }
        }
    }

    pub(crate) fn prove(&self, id: PathId, latency: Duration) {
        let had_failed = self.change(|schedule| schedule.paths.prove(id, latency));
        let (peer, path) = (self.dialer.peer(), self.dialer.label(id));
        match had_failed {
            true => tracing::info!(peer, path, "an RDMA path is back"),
            false => tracing::debug!(peer, path, "an RDMA path is live"),
        }
    }

    pub(super) fn fail_path(&self, id: PathId, has_carried: bool, failure: Failure) {
        let (peer, path) = (self.dialer.peer(), self.dialer.label(id));
        let (kind, reason) = (failure.kind, failure.to_string());
        let (was_live, is_news) = self.change(|schedule| {
            let is_news = !schedule.paths.is_down(id);
            let was_live = (schedule.paths).fail(id, has_carried, failure, Instant::now());
            (was_live, is_news)
        });
        if was_live {
            tracing::warn!(peer, path, reason, "an RDMA path has failed");
            self.node.nics[id.local]
                .metrics
                .record_failure(kind.label());
            // Paths seldom fail alone. Work must not find the others out one deadline at a time.
            self.probe();
        } else if is_news {
            tracing::info!(peer, path, reason, "an RDMA path is down");
        } else {
            tracing::debug!(peer, path, reason, "an RDMA path is still down");
        }
    }
}
