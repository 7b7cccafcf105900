//! Cutting a batch into sub-batches, each one list of copies, which any number of copiers take.

use std::{mem, sync::Arc};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{InFlight, Run, Slicer};
use crate::{
    Buffer, Error, Operation, Result,
    copy::{CopyList, CopyQueue, Place},
};

/// The most batches that one link has under way.
const MAX_BATCHES: usize = 1 << 16;

/// Bounds the batches that one link is working through.
#[derive(Debug)]
pub struct BatchLimit(Arc<Semaphore>);

impl BatchLimit {
    /// The sub-batches of `batch`. Past the limit it is failed instead.
    pub fn admit(&self, batch: InFlight) -> Option<Arc<SubBatches>> {
        let Ok(permit) = self.0.clone().try_acquire_owned() else {
            batch.fail_rest(Error::Limit {
                what: "batches under way on one link",
                limit: MAX_BATCHES,
            });
            return None;
        };
        Some(Arc::new(SubBatches {
            _permit: permit,
            batch,
            next: Mutex::new(Some((Operation::Read, Slicer::default()))),
        }))
    }
}

impl Default for BatchLimit {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_BATCHES)))
    }
}

/// What is left of a batch. Bytes that nobody has taken when it is dropped fail as never sent.
#[derive(Debug)]
pub struct SubBatches {
    _permit: OwnedSemaphorePermit,
    batch: InFlight,
    /// The reads go first and then the writes, so that sub-batches are long in any mix.
    next: Mutex<Option<(Operation, Slicer)>>,
}

impl SubBatches {
    /// The whole batch.
    pub fn batch(&self) -> &InFlight {
        &self.batch
    }

    /// The length of sub-batch that suits the batch's memory.
    pub fn usual_len(&self) -> usize {
        match self.batch.device() {
            Some(_) => CopyQueue::DEVICE_LIST_LEN,
            None => CopyQueue::HOST_LIST_LEN,
        }
    }

    /// Whether [`next`](Self::next) would give nothing.
    pub fn is_spent(&self) -> bool {
        self.seek(&mut self.next.lock()).is_none()
    }

    /// Cuts off up to `max_len` bytes that go the same way, unless the batch is cancelled.
    pub fn next(&self, max_len: usize) -> Option<SubBatch> {
        let (batch, mut next) = (&self.batch, self.next.lock());
        let (operation, slicer) = self.seek(&mut next)?;
        let (mut runs, mut len, mut slices) = (SmallVec::new(), 0, 0);
        while len < max_len
            && slices < SubBatch::MAX_RUNS
            && slicer.seek_operation(batch, operation)
            && let Some(run) = slicer.next_run(batch, max_len - len)
        {
            runs.push((len, run));
            (len, slices) = (len + run.len, slices + usize::from(run.slices));
        }
        Some(SubBatch {
            batch: batch.clone(),
            operation,
            runs,
            is_in_doubt: false,
        })
    }

    /// Fails what nobody has taken yet.
    pub fn abort(&self, error: Error) {
        self.next.lock().take();
        self.batch.fail_rest(error);
    }

    fn seek<'a>(
        &self,
        next: &'a mut Option<(Operation, Slicer)>,
    ) -> Option<(Operation, &'a mut Slicer)> {
        let (operation, slicer) = next.as_mut().filter(|_| !self.batch.is_cancelled())?;
        if *operation == Operation::Read && !slicer.seek_operation(&self.batch, Operation::Read) {
            (*operation, *slicer) = (Operation::Write, Slicer::default());
        }
        (slicer.seek_operation(&self.batch, *operation)).then_some((*operation, slicer))
    }
}

impl Drop for SubBatches {
    fn drop(&mut self) {
        self.batch.fail_rest(self.batch.interruption());
    }
}

/// Some runs of a batch, which it holds. Those that are not settled fail when it is dropped.
#[derive(Debug)]
pub struct SubBatch {
    batch: InFlight,
    operation: Operation,
    /// Each with its offset, were they laid end to end.
    runs: SmallVec<[(usize, Run); 2]>,
    is_in_doubt: bool,
}

impl SubBatch {
    /// The most runs in a sub-batch.
    pub const MAX_RUNS: usize = 4096;

    /// Which way the bytes go.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The runs that have not failed, in order.
    pub fn runs(&self) -> impl ExactSizeIterator<Item = &Run> {
        self.runs.iter().map(|(_, run)| run)
    }

    /// Says whether the peer could still act on the runs. A write that fails meanwhile has an
    /// unknown outcome.
    pub fn set_in_doubt(&mut self, is_in_doubt: bool) {
        self.is_in_doubt = is_in_doubt && self.operation == Operation::Write;
    }

    /// Fails each run that `check` refuses.
    pub fn screen(&mut self, mut check: impl FnMut(&Run) -> Result<()>) {
        self.runs.retain(|(_, run)| {
            let Err(error) = check(run) else {
                return true;
            };
            let error = match self.is_in_doubt {
                true => error.with_unknown_outcome(),
                false => error,
            };
            self.batch.fail(run.request, error);
            false
        });
    }

    /// Reports the runs as landed, or fails them.
    pub fn settle(&mut self, result: Result<()>) {
        self.screen(|_| result.clone());
        for (_, run) in mem::take(&mut self.runs) {
            self.batch.landed(run.request, run.len);
        }
    }

    /// The copies between the buffers and the peer's memory, where `there` says that each run is.
    ///
    /// # Safety
    ///
    /// The sub-batch must be held until the copies have ended, and each place must be as
    /// [`CopyList::push`] demands for the length of its run.
    pub unsafe fn copies<'a>(&self, mut there: impl FnMut(&Run) -> Place<'a>) -> CopyList {
        // SAFETY: the caller vouches for all that this needs.
        let mut list = unsafe { self.list(|_, run| there(run)) };
        list.bypass_cache();
        list
    }

    /// Readies `stage` for the peer: a write's runs are copied there, end to end. If that fails, so
    /// do the runs.
    ///
    /// If this future is dropped, both are held until the copies have ended.
    pub async fn fill_stage(self, stage: Buffer, queue: &CopyQueue) -> Result<(Self, Buffer)> {
        match self.operation {
            Operation::Write => self.copy(stage, queue).await,
            Operation::Read => Ok((self, stage)),
        }
    }

    /// Settles the sub-batch once the peer is done with `stage`. A read's runs are first copied
    /// from there, as [`fill_stage`](Self::fill_stage) copies a write's.
    pub async fn drain_stage(mut self, mut stage: Buffer, queue: &CopyQueue) -> Result<Buffer> {
        if self.operation == Operation::Read {
            (self, stage) = self.copy(stage, queue).await?;
        }
        self.settle(Ok(()));
        Ok(stage)
    }

    async fn copy(self, stage: Buffer, queue: &CopyQueue) -> Result<(Self, Buffer)> {
        let place = |offset: usize, run: &Run| {
            assert!(offset + run.len <= stage.len());
            Place::new(stage.region(), stage.addr() + offset as u64)
        };
        // SAFETY: the copy holds the sub-batch, and the buffer in which the places lie.
        let list = unsafe { self.list(place) };
        let ((mut sub_batch, stage), result) = queue.copy(list, (self, stage)).await?;
        sub_batch.screen(|_| result.clone());
        Ok((sub_batch, stage))
    }

    /// # Safety
    ///
    /// As for [`copies`](Self::copies).
    unsafe fn list<'a>(&self, mut there: impl FnMut(usize, &Run) -> Place<'a>) -> CopyList {
        let mut list = CopyList::default();
        for (offset, run) in &self.runs {
            let start = there(*offset, run);
            for slice in run.slices(&self.batch) {
                let here = Place::new(slice.region(&self.batch), slice.local);
                let (from, to) = (self.operation).ends(here, start.add(slice.remote - run.remote));
                // SAFETY: the buffers' owner has given them up while the sub-batch is held, and
                // the caller vouches for the other end.
                unsafe { list.push(from, to, slice.len) };
            }
        }
        list
    }
}

impl Drop for SubBatch {
    fn drop(&mut self) {
        let interruption = self.batch.interruption();
        self.screen(|_| Err(interruption.clone()));
    }
}
