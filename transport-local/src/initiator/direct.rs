//! Copying one batch in place, where this process can reach the target's memory.

use std::{iter, ops::Range, sync::Arc};

use smallvec::SmallVec;
use tokio_util::task::task_tracker::TaskTrackerToken;
use transport_core::{
    Error, Region, Result,
    copy::{CopyList, Place},
    provider::{Run, SubBatch, SubBatches},
};

use super::{mapping::Mapping, peer::Peer};
use crate::target::{Permit, Target};

/// A region that the batch reads, and its mapping or why there is none.
pub(super) type Source = (Range<u64>, Result<Arc<Mapping>>);

/// How the target's memory is reached.
#[derive(Debug)]
pub(super) enum TargetMemory {
    /// For reads, each of which lies in one of these.
    Mapped(SmallVec<[Source; 2]>),
    /// The target is this very transport.
    Own(Arc<Target>),
}

#[derive(Debug)]
pub(super) struct DirectCopy {
    pub(super) memory: TargetMemory,
    pub(super) peer: Arc<Peer>,
    pub(super) work: Arc<SubBatches>,
}

/// What a sub-batch's copies hold.
type Retained = (SubBatch, Option<Permit>, TaskTrackerToken);

impl DirectCopy {
    /// A brief batch is copied here and now.
    pub(super) fn start(self) {
        let batch = self.work.batch();
        if batch.len() <= CopyList::BRIEF_LEN && batch.device().is_none() {
            while let Some((list, retained)) = self.plan() {
                self.settle(retained, list.wait());
            }
            return;
        }
        let copiers = (batch.len() / self.work.usual_len()).clamp(1, self.peer.copiers(batch));
        iter::repeat_n(Arc::new(self), copiers).for_each(Self::carry_next);
    }

    /// The next sub-batch goes to the back of the queue, so that other batches get theirs.
    fn carry_next(self: Arc<Self>) {
        if let Some((list, retained)) = self.plan() {
            self.peer.queue.clone().submit(list, move |result| {
                self.settle(retained, result);
                self.carry_next();
            });
        }
    }

    fn plan(&self) -> Option<(CopyList, Retained)> {
        let running = self.peer.tasks.enter().ok()?;
        let mut sub_batch = self.work.next(self.work.usual_len())?;
        let target = match &self.memory {
            TargetMemory::Own(target) => target,
            TargetMemory::Mapped(sources) => {
                sub_batch.screen(|run| mapping_for(sources, run).map(drop));
                // SAFETY: this holds the mappings and the sub-batch until the copies have ended,
                // and no reference to a mapping exists.
                let list = unsafe { sub_batch.copies(|run| place_in(sources, run)) };
                return Some((list, (sub_batch, None, running)));
            }
        };

        let ranges = sub_batch.runs().map(|run| (run.remote, run.len));
        let Some(permit) = (target.offers).admit(self.peer.token, sub_batch.operation(), ranges)
        else {
            let fenced = self.peer.dialer.fenced();
            sub_batch.settle(Err(fenced.clone()));
            self.work.abort(fenced);
            return None;
        };
        // What was shared when the batch was sorted may be anything by now.
        let is_shared = |region: &&Region| region.shared_file().is_some();
        let shared = || permit.regions().map(|it| it.filter(is_shared));
        let list = {
            let (mut checked, mut regions) = (shared(), shared().flatten());
            sub_batch.screen(|run| match checked.next().flatten() {
                Some(_) => Ok(()),
                None => Err(run.out_of_range()),
            });
            let place =
                |run: &Run| Place::new(regions.next().expect("it was screened"), run.remote);
            // SAFETY: the sub-batch and the permit are held until the copies have ended. The
            // buffers of a region give out no reference that its access conflicts with.
            unsafe { sub_batch.copies(place) }
        };
        Some((list, (sub_batch, Some(permit), running)))
    }

    /// What was read from a mapping counts only if its lease is found to hold afterwards.
    fn settle(&self, (mut sub_batch, ..): Retained, result: Result<()>) {
        if let TargetMemory::Mapped(sources) = &self.memory {
            let mappings = sources.iter().flat_map(|(_, mapping)| mapping);
            // Not `any`: `screen` goes by each lease's last check, so all must have one now.
            if mappings.filter(|it| it.lease().check().is_err()).count() > 0 {
                sub_batch.screen(|run| mapping_for(sources, run).map(drop));
            }
        }
        sub_batch.settle(result);
    }
}

fn source_of<'a>(sources: &'a [Source], run: &Run) -> Result<&'a Mapping, &'a Error> {
    let source = sources.iter().find(|it| it.0.contains(&run.remote));
    let (_, mapping) = source.expect("the sources were taken from the batch");
    mapping.as_deref()
}

fn mapping_for<'a>(sources: &'a [Source], run: &Run) -> Result<&'a Mapping> {
    let mapping = source_of(sources, run).map_err(Error::clone)?;
    let lease = mapping.lease().as_last_checked();
    lease.map_err(|end| mapping.explain(end, run))?;
    Ok(mapping)
}

fn place_in<'a>(sources: &'a [Source], run: &Run) -> Place<'a> {
    (source_of(sources, run).expect("it was screened")).place(run.remote)
}
