use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time;
use transport_core::{
    Error, LinkToken, Result,
    copy::CopyQueue,
    provider::{InFlight, SubBatches, Tasks},
};

use super::dial::Dialer;
use crate::{LocalConfig, target::Target};

/// How long a link leaves batches to other transports after it has failed to connect.
const BACKOFF: Duration = Duration::from_secs(10);
/// As many as a device has threads.
const DEVICE_COPIERS: usize = 8;

/// What every copy of a link needs, whatever its mode.
#[derive(Debug)]
pub(super) struct Peer {
    pub(super) dialer: Dialer,
    pub(super) token: Option<LinkToken>,
    pub(super) queue: CopyQueue,
    pub(super) tasks: Tasks,
    pub(super) timeout: Duration,
    host_copiers: usize,
    failed_at: Mutex<Option<Instant>>,
}

impl Peer {
    pub(super) fn new(
        dialer: Dialer,
        token: Option<LinkToken>,
        config: &LocalConfig,
        here: &Target,
    ) -> Self {
        Self {
            dialer,
            token,
            queue: here.queue.clone(),
            tasks: here.tasks.clone(),
            timeout: config.timeout,
            host_copiers: config.copiers.get(),
            failed_at: Mutex::default(),
        }
    }

    pub(super) fn copiers(&self, batch: &InFlight) -> usize {
        batch.device().map_or(self.host_copiers, |_| DEVICE_COPIERS)
    }

    /// Waits for `future`, unless the batch is cancelled or the peer takes too long.
    pub(super) async fn within_deadline<T>(
        &self,
        work: &SubBatches,
        future: impl Future<Output = T>,
    ) -> Result<T> {
        self.within(self.timeout, work, future).await
    }

    pub(super) async fn within<T>(
        &self,
        left: Duration,
        work: &SubBatches,
        future: impl Future<Output = T>,
    ) -> Result<T> {
        let timed_out = |_| self.dialer.timed_out(self.timeout);
        tokio::select! {
            biased;
            done = time::timeout(left, future) => done.map_err(timed_out),
            () = work.batch().cancelled() => Err(Error::Cancelled),
        }
    }

    /// Takes a failure to connect. Any process of this host may have taken the name of a distant
    /// peer's socket, so the next batches go another way.
    pub(super) fn back_off_after(&self, error: Error) -> Error {
        if !matches!(error, Error::Cancelled | Error::OutOfRange { .. }) {
            *self.failed_at.lock() = Some(Instant::now());
        }
        error
    }

    pub(super) fn is_backing_off(&self) -> bool {
        self.failed_at
            .lock()
            .is_some_and(|at| at.elapsed() < BACKOFF)
    }
}
