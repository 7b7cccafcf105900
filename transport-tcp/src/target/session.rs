use std::{
    future::poll_fn,
    io, mem,
    ops::Range,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    net::TcpStream,
    time::{self, Interval, MissedTickBehavior},
};
use transport_core::Operation;

use super::{
    fenceable::FenceableConnection,
    offers::{OfferedRange, Offers},
    replies::{Replies, gather},
    staged::Staged,
};
use crate::{
    splice::{Pipe, Pipes},
    vectored::{Gather, POLL_BUDGET, Scatter, Sink},
    wire::{ACCEPTED, HEADER_LEN, Header, REFUSED, Version},
};

const INBOX_LEN: usize = 128 << 10;
/// From this length on, writes are received straight into their destination, at one call each.
/// Shorter ones come many to a call and are copied from the inbox, which costs less than the calls.
const MIN_DIRECT_LEN: usize = 32 << 10;

/// What the sessions of one target have in common.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) offers: Offers,
    pub(super) pipes: Pipes,
    pub(super) stall_limit: Duration,
}

/// Serves the frames of one connection, in order.
pub(super) struct Session<'a> {
    stream: TcpStream,
    /// It has the next bytes of the replies, for as long as it is here.
    pipe: Option<Pipe<'a>>,
    shared: &'a Shared,
    inbox: Box<[u8]>,
    unparsed: Range<usize>,
    /// How much to take into the inbox in one call.
    lookahead: usize,
    /// What is still to come of the current write.
    write: Option<(OfferedRange, Version)>,
    /// What has been received for devices, and has yet to land.
    staged: Staged,
    replies: Replies,
    /// After a refusal or the end of the stream, only the replies are left to send.
    is_closing: bool,
    /// Ticks only in the middle of a frame. An idle connection stays for as long as its peer likes.
    stall_check: Interval,
    has_progressed: bool,
}

impl<'a> Session<'a> {
    /// `prefix` is what was already read from `stream`.
    pub(super) fn new(
        stream: TcpStream,
        shared: &'a Shared,
        fenceable: Option<Arc<FenceableConnection>>,
        prefix: &[u8],
    ) -> Self {
        let mut inbox = vec![0; INBOX_LEN].into_boxed_slice();
        inbox[..prefix.len()].copy_from_slice(prefix);
        let mut stall_check = time::interval(shared.stall_limit);
        stall_check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            stream,
            pipe: None,
            shared,
            inbox,
            unparsed: 0..prefix.len(),
            lookahead: HEADER_LEN,
            write: None,
            staged: Staged::new(Operation::Write, fenceable.clone()),
            replies: Replies::new(fenceable),
            is_closing: false,
            stall_check,
            has_progressed: true,
        }
    }

    pub(super) async fn run(mut self) -> io::Result<()> {
        let mut revocations = self.shared.offers.revocations();
        while !self.is_finished() {
            tokio::select! {
                biased;
                _ = revocations.changed() => if self.holds_revoked() {
                    return Err(io::Error::other("it held on to a region that was unregistered"));
                },
                polled = poll_fn(|cx| self.poll_io(cx)) => {
                    polled?;
                    tokio::task::yield_now().await;
                }
            }
        }
        te_net::close_gently(&mut self.stream).await
    }

    /// Moves bytes both ways, and is ready once other tasks should have the thread.
    fn poll_io(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut moved = 0;
        while moved < POLL_BUDGET && !self.is_finished() {
            // Taking in all there is before replying lets one call carry many replies.
            while moved < POLL_BUDGET
                && let Poll::Ready(len) = self.poll_receive(cx)?
            {
                moved += len;
            }
            if moved < POLL_BUDGET {
                // Nothing more comes for now, so no stage is held for the peer's sake.
                self.staged.flush();
                let was_idle = self.staged.is_idle();
                if self.poll_landed(cx)?.is_ready() && !was_idle {
                    continue;
                }
            }
            match self.poll_send(cx)? {
                Poll::Ready(len) => moved += len,
                Poll::Pending if moved >= POLL_BUDGET || self.is_finished() => break,
                Poll::Pending => {
                    self.has_progressed |= moved > 0;
                    return self.poll_stall(cx).map(Err);
                }
            }
        }
        self.has_progressed = true;
        Poll::Ready(Ok(()))
    }

    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        while self.write.is_some() || !self.unparsed.is_empty() || !self.replies.is_empty() {
            ready!(self.stall_check.poll_tick(cx));
            if !mem::take(&mut self.has_progressed) {
                let reason = "it stopped in the middle of a frame";
                return Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, reason));
            }
        }
        Poll::Pending
    }

    /// Is ready once the stage is not being copied.
    fn poll_landed(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if ready!(self.staged.poll_copied(cx))?.is_some() {
            self.replies.release();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.poll_parse(cx))?;
        if self.is_closing || self.replies.is_full() {
            return Poll::Pending;
        }
        // At most part of a header is left over.
        self.inbox.copy_within(self.unparsed.clone(), 0);
        self.unparsed = 0..self.unparsed.len();

        ready!(self.stream.poll_read_ready(cx))?;
        let write = self.write.as_ref().map(|(offered, _)| offered);
        let sink = write.map(|it| sink(it, it.len, &mut self.staged));
        let (sink, room) = (
            sink.transpose()?,
            &mut self.inbox[self.unparsed.end..self.lookahead],
        );
        let sink_len = sink.as_ref().map_or(0, Sink::len);
        let received = Scatter::poll_receive(&self.stream, cx, 0, move |vectors| {
            sink.into_iter().for_each(|sink| vectors.push(sink));
            vectors.push(room);
        });
        let len = match ready!(received) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                (self.is_closing, self.write) = (true, None);
                0
            }
            received => received?,
        };
        self.advance_write(len.min(sink_len));
        self.unparsed.end += len.saturating_sub(sink_len);
        Poll::Ready(Ok(len))
    }

    fn poll_parse(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.poll_landed(cx))?;
            let unparsed = &self.inbox[self.unparsed.clone()];
            if self.is_closing || self.replies.is_full() || unparsed.is_empty() {
                break;
            } else if let Some((offered, _)) = &self.write {
                let sink = sink(offered, offered.len.min(unparsed.len()), &mut self.staged)?;
                let len = sink.len();
                sink.copy_from(&unparsed[..len]);
                self.unparsed.start += len;
                self.advance_write(len);
            } else if let Some(header) = unparsed.first_chunk().map(Header::decode) {
                self.unparsed.start += HEADER_LEN;
                self.handle_header(header);
            } else {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }

    fn handle_header(&mut self, header: Header) {
        let Some(offered) = self.shared.offers.find(&header) else {
            self.is_closing = true;
            return self.reply(header.version, &REFUSED, None);
        };
        self.lookahead = match header.operation {
            Operation::Write if offered.len >= MIN_DIRECT_LEN => HEADER_LEN,
            _ => INBOX_LEN,
        };
        match header.operation {
            Operation::Read => self.reply(header.version, &ACCEPTED, Some(offered)),
            Operation::Write => self.write = Some((offered, header.version)),
        }
    }

    /// Counts `len` bytes of the current write as being in its [`sink`].
    fn advance_write(&mut self, len: usize) {
        let Some((offered, version)) = self.write.as_mut().filter(|_| len > 0) else {
            return;
        };
        if offered.offer.region.device().is_some() {
            self.staged.push(&offered.offer, offered.addr, len);
        }
        offered.advance(len);
        if offered.len == 0 {
            let version = *version;
            self.write = None;
            self.reply(version, &ACCEPTED, None);
        }
    }

    fn reply(&mut self, version: Version, status: &'static [u8], body: Option<OfferedRange>) {
        let status = if version == Version::V2 { status } else { &[] };
        self.replies.push(status, body, !self.staged.is_idle());
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.replies.poll_due(cx))?;
        let (replies, skip) = (&self.replies, self.replies.sent_len());
        if self.pipe.is_none() && replies.is_worth_splicing() {
            self.pipe = self.shared.pipes.borrow();
        }
        let sent = match &mut self.pipe {
            Some(pipe) => pipe.poll_send(&self.stream, cx, skip, |vectors| {
                gather(replies.spliceable(), vectors)
            }),
            None => Gather::poll_send(&self.stream, cx, skip, |it| gather(replies.due(), it)),
        };
        self.pipe.take_if(|pipe| pipe.is_empty());
        let len = ready!(sent)?;
        self.replies.handle_sent(len);
        Poll::Ready(Ok(len))
    }

    fn is_finished(&self) -> bool {
        self.is_closing && self.replies.is_empty() && self.staged.is_idle()
    }

    fn holds_revoked(&self) -> bool {
        let write = self.write.iter().map(|(offered, _)| offered);
        let mut offered_ranges = self.replies.offered_ranges().chain(write);
        self.staged.holds_revoked() || offered_ranges.any(|offered| offered.offer.is_revoked())
    }
}

/// Where the first `len` bytes of a write go, or as many of them as a stage has room for.
fn sink<'a>(write: &'a OfferedRange, len: usize, staged: &'a mut Staged) -> io::Result<Sink<'a>> {
    let Some(queue) = write.offer.region.queue() else {
        return Ok(write.lend(len));
    };
    let spare = staged.spare(queue)?;
    let len = len.min(spare.len());
    Ok(Sink::from(&mut spare[..len]))
}
