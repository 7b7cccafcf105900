use std::{
    collections::VecDeque,
    io,
    task::{Context, Poll, ready},
};

use tokio::net::TcpStream;
use transport_core::Error;

use super::{Direction, Parcel};
use crate::vectored::{Gather, Part};

/// One to send while the device fills the other. It is also all that a stalled peer can hold.
const MAX_PARCELS: usize = 2;

/// The sending half of a connection. It copies ahead of the socket, headers and all.
#[derive(Debug, Default)]
pub(crate) struct Outbound {
    parcels: VecDeque<Parcel>,
    /// How many bytes of the front parcel have been sent.
    sent: usize,
}

#[derive(Debug)]
pub(crate) enum SendError {
    Socket(io::Error),
    /// The stream cannot go on without the bytes.
    Copy(Error),
}

impl Outbound {
    pub(crate) fn is_idle(&self) -> bool {
        self.parcels.is_empty()
    }

    /// Sends some of what `fill` lists, after the first `skip` bytes of it. It may move nothing,
    /// and is then to be polled again.
    ///
    /// From call to call, what is listed and unsent may only grow at its end. To change it
    /// otherwise, start again with a new `Outbound`.
    pub(crate) fn poll_send<'a>(
        &mut self,
        stream: &TcpStream,
        cx: &mut Context<'_>,
        skip: usize,
        fill: impl Fn(&mut Gather<'a>),
    ) -> Poll<Result<usize, SendError>> {
        ready!(stream.poll_write_ready(cx)).map_err(SendError::Socket)?;
        while self.parcels.len() < MAX_PARCELS {
            let packed = self.parcels.iter().map(Parcel::len).sum::<usize>() - self.sent;
            let mut vectors = Gather::skipping(skip + packed);
            fill(&mut vectors);
            match vectors.first_on_device() {
                Some(range) => {
                    let parcel = Parcel::new(Direction::FromDevice, range);
                    self.parcels.push_back(pack(parcel, &mut vectors));
                }
                None if packed > 0 => break,
                None => return Poll::Ready(vectors.send(stream).map_err(SendError::Socket)),
            }
        }

        for parcel in self.parcels.iter_mut().skip(1) {
            parcel.watch(cx);
        }
        let front = &mut self.parcels[0];
        ready!(front.poll_done(cx)).map_err(SendError::Copy)?;
        let len = {
            let mut vectors = Gather::skipping(self.sent);
            vectors.push(front.contents());
            vectors.send(stream).map_err(SendError::Socket)?
        };
        self.sent += len;
        if self.sent == front.len() {
            self.parcels.pop_front();
            self.sent = 0;
        }
        Poll::Ready(Ok(len))
    }
}

/// Fills `parcel` from the start of `vectors`, up to the first range on another device.
fn pack(mut parcel: Parcel, vectors: &mut Gather<'_>) -> Parcel {
    for part in vectors.drain() {
        let wanted = part.len();
        let packed = match part {
            Part::Host(source) => {
                let len = source.copy_to(parcel.spare());
                parcel.add_host(len);
                len
            }
            Part::Device(range) => {
                let len = parcel.room_for(&range);
                if len > 0 {
                    parcel.add_device(range, len);
                }
                len
            }
        };
        if packed < wanted {
            break;
        }
    }
    parcel.start();
    parcel
}
