//! Copying one batch in place, where this process can reach the target's memory.

use std::{iter, ops::Range, sync::Arc};

use smallvec::SmallVec;
use tokio_util::task::task_tracker::TaskTrackerToken;
use transport_core::{
    Error, Result,
    copy::{CopyList, Place},
    provider::{Run, Turn, Turns},
};

use super::{Peer, mapping::Mapping};
use crate::target::{Permit, Target};

/// A region that the batch reads, and its mapping or why there is none.
pub(super) type Source = (Range<u64>, Result<Arc<Mapping>>);

/// How the target's memory is reached.
#[derive(Debug)]
pub(super) enum Reach {
    /// For reads, each of which lies in one of these.
    Mapped(SmallVec<[Source; 2]>),
    /// The target is this very transport.
    Own(Arc<Target>),
}

#[derive(Debug)]
pub(super) struct Job {
    pub(super) reach: Reach,
    pub(super) peer: Arc<Peer>,
    pub(super) turns: Arc<Turns>,
}

/// What a turn's copies hold.
type Hold = (Turn, Option<Permit>, TaskTrackerToken);

impl Job {
    /// A brief batch is copied here and now.
    pub(super) fn start(self) {
        let batch = self.turns.batch();
        if batch.len() <= CopyList::BRIEF_LEN && batch.device().is_none() {
            while let Some((list, hold)) = self.plan() {
                self.settle(hold, list.wait());
            }
            return;
        }
        let copiers = (batch.len() / self.turns.usual_len()).clamp(1, self.peer.copiers(batch));
        iter::repeat_n(Arc::new(self), copiers).for_each(Self::take_turn);
    }

    /// The next turn goes to the back of the queue, so that other batches get theirs.
    fn take_turn(self: Arc<Self>) {
        if let Some((list, hold)) = self.plan() {
            self.peer.queue.clone().submit(list, move |result| {
                self.settle(hold, result);
                self.take_turn();
            });
        }
    }

    fn plan(&self) -> Option<(CopyList, Hold)> {
        let running = self.peer.tasks.enter().ok()?;
        let mut turn = self.turns.next(self.turns.usual_len())?;
        let target = match &self.reach {
            Reach::Own(target) => target,
            Reach::Mapped(sources) => {
                turn.screen(|run| mapping_for(sources, run).map(drop));
                // SAFETY: the job holds the mappings and the turn until the copies have ended, and
                // no reference to a mapping exists.
                let list = unsafe { turn.copies(|run| place_in(sources, run)) };
                return Some((list, (turn, None, running)));
            }
        };

        let ranges = turn.runs().map(|run| (run.remote, run.len));
        let Some(permit) = (target.offers).admit(self.peer.token, turn.operation(), ranges) else {
            let fenced = self.peer.dialer.fenced();
            turn.settle(Err(fenced.clone()));
            self.turns.abort(fenced);
            return None;
        };
        // What was shared when the batch was sorted may be anything by now.
        let shared = || {
            permit
                .regions()
                .map(|it| it.filter(|it| it.shared_file().is_some()))
        };
        let list = {
            let (mut verdicts, mut regions) = (shared(), shared().flatten());
            turn.screen(|run| {
                verdicts
                    .next()
                    .flatten()
                    .map(drop)
                    .ok_or_else(|| run.out_of_range())
            });
            let place =
                |run: &Run| Place::new(regions.next().expect("it was screened"), run.remote);
            // SAFETY: the turn and the permit are held until the copies have ended. The buffers of
            // a region give out no reference that its access conflicts with.
            unsafe { turn.copies(place) }
        };
        Some((list, (turn, Some(permit), running)))
    }

    /// What was read from a mapping counts only if its lease is found to hold afterwards.
    fn settle(&self, (mut turn, ..): Hold, result: Result<()>) {
        if let Reach::Mapped(sources) = &self.reach {
            let mappings = sources.iter().flat_map(|(_, mapping)| mapping);
            // Not `any`: the screen goes by each lease's last check, so all must have one now.
            if mappings.filter(|it| it.lease().check().is_err()).count() > 0 {
                turn.screen(|run| mapping_for(sources, run).map(drop));
            }
        }
        turn.settle(result);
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
    lease.map_err(|lapse| mapping.explain(lapse, run))?;
    Ok(mapping)
}

fn place_in<'a>(sources: &'a [Source], run: &Run) -> Place<'a> {
    (source_of(sources, run).expect("it was screened")).place(run.remote)
}
