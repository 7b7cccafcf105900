//! Copying one batch, in short turns that any number of tasks take.

use std::{iter, num::NonZero, ops::Range, sync::Arc};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::OwnedSemaphorePermit;
use transport_core::{
    Result,
    provider::{InFlight, Slice, Slicer},
};

use super::mapping::Mapping;
use crate::tasks::Tasks;

/// How many bytes a task copies before it lets the others on its thread run.
const TURN_LEN: usize = 1 << 20;
/// What a shorter slice counts for in a turn.
const MIN_SLICE_COST: usize = 256;

/// A region that the batch reads, and its mapping or why there is none.
pub(super) type Source = (Range<u64>, Result<Arc<Mapping>>);

#[derive(Debug)]
pub(super) struct Job {
    sources: SmallVec<[Source; 2]>,
    _place: OwnedSemaphorePermit,
    batch: InFlight,
    /// Where the next turn starts.
    next: Mutex<Slicer>,
}

impl Job {
    /// Every pending span of `batch` must lie in one of `sources`.
    pub(super) fn new(
        batch: InFlight,
        sources: SmallVec<[Source; 2]>,
        place: OwnedSemaphorePermit,
    ) -> Self {
        Self {
            sources,
            _place: place,
            batch,
            next: Mutex::default(),
        }
    }

    pub(super) fn run_here(self) {
        while self.take_turn() {}
    }

    pub(super) fn spawn(self, copiers: NonZero<usize>, tasks: &Tasks) {
        let copiers = (self.batch.len() / TURN_LEN).clamp(1, copiers.get());
        for job in iter::repeat_n(Arc::new(self), copiers) {
            tasks.spawn(async move {
                while job.take_turn() {
                    tokio::task::yield_now().await;
                }
            });
        }
    }

    /// Returns whether another turn is wanted.
    fn take_turn(&self) -> bool {
        let start = {
            let mut next = self.next.lock();
            let start = *next;
            self.turn(&mut next).for_each(drop);
            start
        };
        for slice in self.turn(&mut { start }) {
            match self.mapping_for(&slice) {
                Ok(mapping) => {
                    mapping.copy(&self.batch, &slice);
                    self.batch.landed(slice.request, slice.len);
                }
                Err(error) => self.batch.fail(slice.request, error),
            }
        }

        let mappings = self.sources.iter().flat_map(|(_, mapping)| mapping);
        if mappings.filter(|it| it.lease().check().is_err()).count() > 0 {
            for slice in self.turn(&mut { start }) {
                if let Err(error) = self.mapping_for(&slice) {
                    self.batch.fail(slice.request, error);
                }
            }
        }
        !self.batch.is_cancelled() && self.next.lock().peek(&self.batch).is_some()
    }

    /// Cuts off the slices of one turn.
    fn turn(&self, slicer: &mut Slicer) -> impl Iterator<Item = Slice> {
        let mut left = TURN_LEN;
        iter::from_fn(move || {
            let slice = slicer.next(&self.batch, NonZero::new(left)?.get())?;
            left = left.saturating_sub(slice.len.max(MIN_SLICE_COST));
            Some(slice)
        })
    }

    fn mapping_for(&self, slice: &Slice) -> Result<&Mapping> {
        let source = self.sources.iter().find(|it| it.0.contains(&slice.remote));
        let (_, mapping) = source.expect("the sources were taken from the batch");
        let mapping = mapping.as_deref().map_err(Clone::clone)?;
        let lease = mapping.lease().as_last_checked();
        lease.map_err(|lapse| mapping.explain(lapse, slice))?;
        Ok(mapping)
    }
}
