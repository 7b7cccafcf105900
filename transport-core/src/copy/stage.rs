//! Host memory in which a device's bytes lie end to end, for transports that move only host bytes.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{CopyList, DeviceQueue, Place, after_default_streams};
use crate::{Access, Buffer, Memory, Operation, Region, Result};

const STAGE_LEN: usize = 4 << 20;
const MAX_STAGES: usize = 64;
/// The length of a stage past that number. Waiting would let stalled peers hold up the others.
const SPARE_LEN: usize = 128 << 10;

/// The stages of one device. They are made on demand, pinned in the background, and kept.
#[derive(Debug)]
pub(super) struct Stages {
    idle: Mutex<Vec<Buffer>>,
    unmade: Arc<Semaphore>,
}

impl Default for Stages {
    fn default() -> Self {
        Self {
            idle: Mutex::default(),
            unmade: Arc::new(Semaphore::new(MAX_STAGES)),
        }
    }
}

impl DeviceQueue {
    /// It never waits. The buffer holds whatever its last user left there.
    pub(crate) fn take_stage(&self) -> Result<Buffer> {
        if let Some(idle) = self.stages.idle.lock().pop() {
            return Ok(idle);
        }
        let memory = match self.stages.unmade.clone().try_acquire_owned() {
            Ok(permit) => Memory::allocate_pinnable(STAGE_LEN)?.with_owner(permit),
            Err(_) => Memory::allocate(SPARE_LEN)?,
        };
        Ok(Buffer::new(memory, Access::Local))
    }

    pub(crate) fn return_stage(&self, stage: Buffer) {
        if stage.len() == STAGE_LEN {
            self.stages.idle.lock().push(stage);
        }
    }
}

/// Bytes that a peer reads from, or writes to, ranges of devices' memory.
#[derive(Debug)]
pub struct Stage {
    queue: &'static DeviceQueue,
    buffer: Buffer,
    len: usize,
    ranges: Vec<(Region, u64, usize)>,
}

impl Stage {
    /// An empty stage, from the pool of `queue`.
    pub fn new(queue: &'static DeviceQueue) -> Result<Self> {
        Ok(Self {
            queue,
            buffer: queue.take_stage()?,
            len: 0,
            ranges: Vec::new(),
        })
    }

    /// The bytes that stand for the ranges, in their order.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer.bytes().expect("no peer has access")[..self.len]
    }

    /// The room behind them.
    pub fn spare(&mut self) -> &mut [u8] {
        &mut self.buffer.bytes_mut().expect("no peer has access")[self.len..]
    }

    /// Has the next `len` bytes stand for those at `addr` in `region`.
    ///
    /// # Panics
    ///
    /// If they do not fit the stage or the region, or if that is not on a device.
    ///
    /// # Safety
    ///
    /// The range must stay allocated until the `retained` of [`copy`](Self::copy) is dropped.
    pub unsafe fn push(&mut self, region: &Region, addr: u64, len: usize) {
        assert!(len <= self.buffer.len() - self.len);
        assert!(region.device().is_some() && region.contains(addr, len as u64));
        self.ranges.push((region.clone(), addr, len));
        self.len += len;
    }

    /// Reads the ranges into the stage or writes them from it, behind their default streams.
    ///
    /// `retained` is dropped once the ranges are no longer touched, even if this future is dropped.
    pub async fn copy(self, operation: Operation, retained: impl Send + 'static) -> Result<Self> {
        let regions: Vec<_> = self.ranges.iter().map(|(region, ..)| region).collect();
        after_default_streams(regions).await?;
        let (mut list, mut at) = (CopyList::default(), self.buffer.addr());
        for (region, addr, len) in &self.ranges {
            let (here, there) = (
                Place::new(self.buffer.region(), at),
                Place::new(region, *addr),
            );
            let (from, to) = operation.ends(here, there);
            // SAFETY: the copy holds the stage's only buffer, and the caller of `push` vouches for
            // the range. No reference to a device's memory exists.
            unsafe { list.push(from, to, *len) };
            at += *len as u64;
        }
        let ((stage, _), result) = self.queue.copies().copy(list, (self, retained)).await?;
        result.map(|()| stage)
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let len = self.buffer.len();
        self.queue.return_stage(self.buffer.split_to(len));
    }
}
