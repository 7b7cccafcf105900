//! One region, lent out a piece at a time.

use std::{collections::BTreeMap, iter, ops::Range, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Buffer, check_bounds};
use crate::{Access, Buffers, Error, Region, Result};

const BLOCK_BYTES: usize = 4096;

/// Host memory whose pieces come back by being dropped, so a cancelled transfer loses none.
///
/// It serves first come, first served. An object may get several pieces, so there is room whenever
/// enough bytes are free.
#[derive(Debug)]
pub struct BufferPool {
    region: Option<Region>,
    capacity: usize,
    free_blocks: Arc<Semaphore>,
    free: Arc<Mutex<FreeList>>,
}

impl BufferPool {
    /// Allocates `capacity` bytes, which peers cannot reach and no engine knows yet.
    pub fn new(capacity: usize) -> Result<Self> {
        let blocks = u32::try_from(capacity.div_ceil(BLOCK_BYTES))
            .map_err(|_| Error::Invalid("a pool of buffers must be under 16 TiB".into()))?;
        let len = blocks as usize * BLOCK_BYTES;
        let whole = (len > 0).then(|| Buffer::allocate(len, Access::Local));
        Ok(Self {
            region: whole.transpose()?.map(|whole| whole.region),
            capacity,
            free_blocks: Arc::new(Semaphore::new(blocks as usize)),
            free: Arc::new(Mutex::new(FreeList(BTreeMap::from([(0, len)])))),
        })
    }

    /// The region to register, unless the capacity is zero.
    pub fn region(&self) -> Option<&Region> {
        self.region.as_ref()
    }

    /// The most bytes that can be taken at once.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Waits for room for objects of these lengths, which is free again once all their buffers are
    /// gone. They hold whatever their last user left. Dropping this future takes nothing.
    pub async fn take(&self, lens: &[usize]) -> Result<Vec<Buffers>> {
        let total = lens.iter().copied().fold(0, usize::saturating_add);
        check_bounds(0, total, self.capacity)?;
        let blocks = total.div_ceil(BLOCK_BYTES);
        let permit = self.free_blocks.clone().acquire_many_owned(blocks as u32);
        let taken = Arc::new(Taken {
            _permit: permit.await.expect("the semaphore is never closed"),
            ranges: self.free.lock().take(blocks * BLOCK_BYTES),
            free: self.free.clone(),
        });
        // No other buffer overlaps these, since the ranges are free again only after their guard.
        let piece = |(range, region): (&Range<usize>, &Region)| Buffer {
            region: region.clone(),
            addr: region.addr() as usize + range.start,
            len: range.len(),
            guard: Some(taken.clone()),
        };
        let pieces = taken.ranges.iter().zip(self.region.iter().cycle());
        let mut pieces = pieces.map(piece).collect();
        Ok(lens.iter().map(|&len| cut(&mut pieces, len)).collect())
    }
}

fn cut(pieces: &mut Vec<Buffer>, mut len: usize) -> Buffers {
    let next_piece = || {
        let last = pieces.last_mut().filter(|_| len > 0)?;
        let piece = last.split_to(len.min(last.len()));
        len -= piece.len();
        pieces.pop_if(|last| last.is_empty());
        Some(piece)
    };
    iter::from_fn(next_piece).collect()
}

/// Ends with the last buffer that was cut from it, which a transport may keep after a cancel.
struct Taken {
    ranges: Vec<Range<usize>>,
    free: Arc<Mutex<FreeList>>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Taken {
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

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        task::{Context, Poll, Waker},
    };

    use super::*;

    fn try_take(pool: &BufferPool, len: usize) -> Option<Buffers> {
        match pin!(pool.take(&[len])).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(taken) => taken.unwrap().pop(),
            Poll::Pending => None,
        }
    }

    #[test]
    fn pieces_that_are_dropped_serve_a_longer_object_and_merge_again() {
        let pool = BufferPool::new(3 * BLOCK_BYTES).unwrap();
        let [first, second, third] = [(); 3].map(|()| try_take(&pool, BLOCK_BYTES).unwrap());
        assert!(try_take(&pool, 1).is_none());

        let gaps = [third[0].addr(), first[0].addr()];
        drop((first, third));
        let longer = try_take(&pool, 2 * BLOCK_BYTES).unwrap();
        assert_eq!(Vec::from_iter(longer.iter().map(Buffer::addr)), gaps);

        drop((longer, second));
        assert_eq!(try_take(&pool, 3 * BLOCK_BYTES).unwrap().len(), 1);
    }
}
