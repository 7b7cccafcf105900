use std::{
    num::NonZero,
    ptr,
    sync::{Arc, Once},
    thread,
};

use tracing::warn;

use super::{
    CopyQueue, Piece, bounce::Bounces, default_stream::DefaultStream, stage::Stages,
    workers::Workers,
};
use crate::{Device, Error, OtherEnd, Region, Result};

/// One thread waits for the device while the next prepares its list. More than 8 only compete for
/// the memory's bandwidth.
const THREADS: [usize; 2] = [4, 8];

/// The copies of one device: its threads, its pinned buffers, and who waits for its default stream.
#[derive(Debug)]
pub struct DeviceQueue {
    device: &'static dyn Device,
    copies: CopyQueue,
    pub(super) default_stream: DefaultStream,
    bounces: Bounces,
    pub(super) stages: Stages,
    /// PinnedPages and unpins, one step at a time.
    pub(super) pinner: Workers,
    /// For memory that is read-only, and for memory that is not.
    told_of_no_pin: [Once; 2],
}

/// Which way bytes go, as a device sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    In,
    Out,
    Within,
}

impl DeviceQueue {
    /// The queue of `device`, which must have no other. It starts nothing until it has work.
    pub fn new(device: &'static dyn Device) -> Self {
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = cpus.clamp(THREADS[0], THREADS[1]);
        Self {
            device,
            copies: CopyQueue(Arc::new(Workers::new("kvferry-gpu", threads, Some(device)))),
            default_stream: DefaultStream::new(device),
            bounces: Bounces::default(),
            stages: Stages::default(),
            pinner: Workers::new("kvferry-pin", 1, Some(device)),
            told_of_no_pin: [Once::new(), Once::new()],
        }
    }

    /// The driver.
    pub fn device(&self) -> &'static dyn Device {
        self.device
    }

    /// A queue whose threads are the device's.
    pub fn copies(&self) -> &CopyQueue {
        &self.copies
    }

    /// Blocks until the copies have ended. What is pinned of `host` is copied in place, and the
    /// rest through a bounce buffer, while it is being pinned for the next time.
    ///
    /// # Safety
    ///
    /// As for [`Device::copy`]. If there is a `host`, the ends that are not the device's lie in it.
    pub(super) unsafe fn copy(
        &'static self,
        pieces: &[Piece],
        direction: Direction,
        host: Option<&Region>,
    ) -> Result<()> {
        if direction == Direction::Within {
            // SAFETY: the caller vouches for the pieces.
            return unsafe { self.device.copy(pieces, OtherEnd::Device) };
        }
        let (pinned, pageable) = match host {
            Some(host) => self.sort_by_pins(pieces, direction, host),
            None => (Vec::new(), pieces.to_vec()),
        };
        // SAFETY: the caller vouches for the pieces, and `host` keeps its pins.
        unsafe {
            self.device.copy(&pinned, OtherEnd::Pinned)?;
            self.bounces.copy(self.device, &pageable, direction)
        }
    }

    pub(super) fn tell_of_no_pin(&self, is_writable: bool, error: &Error) {
        self.told_of_no_pin[usize::from(is_writable)].call_once(|| {
            warn!("copies pass through pinned buffers instead: {error}");
        });
    }
}

impl Direction {
    /// The address of the end of `piece` that is not the device's.
    pub(super) fn host_end(self, piece: &Piece) -> u64 {
        match self {
            Self::Out => piece.to,
            _ => piece.from,
        }
    }
}

impl PartialEq for DeviceQueue {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}
