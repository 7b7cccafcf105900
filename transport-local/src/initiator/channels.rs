//! A link's channels of one kind, which its batches share a sub-batch at a time.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tracing::warn;
use transport_core::{
    Error, Result,
    copy::DeviceQueue,
    provider::{SubBatches, Window},
};

use super::{channel::Channel, peer::Peer};

/// Enough for both ends to copy on several threads.
pub(super) const HOST_CHANNELS: usize = 8;
/// Each takes memory from the application's GPU.
pub(super) const DEVICE_CHANNELS: usize = 4;

#[derive(Debug)]
pub(super) struct Channels {
    window: Window,
    /// The last to be used comes first, so a light load opens one only, and keeps its stage cached.
    idle: Mutex<Vec<Channel>>,
}

/// The channels from one device to one of the peer's.
#[derive(Debug)]
pub(super) struct DeviceChannels {
    channels: Channels,
    queue: &'static DeviceQueue,
    /// The stages that may exist, counting those that a frozen peer has yet to let go of.
    stages: Arc<Semaphore>,
    is_refused: AtomicBool,
}

impl Channels {
    pub(super) fn new(count: usize) -> Self {
        Self {
            window: Window::new(count),
            idle: Mutex::default(),
        }
    }

    /// Takes sub-batches until none is left. It fails, and leaves the rest, if a channel that
    /// `open` should have made is not to be had.
    pub(super) async fn carry<F: Future<Output = Result<Channel>>>(
        &self,
        peer: &Peer,
        work: &Arc<SubBatches>,
        open: impl Fn() -> F,
    ) -> Result<()> {
        while let Some(permit) = self.window.enter(work).await {
            let idle = self.idle.lock().pop();
            let channel = match idle {
                Some(channel) => Ok(channel),
                None => match peer.within_deadline(work, open()).await {
                    // Memory or descriptors have run short, so the channels that exist must do.
                    Ok(Err(error @ Error::Io { .. })) => match self.window.narrow(permit) {
                        true => continue,
                        false => return Err(error),
                    },
                    Ok(opened) => Ok(opened?),
                    Err(error) => Err(peer.back_off_after(error)),
                },
            };
            match async { channel?.carry_next(peer, work).await }.await {
                Ok(channel) => self.idle.lock().push(channel),
                Err(Error::Cancelled) => break,
                Err(error) => self.window.fail(work, &error),
            }
        }
        Ok(())
    }
}

impl DeviceChannels {
    pub(super) fn new(queue: &'static DeviceQueue) -> Self {
        Self {
            channels: Channels::new(DEVICE_CHANNELS),
            queue,
            stages: Arc::new(Semaphore::new(2 * DEVICE_CHANNELS)),
            is_refused: AtomicBool::new(false),
        }
    }

    /// Whether either end has turned out to be unable to share a stage.
    pub(super) fn is_refused(&self) -> bool {
        self.is_refused.load(Relaxed)
    }

    /// As [`Channels::carry`]. `near` is an address on the peer's device.
    pub(super) async fn carry(&self, peer: &Peer, work: &Arc<SubBatches>, near: u64) -> Result<()> {
        let open = || async {
            let permit = self.stages.clone().acquire_owned().await;
            Channel::open_on_device(peer, self.queue, near, permit.or(Err(Error::Closed))?).await
        };
        let carried = self.channels.carry(peer, work, open).await;
        carried.inspect_err(|error| {
            if !matches!(error, Error::Unreachable { .. }) && !self.is_refused.swap(true, Relaxed) {
                warn!(
                    peer = peer.dialer.peer(),
                    "GPUs copy through the host instead: {error}"
                );
            }
        })
    }
}
