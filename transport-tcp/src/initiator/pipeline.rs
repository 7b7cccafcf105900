use std::{collections::VecDeque, mem};

use transport_core::Error;

use super::{
    frame::{Frame, MAX_FRAME_LEN},
    stripe::StripeCursor,
};
use crate::{
    vectored::{Gather, Scatter},
    wire::{ACCEPTED, REFUSED, Version},
};

/// The most that is on the wire at once. It covers a 0.5 ms round trip at 100 Gb/s.
const WINDOW_LEN: usize = 8 << 20;
const WINDOW_FRAMES: usize = 1024;

/// The work of one connection, and how far each direction of the stream has come. It does no I/O.
#[derive(Debug)]
pub(super) struct Pipeline {
    version: Version,
    /// Whether runs that are neighbours in the peer share a frame. That ends if it refuses such a
    /// frame, as it does one that crosses from a region into the next.
    merges: bool,
    cursors: VecDeque<StripeCursor>,
    /// In the order of the wire. The front is the next to be answered.
    frames: VecDeque<Frame>,
    framed_len: usize,
    /// Starts again from one after a refusal: each costs a resend of all that was behind it.
    window_frames: usize,
    /// How many frames have been sent whole, and how many bytes of the next.
    sent: (usize, usize),
    /// How many bytes of the front frame's reply have come.
    received: usize,
    has_progressed: bool,
}

/// A reply after which the connection cannot go on.
#[derive(Debug)]
pub(super) enum ReplyError {
    /// The peer refused a range, and has read nothing behind it.
    Refused,
    Garbled(&'static str),
}

impl Pipeline {
    pub(super) fn new(version: Version, merges: bool) -> Self {
        Self {
            version,
            merges,
            cursors: VecDeque::new(),
            frames: VecDeque::new(),
            framed_len: 0,
            window_frames: WINDOW_FRAMES,
            sent: (0, 0),
            received: 0,
            has_progressed: false,
        }
    }

    pub(super) fn push(&mut self, cursor: StripeCursor) {
        // The deadline runs from when there is work.
        self.has_progressed |= self.is_idle();
        self.cursors.push_back(cursor);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.frames.is_empty() && self.cursors.is_empty()
    }

    /// Whether the oldest frame has advanced since the last call. Sending later ones does not
    /// count: a frozen peer's socket buffer takes a trickle of headers for hours.
    pub(super) fn take_progress(&mut self) -> bool {
        mem::take(&mut self.has_progressed)
    }

    /// Fills the window from each stripe in turn, and returns whether there is something to send.
    pub(super) fn has_output(&mut self) -> bool {
        while self.has_room()
            && let Some(mut cursor) = self.cursors.pop_front()
        {
            let (quantum_end, earlier) = (self.framed_len + MAX_FRAME_LEN, self.frames.len());
            while self.has_room()
                && self.framed_len < quantum_end
                && let Some(run) = cursor.next(quantum_end - self.framed_len)
            {
                self.framed_len += run.len;
                let may_merge = self.merges && self.frames.len() > earlier;
                if !(may_merge && self.frames.back_mut().is_some_and(|last| last.merge(run))) {
                    let frame = Frame::new(cursor.stripe.clone(), run, self.version);
                    self.frames.push_back(frame);
                }
            }
            if !cursor.is_spent() {
                self.cursors.push_back(cursor);
            }
        }
        self.sent.0 < self.frames.len().min(self.window_frames)
    }

    /// How many bytes of what [`gather`](Self::gather) lists were sent already.
    pub(super) fn sent_len(&self) -> usize {
        self.sent.1
    }

    pub(super) fn gather<'a>(&'a self, vectors: &mut Gather<'a>) {
        let mut unsent = self
            .frames
            .iter()
            .take(self.window_frames)
            .skip(self.sent.0);
        while !vectors.is_full()
            && let Some(frame) = unsent.next()
        {
            frame.gather(vectors);
        }
    }

    pub(super) fn handle_sent(&mut self, len: usize) {
        self.has_progressed |= len > 0 && self.sent.0 == 0;
        self.sent.1 += len;
        while let Some(frame) = self.frames.get(self.sent.0)
            && let Some(rest) = self.sent.1.checked_sub(frame.request_len())
        {
            self.sent = (self.sent.0 + 1, rest);
        }
    }

    /// How many bytes of what [`scatter`](Self::scatter) lists were received already.
    pub(super) fn received_len(&self) -> usize {
        self.received
    }

    /// Lists the replies that are due, and then `stray`. That notices a close, and makes the count
    /// of a call that takes the last reply short, which spares the call that would find no more.
    pub(super) fn scatter<'a>(&'a mut self, vectors: &mut Scatter<'a>, stray: &'a mut [u8; 1]) {
        let started = self.started();
        let mut due = self.frames.range_mut(..started);
        while !vectors.is_full()
            && let Some(frame) = due.next()
        {
            frame.scatter(vectors);
        }
        if !vectors.is_full() {
            vectors.push(&mut stray[..]);
        }
    }

    /// Returns how many frames the bytes completed.
    pub(super) fn handle_received(&mut self, len: usize) -> Result<usize, ReplyError> {
        let unanswered = self.frames.len();
        self.has_progressed |= len > 0;
        self.received += len;
        while self.received > 0 {
            let Some(front) = self.frames.front().filter(|_| self.started() > 0) else {
                return Err(ReplyError::Garbled("it sent bytes that nobody asked for"));
            };
            match front.status(self.received) {
                None | Some(ACCEPTED) => {}
                Some(REFUSED) => return Err(self.refuse_front()),
                Some(_) => return Err(ReplyError::Garbled("a reply has no valid status")),
            }
            let Some(rest) = self.received.checked_sub(front.reply_len()) else {
                break;
            };
            let Some(sent) = self.sent.0.checked_sub(1) else {
                return Err(ReplyError::Garbled("it answered a request before its end"));
            };
            (self.received, self.sent.0) = (rest, sent);
            self.window_frames = WINDOW_FRAMES.min(self.window_frames + 1);
            if let Some(frame) = self.frames.pop_front() {
                self.framed_len -= frame.len();
                frame.land();
            }
        }
        Ok(unanswered - self.frames.len())
    }

    /// Starts again from the oldest unanswered frame, for a new connection. The old one must be
    /// unable to land anything, or [`fail_writes_in_doubt`](Self::fail_writes_in_doubt) come first.
    pub(super) fn rewind(&mut self) {
        (self.sent, self.received) = ((0, 0), 0);
        self.retain(|_, frame| frame.batch().is_some());
    }

    /// Fails the writes that were sent and not answered, for a peer that offers no fence.
    pub(super) fn fail_writes_in_doubt(&mut self, error: &Error) {
        let started = self.started();
        self.retain(|index, frame| {
            let is_lost = index < started && frame.is_write();
            if is_lost {
                frame.fail(error, true);
            }
            !is_lost
        });
        self.rewind();
    }

    /// Lets go of the batches that were cancelled.
    pub(super) fn drop_cancelled(&mut self) {
        self.cursors.retain(|cursor| {
            let batch = &cursor.stripe.batch;
            let is_cancelled = batch.is_cancelled();
            if is_cancelled {
                batch.fail_rest(Error::Cancelled);
            }
            !is_cancelled
        });
        let (started, sent) = (self.started(), self.sent.0);
        self.retain(|index, frame| {
            if !frame.batch().is_some_and(|batch| batch.is_cancelled()) {
                return true;
            }
            let is_on_the_wire = index < started;
            frame.fail(&Error::Cancelled, is_on_the_wire);
            if is_on_the_wire {
                frame.orphan(index < sent);
            }
            is_on_the_wire
        });
    }

    /// Fails all work. The connection, if any, must not be used again.
    pub(super) fn fail_all(&mut self, error: &Error) {
        let started = self.started();
        for (index, frame) in self.frames.drain(..).enumerate() {
            frame.fail(error, index < started);
        }
        for cursor in self.cursors.drain(..) {
            cursor.stripe.batch.fail_rest(error.clone());
        }
        self.rewind();
    }

    /// How many frames have any byte on the wire.
    fn started(&self) -> usize {
        self.sent.0 + usize::from(self.sent.1 > 0)
    }

    fn has_room(&self) -> bool {
        self.frames.len() < self.window_frames && self.framed_len < WINDOW_LEN
    }

    /// Fails the request of the front frame, and drops the rest of that request. The runs of a merged
    /// frame are tried one by one instead.
    fn refuse_front(&mut self) -> ReplyError {
        let is_in_question = self.frames.front().is_some_and(Frame::is_merged);
        let is_wanted = self.frames.front().is_some_and(|it| it.batch().is_some());
        self.frames = self.frames.drain(..).flat_map(Frame::split).collect();
        self.merges &= !is_in_question;
        if is_wanted
            && !is_in_question
            && let Some(front) = self.frames.pop_front()
        {
            let run = front.first_run();
            front.fail(&run.out_of_range(), false);
            if let Some(batch) = front.batch() {
                self.retain(|_, frame| {
                    frame.first_run().request != run.request
                        || !frame.batch().is_some_and(|other| other.is_same(batch))
                });
                for cursor in &mut self.cursors {
                    if cursor.stripe.batch.is_same(batch) {
                        cursor.skip(run.request);
                    }
                }
            }
        }
        self.window_frames = 1;
        self.rewind();
        ReplyError::Refused
    }

    fn retain(&mut self, mut keep: impl FnMut(usize, &mut Frame) -> bool) {
        let mut indices = 0..;
        self.frames
            .retain_mut(|frame| indices.next().is_some_and(|index| keep(index, frame)));
        self.framed_len = self.frames.iter().map(Frame::len).sum();
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.fail_all(&Error::Closed);
    }
}
