//! A write on one host, which the donor pulls from the writer's staging buffers turn by turn.

use std::ops::Range;

use super::{Engines, Piece, TRANSFER_TIMEOUT, TransferId};
use crate::world::{Event, Input, Node, World};
use crate::{Checked, Seen};

/// A channel's turn on its way. The queue holds it, so it outlives its writer.
#[derive(Debug)]
pub(crate) struct Turn {
    transfer: TransferId,
    writer: Node,
    writers_incarnation: u32,
    offsets: Range<usize>,
    /// The bytes that the channel carries in all its turns.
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

impl Turn {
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
                let turn = Turn {
                    transfer,
                    writer,
                    writers_incarnation: self.process(writer).incarnation,
                    offsets: self.front_of(share.clone()),
                    share,
                    state: PullState::Sent,
                };
                self.pass_on(turn, PullState::Sent);
            }
        }
        self.tell(writer, TRANSFER_TIMEOUT, Input::TransferEnded(transfer));
    }

    pub(crate) fn advance_pull(&mut self, turn: Turn) -> Checked {
        self.trace(format_args!("{turn:?}"));
        match turn.state {
            PullState::Sent | PullState::Begun => return self.donor_pulls(turn),
            PullState::Answered | PullState::Failed => self.writer_hears(turn),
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

    fn donor_pulls(&mut self, turn: Turn) -> Checked {
        let donor = Node::Donor(self.engines.transfers[turn.transfer].engine);
        let (has_begun, is_later) = (turn.state == PullState::Begun, turn.follows_another());
        let frozen_for = self.stalled_for(donor);
        if self.engines.has_lost_target(turn.transfer) {
            self.coverage[Seen::DonorKilledMidTurn] += u64::from(has_begun);
            self.coverage[Seen::DonorKilledBetweenTurns] += u64::from(!has_begun && is_later);
            self.pass_on(turn, PullState::Failed);
        } else if !frozen_for.is_zero() {
            self.coverage[Seen::DonorFrozenMidTurn] += u64::from(has_begun);
            self.coverage[Seen::DonorFrozenBetweenTurns] += u64::from(!has_begun && is_later);
            let delay = frozen_for + self.latency();
            self.after(delay, Event::Pull(turn));
        } else {
            let (writer, transfer) = (turn.writer, turn.transfer);
            let state = match has_begun {
                false => self.begin_copy(&turn)?,
                true => self.end_copy(&turn)?,
            };
            self.pass_on(turn, state);
            self.inject_fault_mid_copy(writer, transfer);
        }
        Ok(())
    }

    fn begin_copy(&mut self, turn: &Turn) -> Checked<PullState> {
        let id = turn.transfer;
        if self.engines.is_fenced(id) {
            self.coverage.count(Seen::PullFenced);
            return Ok(PullState::Failed);
        } else if !self.engines.is_lent(id) {
            return Ok(PullState::Failed);
        }
        let transfer = &self.engines.transfers[id];
        let (at, is_abandoned) = (transfer.engine, transfer.has_ended);
        let is_cut_off = !self.cut_for(turn.writer, Node::Donor(at)).is_zero();
        let is_orphan = self.has_lost_writer(turn);
        self.coverage.count(Seen::Pull);
        self.coverage[Seen::PullInPartition] += u64::from(is_cut_off);
        self.coverage[Seen::PullAfterAbandon] += u64::from(is_abandoned);
        self.coverage[Seen::PullAfterWriterDied] += u64::from(is_orphan);

        let Range { start, end } = turn.offsets;
        let split = self.rng.usize(start..end);
        self.engines.copy(Piece(id, start..split))?;
        self.engines[at].pulling.push(Piece(id, split..end));
        Ok(PullState::Begun)
    }

    fn end_copy(&mut self, turn: &Turn) -> Checked<PullState> {
        // A fence that waited for the copy has left nothing to do.
        if let Some(piece) = self.engines.take_remainder(turn) {
            self.engines.copy(piece)?;
        }
        Ok(PullState::Answered)
    }

    fn writer_hears(&mut self, mut turn: Turn) {
        let (writer, id, rest) = (turn.writer, turn.transfer, turn.rest());
        let has_more = turn.state == PullState::Answered && !rest.is_empty();
        let frozen_for = self.stalled_for(writer);
        if self.has_lost_writer(&turn) {
            self.coverage[Seen::WriterKilledBetweenTurns] += u64::from(has_more);
            return;
        } else if !frozen_for.is_zero() {
            self.coverage[Seen::WriterFrozenBetweenTurns] += u64::from(has_more);
            let delay = frozen_for + self.latency();
            return self.after(delay, Event::Pull(turn));
        }

        let transfer = &mut self.engines.transfers[id];
        if transfer.has_ended {
            return;
        }
        if turn.state == PullState::Answered {
            transfer.outstanding -= turn.offsets.len();
        }
        if has_more {
            turn.offsets = self.front_of(rest);
            self.pass_on(turn, PullState::Sent);
            self.inject_fault_mid_copy(writer, id);
        } else if turn.state == PullState::Failed || transfer.has_landed() {
            self.report_end(writer, id);
        }
    }

    fn has_lost_writer(&mut self, turn: &Turn) -> bool {
        self.process(turn.writer).incarnation != turn.writers_incarnation
    }

    /// No partition or loss touches a channel, but the thread that serves it may be slow to run.
    fn pass_on(&mut self, turn: Turn, state: PullState) {
        let delay = match self.mishap(4) {
            true => self.a_while(),
            false => self.latency(),
        };
        self.after(delay, Event::Pull(Turn { state, ..turn }));
    }
}

impl Engines {
    /// What a turn that has begun still has to copy.
    fn take_remainder(&mut self, turn: &Turn) -> Option<Piece> {
        let pulling = &mut self.engines[self.transfers[turn.transfer].engine].pulling;
        let is_it = |it: &Piece| (it.0, it.1.end) == (turn.transfer, turn.offsets.end);
        Some(pulling.swap_remove(pulling.iter().position(is_it)?))
    }
}
