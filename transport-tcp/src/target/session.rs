use std::{
    collections::VecDeque,
    future::poll_fn,
    io, mem,
    ops::Range,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::{
    net::TcpStream,
    time::{self, Interval, MissedTickBehavior},
};
use tracing::warn;
use transport_core::{Error, Operation};

use super::{Target, offers::Offer};
use crate::{
    splice::Pipe,
    staging::{Inbound, Mark, Outbound, SendError},
    vectored::{Gather, Part, TURN_LEN},
    wire::{ACCEPTED, HEADER_LEN, Header, REFUSED, Version},
};

const INBOX_LEN: usize = 128 << 10;
/// From this length on, writes are received straight into their destination, at one call each.
/// Shorter ones come many to a call and are copied from the inbox, which costs less than the calls.
const MIN_DIRECT_LEN: usize = 16 << 10;
/// From this length on, a reference to each page costs less than a copy.
const MIN_SPLICED_LEN: usize = 16 << 10;
/// Past this many unsent replies the session stops reading.
const MAX_REPLIES: usize = 4096;

/// Serves the frames of one connection, in order.
pub(super) struct Session<'a> {
    stream: TcpStream,
    inbound: Inbound,
    outbound: Outbound,
    /// It has the next bytes of the replies, for as long as it is here.
    pipe: Option<Pipe<'a>>,
    target: &'a Target,
    inbox: Box<[u8]>,
    unparsed: Range<usize>,
    /// How much to take into the inbox in one call.
    lookahead: usize,
    /// What is still to come of the current write.
    write: Option<(Extent, Version)>,
    replies: VecDeque<Reply>,
    /// How many bytes of the front reply have been sent.
    sent: usize,
    /// After a refusal or the end of the stream, only the replies are left to send.
    is_closing: bool,
    /// Ticks only in the middle of a frame. An idle connection stays for as long as its peer likes.
    stall_check: Interval,
    has_progressed: bool,
}

/// A checked range of an offered region.
struct Extent {
    offer: Arc<Offer>,
    addr: u64,
    len: usize,
}

struct Reply {
    status: &'static [u8],
    body: Option<Extent>,
    /// It waits until the writes up to here have landed.
    after: Mark,
}

impl<'a> Session<'a> {
    /// `prefix` is what was already read from `stream`.
    pub(super) fn new(stream: TcpStream, target: &'a Target, prefix: &[u8]) -> Self {
        let mut inbox = vec![0; INBOX_LEN].into_boxed_slice();
        inbox[..prefix.len()].copy_from_slice(prefix);
        let mut stall_check = time::interval(target.stall_limit);
        stall_check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            stream,
            inbound: Inbound::default(),
            outbound: Outbound::default(),
            pipe: None,
            target,
            inbox,
            unparsed: 0..prefix.len(),
            lookahead: HEADER_LEN,
            write: None,
            replies: VecDeque::new(),
            sent: 0,
            is_closing: false,
            stall_check,
            has_progressed: true,
        }
    }

    pub(super) async fn run(mut self) -> io::Result<()> {
        let mut revocations = self.target.offers.revocations();
        while !self.is_finished() {
            tokio::select! {
                biased;
                _ = revocations.changed() => if self.holds_revoked() {
                    return Err(io::Error::other("it held on to a region that was unregistered"));
                },
                turn = poll_fn(|cx| self.poll_turn(cx)) => {
                    turn?;
                    tokio::task::yield_now().await;
                }
            }
        }
        te_net::close_gently(&mut self.stream).await
    }

    /// Moves bytes both ways, and is ready once other tasks should have the thread.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut moved = 0;
        while moved < TURN_LEN && !self.is_finished() {
            // Taking in all there is before replying lets one call carry many replies.
            while moved < TURN_LEN
                && let Poll::Ready(len) = self.poll_receive(cx)?
            {
                moved += len;
            }
            self.inbound.settle(cx);
            match self.poll_send(cx)? {
                Poll::Ready(len) => moved += len,
                Poll::Pending if moved >= TURN_LEN || self.is_finished() => break,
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

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.poll_parse(cx));
        if self.is_closing || self.replies.len() >= MAX_REPLIES {
            return Poll::Pending;
        }
        // At most part of a header is left over.
        self.inbox.copy_within(self.unparsed.clone(), 0);
        self.unparsed = 0..self.unparsed.len();

        let (write, room) = (
            &self.write,
            &mut self.inbox[self.unparsed.end..self.lookahead],
        );
        let received = self
            .inbound
            .poll_receive(&self.stream, cx, 0, move |vectors| {
                if let Some((extent, _)) = write {
                    vectors.push(extent.lend(extent.len));
                }
                vectors.push(room);
            });
        let len = match ready!(received) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                (self.is_closing, self.write) = (true, None);
                0
            }
            received => received?,
        };
        self.unparsed.end += len - self.advance_write(len);
        Poll::Ready(Ok(len))
    }

    fn poll_parse(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while !self.is_closing && self.replies.len() < MAX_REPLIES {
            let unparsed = &self.inbox[self.unparsed.clone()];
            if let Some((extent, _)) = &self.write {
                let mut len = extent.len.min(unparsed.len());
                if len == 0 {
                    break;
                }
                match extent.lend::<true>(len) {
                    Part::Host(sink) => sink.copy_from(&unparsed[..len]),
                    Part::Device(range) => {
                        len = ready!(self.inbound.poll_copy(cx, range, unparsed))
                    }
                }
                self.unparsed.start += self.advance_write(len);
            } else if let Some(header) = unparsed.first_chunk().map(Header::decode) {
                self.unparsed.start += HEADER_LEN;
                self.handle_header(header);
            } else {
                break;
            }
        }
        Poll::Ready(())
    }

    fn handle_header(&mut self, header: Header) {
        let Some(offer) = self.target.offers.find(&header) else {
            self.is_closing = true;
            return self.reply(header.version, &REFUSED, None);
        };
        // It fits a region, and so a `usize`.
        let (addr, len) = (header.addr, header.len as usize);
        let extent = Extent { offer, addr, len };
        self.lookahead = match header.operation {
            Operation::Write if len >= MIN_DIRECT_LEN => HEADER_LEN,
            _ => INBOX_LEN,
        };
        match header.operation {
            Operation::Read => self.reply(header.version, &ACCEPTED, Some(extent)),
            Operation::Write => self.write = Some((extent, header.version)),
        }
    }

    /// Counts up to `len` bytes as landed by the current write, and returns how many it took.
    fn advance_write(&mut self, len: usize) -> usize {
        let Some((extent, version)) = &mut self.write else {
            return 0;
        };
        let (taken, version) = (len.min(extent.len), *version);
        extent.addr += taken as u64;
        extent.len -= taken;
        if extent.len == 0 {
            self.write = None;
            self.reply(version, &ACCEPTED, None);
        }
        taken
    }

    fn reply(&mut self, version: Version, status: &'static [u8], body: Option<Extent>) {
        let status = if version == Version::V2 { status } else { &[] };
        let after = self.inbound.received();
        let reply = Reply {
            status,
            body,
            after,
        };
        if reply.len() > 0 {
            self.replies.push_back(reply);
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let landed = self.inbound.landed().map_err(copy_failed)?;
        let due = || {
            self.replies
                .iter()
                .take_while(|reply| reply.after <= landed)
        };
        let Some(next) = due().next() else {
            return Poll::Pending;
        };
        if self.pipe.is_none() && next.is_spliced() && self.outbound.is_idle() {
            self.pipe = self.target.pipes.borrow();
        }
        let sent = match &mut self.pipe {
            Some(pipe) => pipe.poll_send(&self.stream, cx, self.sent, |vectors| {
                gather(due().take_while(|reply| reply.is_spliced()), vectors)
            }),
            None => self
                .outbound
                .poll_send(&self.stream, cx, self.sent, |vectors| {
                    gather(due(), vectors)
                })
                .map_err(|error| match error {
                    SendError::Socket(cause) => cause,
                    SendError::Copy(error) => copy_failed(error),
                }),
        };
        self.pipe.take_if(|pipe| pipe.is_empty());
        let len = ready!(sent)?;
        self.sent += len;
        while let Some(reply) = self.replies.pop_front_if(|reply| reply.len() <= self.sent) {
            self.sent -= reply.len();
        }
        Poll::Ready(Ok(len))
    }

    fn is_finished(&self) -> bool {
        self.is_closing && self.replies.is_empty() && self.inbound.is_idle()
    }

    fn holds_revoked(&self) -> bool {
        let reads = self.replies.iter().filter_map(|reply| reply.body.as_ref());
        let mut extents = reads.chain(self.write.iter().map(|(extent, _)| extent));
        extents.any(|extent| extent.offer.is_revoked())
    }
}

impl Extent {
    /// The first `len` bytes.
    fn lend<const WRITABLE: bool>(&self, len: usize) -> Part<'_, WRITABLE> {
        Part::of_region(&self.offer.region, self.addr, len, || self.offer.clone())
    }
}

impl Reply {
    fn len(&self) -> usize {
        self.status.len() + self.body.as_ref().map_or(0, |body| body.len)
    }

    fn is_spliced(&self) -> bool {
        let qualifies =
            |body: &Extent| body.len >= MIN_SPLICED_LEN && body.offer.region.is_public();
        self.body.as_ref().is_some_and(qualifies)
    }
}

fn gather<'a>(mut replies: impl Iterator<Item = &'a Reply>, vectors: &mut Gather<'a>) {
    while !vectors.is_full()
        && let Some(reply) = replies.next()
    {
        vectors.push(reply.status);
        if let Some(body) = &reply.body {
            vectors.push(body.lend(body.len));
        }
    }
}

/// The protocol has no reply for this, so the connection ends with the frame unanswered.
fn copy_failed(error: Error) -> io::Error {
    warn!(%error, "cannot serve a peer from device memory");
    io::Error::other(error)
}
