//! The work that is posted on one queue pair.

use std::{collections::VecDeque, mem, sync::Arc, time::Instant};

use transport_core::{Error, Operation};

use super::{Cause, LaneId};
use crate::{
    plan::{CHAIN_SLICES, Job, Slice, Work},
    silence::Doubt,
    wire::MAX_QUEUE_PAIRS,
};

/// The work requests that a queue pair can hold.
pub(crate) const DEPTH: usize = 4 * CHAIN_SLICES;
/// The lower half of a work request's id is its queue's index, and then these bits.
const SEQUENCE_BITS: u32 = 32 - MAX_QUEUE_PAIRS.ilog2();

#[derive(Debug)]
pub(super) struct SendQueue {
    pub posted: Posted,
    /// What the ids of its work requests have in common.
    base_id: u64,
    sequence: u32,
    pub bytes: u64,
    is_probing: bool,
    pub is_proven: bool,
    /// The lane has stopped, and the last request posted has completed.
    is_flushed: bool,
    /// The last answer, or the post that ended an idle spell.
    pub heard: Instant,
    pub doubt: Option<Doubt>,
}

/// Slices that were posted on one queue pair and not confirmed.
#[derive(Debug, Default)]
pub(crate) struct Posted {
    chains: VecDeque<Chain>,
    /// The slices of all the chains, in order.
    slices: VecDeque<Slice>,
    /// The peer's NIC refused one, and so executes none after it.
    pub is_refused: bool,
}

#[derive(Debug)]
struct Chain {
    job: Arc<Job>,
    first_id: u64,
    last_id: u64,
    slices: usize,
    /// Some of its slices share a work request.
    is_merged: bool,
}

/// A chain that has landed. Dropping its job may end the batch.
#[derive(Debug)]
pub(crate) struct Landed {
    pub job: Arc<Job>,
    pub slices: usize,
    pub bytes: u64,
}

impl SendQueue {
    pub(super) fn new(lane: LaneId, index: usize, now: Instant) -> Self {
        Self {
            posted: Posted::default(),
            base_id: u64::from(lane.0) << 32 | (index as u64) << SEQUENCE_BITS,
            sequence: 0,
            bytes: 0,
            is_probing: false,
            is_proven: false,
            is_flushed: false,
            heard: now,
            doubt: None,
        }
    }

    /// Which of its lane's queues the work request `id` was posted on.
    pub(super) fn index_of(id: u64) -> usize {
        (id as u32 >> SEQUENCE_BITS) as usize
    }

    pub(super) fn slices(&self) -> usize {
        self.posted.slices.len()
    }

    pub(super) fn has_room(&self) -> bool {
        !self.is_probing && self.doubt.is_none() && self.slices() + CHAIN_SLICES <= DEPTH
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.is_probing || !self.posted.chains.is_empty()
    }

    pub(super) fn has_cancelled_work(&self) -> bool {
        let mut chains = self.posted.chains.iter();
        chains.any(|chain| chain.job.batch.is_cancelled())
    }

    /// Returns the id to post the probe under.
    pub(super) fn begin_probe(&mut self, now: Instant) -> u64 {
        (self.is_probing, self.heard) = (true, now);
        self.take_ids(1)
    }

    /// Keeps `slices`, which take `ids` ids, and returns the first of those.
    pub(super) fn push(
        &mut self,
        job: Arc<Job>,
        slices: &[Slice],
        ids: usize,
        is_merged: bool,
        now: Instant,
    ) -> u64 {
        if self.posted.chains.is_empty() {
            self.heard = now;
        }
        let first_id = self.take_ids(ids);
        self.bytes += slices.iter().map(|slice| slice.len as u64).sum::<u64>();
        self.posted.slices.extend(slices);
        self.posted.chains.push_back(Chain {
            job,
            first_id,
            last_id: first_id + ids as u64 - 1,
            slices: slices.len(),
            is_merged,
        });
        first_id
    }

    /// Takes the success of the work request `id`. A probe's lands nothing.
    pub(super) fn succeed(&mut self, id: u64, now: Instant) -> Result<Option<Landed>, Cause> {
        (self.heard, self.doubt) = (now, None);
        if mem::take(&mut self.is_probing) {
            self.is_proven = true;
            return Ok(None);
        }
        let Some(chain) = self.posted.chains.pop_front_if(|it| it.last_id == id) else {
            return Err(Cause::nic_error("the NIC reported work out of order"));
        };
        let mut bytes = 0;
        for slice in self.posted.slices.drain(..chain.slices) {
            bytes += slice.len as u64;
            chain.job.batch.landed(slice.request, slice.len);
        }
        self.bytes -= bytes;
        Ok(Some(Landed {
            job: chain.job,
            slices: chain.slices,
            bytes,
        }))
    }

    /// Earlier chains have reported their success by now, so a refused slice is in the first.
    pub(super) fn blame(&mut self, id: u64) -> Option<Cause> {
        let chain = self.posted.chains.front()?;
        self.posted.is_refused = (chain.first_id..=chain.last_id).contains(&id);
        self.posted.is_refused.then(|| match chain.is_merged {
            true => Cause::RefusedMerged,
            false => {
                let slice = self.posted.slices[(id - chain.first_id) as usize];
                Cause::Refused(chain.job.clone(), slice)
            }
        })
    }

    /// Takes a completion on a queue that will post no more.
    pub(super) fn note_flushed(&mut self, id: u64) {
        self.is_flushed |= (self.posted.chains.back()).is_some_and(|last| last.last_id == id);
    }

    /// Whether the NIC is done with the memory of every slice here.
    pub(super) fn has_let_go(&self) -> bool {
        self.is_flushed || self.posted.chains.is_empty()
    }

    /// The first of `count` consecutive ids. They wrap well before they reach the queue's index.
    fn take_ids(&mut self, count: usize) -> u64 {
        let first = self.base_id | u64::from(self.sequence);
        self.sequence = (self.sequence + count as u32) % (1 << (SEQUENCE_BITS - 1));
        first
    }
}

impl Posted {
    /// The caller takes over the duty to fence the writes.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Work> {
        self.chains.drain(..).map(|chain| Work {
            job: chain.job,
            slices: self.slices.drain(..chain.slices).collect(),
        })
    }
}

impl Drop for Posted {
    // Nobody will fence these writes, and their requests may already have failed plainly.
    fn drop(&mut self) {
        for mut work in self.drain() {
            let writes = work.split_off(|slice| slice.operation == Operation::Write);
            writes.fail(&Error::Closed.with_unknown_outcome());
        }
    }
}
