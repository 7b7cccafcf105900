use std::{
    collections::VecDeque,
    io, mem,
    task::{Context, Poll, ready},
};

use tokio::net::TcpStream;
use transport_core::Error;

use super::{DeviceRange, Direction, Parcel};
use crate::vectored::{Part, Scatter};

/// With this many on their way to a device, the connection stops reading.
const MAX_PARCELS: usize = 4;

/// The receiving half of a connection.
///
/// Bytes for a device count as received before they have landed. Call [`settle`](Self::settle)
/// before waiting for anything: then no parcel is ever held for the peer's sake.
#[derive(Debug, Default)]
pub(crate) struct Inbound {
    filling: Option<Parcel>,
    copying: VecDeque<Parcel>,
    /// How many parcels have been copied.
    ended: u64,
    failure: Option<Error>,
}

/// A point in what a connection has received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mark(u64);

impl Inbound {
    /// Receives into what `fill` lists, after the first `skip` bytes of it. It may move nothing,
    /// and is then to be polled again. The end of the stream is an error.
    pub(crate) fn poll_receive<'a>(
        &mut self,
        stream: &TcpStream,
        cx: &mut Context<'_>,
        skip: usize,
        fill: impl FnOnce(&mut Scatter<'a>),
    ) -> Poll<io::Result<usize>> {
        ready!(stream.poll_read_ready(cx))?;
        let mut vectors = Scatter::skipping(skip);
        fill(&mut vectors);
        Poll::Ready(match vectors.first_on_device() {
            Some(range) => receive(ready!(self.poll_parcel(cx, range)), stream, &mut vectors),
            None => vectors.receive(stream),
        })
    }

    /// Takes some of `bytes` for the start of `range`, and returns how many.
    pub(crate) fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        range: DeviceRange,
        bytes: &[u8],
    ) -> Poll<usize> {
        let parcel = ready!(self.poll_parcel(cx, &range));
        let len = parcel.room_for(&range);
        parcel.spare()[..len].copy_from_slice(&bytes[..len]);
        parcel.add_device(range, len);
        Poll::Ready(len)
    }

    /// Sends what was received on its way, and has the task woken as it lands.
    pub(crate) fn settle(&mut self, cx: &mut Context<'_>) {
        self.flush();
        while let Some(front) = self.copying.front_mut()
            && let Poll::Ready(result) = front.poll_done(cx)
        {
            self.failure = self.failure.take().or(result.err());
            self.copying.pop_front();
            self.ended += 1;
        }
        for parcel in self.copying.iter_mut().skip(1) {
            parcel.watch(cx);
        }
    }

    /// The end of what has been received.
    pub(crate) fn received(&self) -> Mark {
        let filling = self.filling.iter().filter(|parcel| parcel.len() > 0);
        Mark(self.ended + (self.copying.len() + filling.count()) as u64)
    }

    /// The end of what has landed, unless a copy has failed.
    pub(crate) fn landed(&self) -> Result<Mark, Error> {
        self.failure.clone().map_or(Ok(Mark(self.ended)), Err)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.received() == Mark(self.ended)
    }

    /// A parcel with room for some of `range`.
    fn poll_parcel(&mut self, cx: &mut Context<'_>, range: &DeviceRange) -> Poll<&mut Parcel> {
        let has_room = |parcel: &Parcel| parcel.room_for(range) > 0;
        if !self.filling.as_ref().is_some_and(has_room) {
            self.settle(cx);
            if self.copying.len() >= MAX_PARCELS {
                return Poll::Pending;
            }
        }
        let new = || Parcel::new(Direction::ToDevice, range);
        Poll::Ready(self.filling.get_or_insert_with(new))
    }

    fn flush(&mut self) {
        if let Some(mut parcel) = self.filling.take().filter(|parcel| parcel.len() > 0) {
            parcel.start();
            self.copying.push_back(parcel);
        }
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        // These bytes count as received, so they have to land or fail.
        self.flush();
    }
}

/// Makes one call, with the spare room of `parcel` in place of the device's ranges.
fn receive(parcel: &mut Parcel, stream: &TcpStream, parts: &mut Scatter<'_>) -> io::Result<usize> {
    let location = parcel.location();
    let mut spare = parcel.spare();
    let (mut vectors, mut staged, mut listed) = (Scatter::skipping(0), Vec::new(), 0);
    for part in parts.drain() {
        let len = part.len();
        match part {
            Part::Host(sink) => vectors.push(sink),
            Part::Device(range) if range.region.location() == location && !spare.is_empty() => {
                let fitting = len.min(spare.len());
                let (room, rest) = mem::take(&mut spare).split_at_mut(fitting);
                spare = rest;
                vectors.push(room);
                staged.push((listed, range));
                if fitting < len {
                    break;
                }
            }
            Part::Device(_) => break,
        }
        listed += len;
    }
    let received = vectors.receive(stream)?;
    drop(vectors);
    for (start, range) in staged.into_iter().filter(|(start, _)| *start < received) {
        let len = range.len.min(received - start);
        parcel.add_device(range, len);
    }
    Ok(received)
}
