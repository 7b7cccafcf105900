//! What a session has yet to send, in order.

use std::{
    collections::VecDeque,
    io, mem,
    ops::Range,
    sync::Arc,
    task::{Context, Poll, ready},
};

use transport_core::{
    Operation,
    copy::{DeviceQueue, Stage},
};

use super::{fenceable::FenceableConnection, offers::OfferedRange, staged::Staged};
use crate::vectored::Gather;

/// From this mean length of replies on, a reference to each page costs less than a copy.
const MIN_SPLICED_LEN: usize = 32 << 10;
/// The replies that the mean is taken over.
const SAMPLED_REPLIES: usize = 16;
/// Past this many unsent replies the session stops reading.
const MAX_REPLIES: usize = 4096;

pub(super) struct Replies {
    queue: VecDeque<Reply>,
    /// How many bytes of the front reply have been sent.
    sent: usize,
    /// How many replies at the back wait for writes that have not landed.
    held: usize,
    staged: Staged,
}

pub(super) struct Reply {
    status: &'static [u8],
    body: Body,
}

enum Body {
    None,
    Offered(OfferedRange),
    Staged(Arc<Stage>, Range<usize>),
}

impl Replies {
    pub(super) fn new(fenceable: Option<Arc<FenceableConnection>>) -> Self {
        Self {
            queue: VecDeque::new(),
            sent: 0,
            held: 0,
            staged: Staged::new(Operation::Read, fenceable),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.queue.len() >= MAX_REPLIES
    }

    /// Adds a reply. One that `is_held` waits for [`release`](Self::release).
    pub(super) fn push(
        &mut self,
        status: &'static [u8],
        body: Option<OfferedRange>,
        is_held: bool,
    ) {
        let body = body.map_or(Body::None, Body::Offered);
        let reply = Reply { status, body };
        if reply.len() > 0 {
            self.queue.push_back(reply);
            self.held += usize::from(is_held);
        }
    }

    pub(super) fn release(&mut self) {
        self.held = 0;
    }

    /// The ranges that are yet to be read.
    pub(super) fn offered_ranges(&self) -> impl Iterator<Item = &OfferedRange> {
        self.queue.iter().filter_map(Reply::offered)
    }

    /// Is ready once some reply is [due](Self::due). With none to send, it is not woken.
    pub(super) fn poll_due(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.staged.is_idle() {
            self.stage_front()?;
        }
        if let Some(stage) = ready!(self.staged.poll_copied(cx))? {
            self.serve_from(Arc::new(stage));
        }
        match self.due().next() {
            Some(_) => Poll::Ready(Ok(())),
            None => Poll::Pending,
        }
    }

    /// The replies at the front that a socket can take as they are.
    pub(super) fn due(&self) -> impl Iterator<Item = &Reply> {
        let released = self.queue.range(..self.queue.len() - self.held);
        released.take_while(|reply| reply.on_device().is_none())
    }

    /// Those of the replies that are due whose pages the kernel may keep.
    pub(super) fn spliceable(&self) -> impl Iterator<Item = &Reply> {
        let is_public = |it: &OfferedRange| it.offer.region.is_public();
        (self.due()).take_while(move |reply| reply.offered().is_some_and(is_public))
    }

    /// Goes by several replies, lest one short one have the long ones behind it copied.
    pub(super) fn is_worth_splicing(&self) -> bool {
        let sample = self.spliceable().take(SAMPLED_REPLIES);
        let (count, len) = sample.fold((0, 0), |(count, len), it| (count + 1, len + it.len()));
        count > 0 && len >= count * MIN_SPLICED_LEN
    }

    /// How many bytes of what is due were sent already.
    pub(super) fn sent_len(&self) -> usize {
        self.sent
    }

    pub(super) fn handle_sent(&mut self, len: usize) {
        self.sent += len;
        while let Some(reply) = self.queue.pop_front_if(|reply| reply.len() <= self.sent) {
            self.sent -= reply.len();
        }
    }

    /// Starts copying the bodies at the front that are on devices, as far as a stage holds them.
    fn stage_front(&mut self) -> io::Result<()> {
        let released = self.queue.range(..self.queue.len() - self.held);
        for (offered, queue) in released.map_while(Reply::on_device) {
            match self.staged.spare(queue)?.len().min(offered.len) {
                0 => break,
                len => self.staged.push(&offered.offer, offered.addr, len),
            }
        }
        self.staged.flush();
        Ok(())
    }

    /// Puts `stage` in place of those bodies. The rest of one that did not fit follows it.
    fn serve_from(&mut self, stage: Arc<Stage>) {
        let (mut index, mut start) = (0, 0);
        while start < stage.bytes().len() {
            let body = &mut self.queue[index].body;
            let Body::Offered(mut offered) = mem::replace(body, Body::None) else {
                unreachable!("the front of the queue has waited for the stage");
            };
            let len = offered.len.min(stage.bytes().len() - start);
            *body = Body::Staged(stage.clone(), start..start + len);
            (index, start) = (index + 1, start + len);
            offered.advance(len);
            if offered.len > 0 {
                let (status, body) = (&[], Body::Offered(offered));
                self.queue.insert(index, Reply { status, body });
            }
        }
    }
}

impl Reply {
    fn len(&self) -> usize {
        let body = match &self.body {
            Body::None => 0,
            Body::Offered(offered) => offered.len,
            Body::Staged(_, range) => range.len(),
        };
        self.status.len() + body
    }

    fn offered(&self) -> Option<&OfferedRange> {
        match &self.body {
            Body::Offered(offered) => Some(offered),
            Body::None | Body::Staged(..) => None,
        }
    }

    fn on_device(&self) -> Option<(&OfferedRange, &'static DeviceQueue)> {
        let offered = self.offered()?;
        Some((offered, offered.offer.region.queue()?))
    }
}

pub(super) fn gather<'a>(mut replies: impl Iterator<Item = &'a Reply>, vectors: &mut Gather<'a>) {
    while !vectors.is_full()
        && let Some(reply) = replies.next()
    {
        vectors.push(reply.status);
        match &reply.body {
            Body::None => {}
            Body::Offered(offered) => vectors.push(offered.lend(offered.len)),
            Body::Staged(stage, range) => vectors.push(&stage.bytes()[range.clone()]),
        }
    }
}
