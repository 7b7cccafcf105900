//! A write on one host, which the donor pulls from the writer's staging buffers in sub-batches.

use std::ops::Range;

use super::{Engines, Piece, TRANSFER_TIMEOUT, TransferId};
use crate::world::{Event, Input, Node, World};
use crate::{Checked, Seen};

/// A channel's sub-batch on its way. The queue holds it, so it outlives its writer.
#[derive(Debug)]
pub(crate) struct SubBatch {
    transfer: TransferId,
    writer: Node,
    writers_incarnation: u32,
    offsets: Range<usize>,
    /// The bytes that the channel carries in all its sub-batches.
    share: Range<usize>,
    state: PullState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PullState {
    Sent,
    /// It has passed the donor's checks, and some of its bytes may have landed.
    Begun,
    Answered,
    /// The donor has refused it, or the connection has closed.
    Failed,
}

impl SubBatch {
    fn follows_another(&self) -> bool {
        self.offsets.start > self.share.start
    }

    fn rest(&self) -> Range<usize> {
        self.offsets.end..self.share.end
    }
}

impl World {
    /// Shares a write between two channels, or gives it all to one.
    pub(super) fn start_pull(&mut self, writer: Node, Piece(transfer, all): Piece) {
        let split = self.rng.usize(all.clone());
        for share in [all.start..split, split..all.end] {
            if !share.is_empty() {
                let sub_batch = SubBatch {
                    transfer,
                    writer,
                    writers_incarnation: self.process(writer).incarnation,
                    offsets: self.front_of(share.clone()),
                    share,
                    state: PullState::Sent,
                };
                self.pass_on(sub_batch, PullState::Sent);
            }
        }
        self.tell(writer, TRANSFER_TIMEOUT, Input::TransferEnded(transfer));
    }

    pub(crate) fn advance_pull(&mut self, sub_batch: SubBatch) -> Checked {
        self.trace(format_args!("{sub_batch:?}"));
        match sub_batch.state {
            PullState::Sent | PullState::Begun => return self.donor_pulls(sub_batch),
            PullState::Answered | PullState::Failed => self.writer_hears(sub_batch),
        }
        Ok(())
    }

    /// Ends the copies that have begun under a token that is now fenced, as a fence waits for them.
    pub(crate) fn await_pulls(&mut self, at: usize) -> Checked {
        for piece in std::mem::take(&mut self.engines[at].pulling) {
            if self.engines.is_fenced(piece.0) {
                self.coverage.count(Seen::FenceAwaitedPull);
                self.engines.copy(piece)?;
            } else {
                self.engines[at].pulling.push(piece);
            }
        }
        Ok(())
    }

    fn donor_pulls(&mut self, sub_batch: SubBatch) -> Checked {
        let donor = Node::Donor(self.engines.transfers[sub_batch.transfer].engine);
        let (has_begun, is_later) = (
            sub_batch.state == PullState::Begun,
            sub_batch.follows_another(),
        );
        let frozen_for = self.stalled_for(donor);
        if self.engines.has_lost_target(sub_batch.transfer) {
            self.coverage[Seen::DonorKilledMidTurn] += u64::from(has_begun);
            self.coverage[Seen::DonorKilledBetweenTurns] += u64::from(!has_begun && is_later);
            self.pass_on(sub_batch, PullState::Failed);
        } else if !frozen_for.is_zero() {
            self.coverage[Seen::DonorFrozenMidTurn] += u64::from(has_begun);
            self.coverage[Seen::DonorFrozenBetweenTurns] += u64::from(!has_begun && is_later);
            let delay = frozen_for + self.latency();
            self.after(delay, Event::Pull(sub_batch));
        } else {
            let (writer, transfer) = (sub_batch.writer, sub_batch.transfer);
            let state = match has_begun {
                false => self.begin_copy(&sub_batch)?,
                true => self.end_copy(&sub_batch)?,
            };
            self.pass_on(sub_batch, state);
            self.inject_fault_mid_copy(writer, transfer);
        }
        Ok(())
    }

    fn begin_copy(&mut self, sub_batch: &SubBatch) -> Checked<PullState> {
        let id = sub_batch.transfer;
        if self.engines.is_fenced(id) {
            self.coverage.count(Seen::PullFenced);
            return Ok(PullState::Failed);
        } else if !self.engines.is_lent(id) {
            return Ok(PullState::Failed);
        }
        let transfer = &self.engines.transfers[id];
        let (at, is_abandoned) = (transfer.engine, transfer.has_ended);
        let is_cut_off = !self.cut_for(sub_batch.writer, Node::Donor(at)).is_zero();
        let is_orphan = self.has_lost_writer(sub_batch);
        self.coverage.count(Seen::Pull);
        self.coverage[Seen::PullInPartition] += u64::from(is_cut_off);
        self.coverage[Seen::PullAfterAbandon] += u64::from(is_abandoned);
        self.coverage[Seen::PullAfterWriterDied] += u64::from(is_orphan);

        let Range { start, end } = sub_batch.offsets;
        let split = self.rng.usize(start..end);
        self.engines.copy(Piece(id, start..split))?;
        self.engines[at].pulling.push(Piece(id, split..end));
        Ok(PullState::Begun)
    }

    fn end_copy(&mut self, sub_batch: &SubBatch) -> Checked<PullState> {
        // A fence that waited for the copy has left nothing to do.
        if let Some(piece) = self.engines.take_remainder(sub_batch) {
            self.engines.copy(piece)?;
        }
        Ok(PullState::Answered)
    }

    fn writer_hears(&mut self, mut sub_batch: SubBatch) {
        let (writer, id, rest) = (sub_batch.writer, sub_batch.transfer, sub_batch.rest());
        let has_more = sub_batch.state == PullState::Answered && !rest.is_empty();
        let frozen_for = self.stalled_for(writer);
        if self.has_lost_writer(&sub_batch) {
            self.coverage[Seen::WriterKilledBetweenTurns] += u64::from(has_more);
            return;
        } else if !frozen_for.is_zero() {
            self.coverage[Seen::WriterFrozenBetweenTurns] += u64::from(has_more);
            let delay = frozen_for + self.latency();
            return self.after(delay, Event::Pull(sub_batch));
        }

        let transfer = &mut self.engines.transfers[id];
        if transfer.has_ended {
            return;
        }
        if sub_batch.state == PullState::Answered {
            transfer.outstanding -= sub_batch.offsets.len();
        }
        if has_more {
            sub_batch.offsets = self.front_of(rest);
            self.pass_on(sub_batch, PullState::Sent);
            self.inject_fault_mid_copy(writer, id);
        } else if sub_batch.state == PullState::Failed || transfer.has_landed() {
            self.report_end(writer, id);
        }
    }

    fn has_lost_writer(&mut self, sub_batch: &SubBatch) -> bool {
        self.process(sub_batch.writer).incarnation != sub_batch.writers_incarnation
    }

    /// No partition or loss touches a channel, but the thread that serves it may be slow to run.
    fn pass_on(&mut self, sub_batch: SubBatch, state: PullState) {
        let delay = match self.mishap(4) {
            true => self.a_while(),
            false => self.latency(),
        };
        self.after(delay, Event::Pull(SubBatch { state, ..sub_batch }));
    }
}

impl Engines {
    /// What a sub-batch that has begun still has to copy.
    fn take_remainder(&mut self, sub_batch: &SubBatch) -> Option<Piece> {
        let pulling = &mut self.engines[self.transfers[sub_batch.transfer].engine].pulling;
        let is_it = |it: &Piece| (it.0, it.1.end) == (sub_batch.transfer, sub_batch.offsets.end);
        Some(pulling.swap_remove(pulling.iter().position(is_it)?))
    }
}
