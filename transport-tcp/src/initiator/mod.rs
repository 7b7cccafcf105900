//! The end that submits requests: a link, which deals batches out to its lanes.

mod dial;
mod frame;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod lane;
mod pipeline;
mod stripe;

use std::sync::{Arc, OnceLock};

use tokio::sync::mpsc;
use transport_core::{
    Error, Link, Protocol, Remote, Result,
    provider::{Batch, InFlight, Slicer, Stager, Tasks},
};

use self::{
    dial::Dialer,
    lane::Lane,
    stripe::{QueueDepth, StripeCursor},
};
use crate::TcpConfig;

/// The most batches that wait for one connection.
const MAX_QUEUED_BATCHES: usize = 1 << 16;
/// Less work than this is not worth waking another connection for.
const MIN_STRIPE: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct TcpLink {
    lanes: Arc<Lanes>,
    /// For batches with memory that a socket cannot touch.
    stager: OnceLock<Arc<Stager>>,
    tasks: Tasks,
}

#[derive(Debug)]
struct Lanes(Vec<(mpsc::UnboundedSender<StripeCursor>, Arc<QueueDepth>)>);

impl TcpLink {
    pub(crate) fn open(remote: &Remote, config: &TcpConfig, tasks: &Tasks) -> Result<Self> {
        let dialer = Arc::new(Dialer::new(remote, config.secret.clone())?);
        let start_lane = |nth| {
            let (sender, inbox) = mpsc::unbounded_channel();
            let lane = Lane::run(dialer.clone(), inbox, config.timeout);
            match &config.lead_runtime {
                Some(runtime) if nth == 0 => tasks.spawn_on(lane, runtime),
                _ => tasks.spawn(lane),
            }
            (sender, Arc::default())
        };
        let lanes = (0..config.connections_per_link).map(start_lane).collect();
        Ok(Self {
            lanes: Arc::new(Lanes(lanes)),
            stager: OnceLock::new(),
            tasks: tasks.clone(),
        })
    }

    fn start_stager(&self) -> Arc<Stager> {
        let lanes = self.lanes.clone();
        Stager::new(Protocol::Tcp, move |batch| lanes.deal(batch))
    }
}

impl Link for TcpLink {
    fn submit(&self, batch: Batch) {
        let batch = batch.start(Protocol::Tcp, te_metrics::record_batch);
        let Some(device) = batch.device() else {
            return self.lanes.deal(batch);
        };
        let stager = self.stager.get_or_init(|| self.start_stager());
        (stager.carry(batch, device)).for_each(|task| self.tasks.spawn(task));
    }
}

impl Lanes {
    fn deal(&self, batch: InFlight) {
        let (mut slicer, mut left) = (Slicer::default(), batch.len());
        let stripe_len = left.div_ceil((left / MIN_STRIPE).clamp(1, self.0.len()));

        // Each stripe goes to the lane with the least to do. Ties go to the first, so a light load
        // opens one connection only.
        while left > 0 {
            let Some((lane, depth)) = self.0.iter().min_by_key(|(_, depth)| depth.bytes()) else {
                return;
            };
            if depth.batches() >= MAX_QUEUED_BATCHES {
                return batch.fail_rest(Error::Limit {
                    what: "batches queued for one connection",
                    limit: MAX_QUEUED_BATCHES,
                });
            }
            let len = stripe_len.min(left);
            if lane
                .send(StripeCursor::new(batch.clone(), slicer, len, depth.clone()))
                .is_err()
            {
                return batch.fail_rest(Error::Closed);
            }
            left -= len;
            let mut to_pass = if left > 0 { len } else { 0 };
            while to_pass > 0
                && let Some(slice) = slicer.next(&batch, to_pass)
            {
                to_pass -= slice.len;
            }
        }
    }
}
