//! The registered memory through which `bytes` pass, since RDMA cannot reach Python's own.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use parking_lot::Mutex;
use store_client::{Buffers, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use transfer_engine::{Access, Buffer, Region};

use super::codes::invalid;
use crate::memory;

const BLOCK_BYTES: usize = 4096;

/// A batch takes this share of the memory at a time, unless one value needs more, so that a batch
/// that waits for a frozen donor leaves room for others.
const SHARES: usize = 4;

/// Lends its memory first come, first served. A value may lie in several pieces, so there is room
/// whenever enough blocks are free.
#[derive(Debug)]
pub(super) struct Staging {
    /// Absent if the capacity is zero.
    region: Option<Region>,
    capacity: usize,
    free_blocks: Arc<Semaphore>,
    free: Arc<Mutex<FreeList>>,
}

impl Staging {
    pub(super) fn new(capacity: usize) -> Result<Self> {
        let blocks = u32::try_from(capacity.div_ceil(BLOCK_BYTES))
            .map_err(|_| invalid("local_buffer_size must be under 16 TiB"))?;
        let len = blocks as usize * BLOCK_BYTES;
        let region = (len > 0).then(|| memory::allocate_region(len, Access::Local));
        Ok(Self {
            region: region.transpose()?,
            capacity,
            free_blocks: Arc::new(Semaphore::new(blocks as usize)),
            free: Arc::new(Mutex::new(FreeList(BTreeMap::from([(0, len)])))),
        })
    }

    pub(super) fn region(&self) -> Option<&Region> {
        self.region.as_ref()
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// The bytes that one batch should take at a time.
    pub(super) fn share(&self) -> usize {
        self.capacity / SHARES
    }

    /// Fails if a value of `len` bytes can never pass.
    pub(super) fn check(&self, len: usize) -> Result<()> {
        match len <= self.capacity {
            true => Ok(()),
            false => Err(invalid(format!(
                "the value has {len} bytes and local_buffer_size is {}; \
                 raise that, or use a call that takes an address",
                self.capacity
            ))),
        }
    }

    /// Waits for room for the first values of these lengths: one at least, and more while they fit
    /// a share. Their memory is free again once all the buffers are gone.
    pub(super) async fn take(&self, lens: impl Iterator<Item = usize>) -> Result<Vec<Buffers>> {
        let (mut wave, mut total) = (Vec::new(), 0);
        for len in lens {
            if !wave.is_empty() && total + len > self.share() {
                break;
            }
            total += len;
            wave.push(len);
        }
        self.check(total)?;

        let blocks = total.div_ceil(BLOCK_BYTES);
        let permit = self.free_blocks.clone().acquire_many_owned(blocks as u32);
        let reservation = Arc::new(Reservation {
            _permit: permit.await.expect("the semaphore is never closed"),
            ranges: self.free.lock().take(blocks * BLOCK_BYTES),
            free: self.free.clone(),
        });
        let mut room = Vec::new();
        for (range, region) in reservation.ranges.iter().zip(self.region.iter().cycle()) {
            let addr = region.addr() + range.start as u64;
            // SAFETY: the region keeps its memory, and the range is the reservation's alone.
            room.push(unsafe { Buffer::lent(region, addr, range.len(), reservation.clone()) }?);
        }
        Ok(wave.into_iter().map(|len| cut(&mut room, len)).collect())
    }
}

fn cut(room: &mut Vec<Buffer>, mut len: usize) -> Buffers {
    let next_piece = || {
        let buffer = room.last_mut().filter(|_| len > 0)?;
        let piece = buffer.split_to(len.min(buffer.len()));
        len -= piece.len();
        room.pop_if(|buffer| buffer.is_empty());
        Some(piece)
    };
    std::iter::from_fn(next_piece).collect()
}

/// Ends with the last buffer that was cut from it, which a transport may keep after a cancel.
struct Reservation {
    ranges: Vec<Range<usize>>,
    free: Arc<Mutex<FreeList>>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut free = self.free.lock();
        self.ranges.drain(..).for_each(|range| free.give(range));
    }
}

/// The end of each free range, by its start. Neighbours are merged.
#[derive(Debug)]
struct FreeList(BTreeMap<usize, usize>);

impl FreeList {
    fn take(&mut self, mut len: usize) -> Vec<Range<usize>> {
        let mut taken = Vec::new();
        while len > 0 {
            let (start, end) = self.0.pop_first().expect("a permit stands for free bytes");
            let cut = end.min(start + len);
            if cut < end {
                self.0.insert(cut, end);
            }
            len -= cut - start;
            taken.push(start..cut);
        }
        taken
    }

    fn give(&mut self, range: Range<usize>) {
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        match self.0.range_mut(..range.start).next_back() {
            Some((_, before_end)) if *before_end == range.start => *before_end = end,
            _ => _ = self.0.insert(range.start, end),
        }
    }
}
