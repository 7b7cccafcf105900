//! Vectored socket calls on memory that Rust references must not be made to.
//!
//! The calls do not block, and the kernel has finished copying when they return. So it never holds
//! memory beyond the borrows here, except for what is [spliced](crate::splice).

use std::{
    io,
    marker::PhantomData,
    mem,
    os::fd::AsRawFd,
    ptr,
    task::{Context, Poll, ready},
};

use smallvec::SmallVec;
use tokio::{io::Interest, net::TcpStream};
use transport_core::{
    Operation, Region,
    provider::{InFlight, Slice},
};

/// How many bytes a task moves before it lets the others on its thread run.
pub(crate) const POLL_BUDGET: usize = 1 << 20;

/// Half the kernel's limit.
const MAX_VECTORS: usize = 512;
/// Listing much more than a socket buffer holds is wasted work.
const MAX_LEN: usize = 2 << 20;

/// A range of host memory that stays valid for `'a`, and to which no `&mut` exists meanwhile.
///
/// With `WRITABLE`, no `&` exists either.
#[derive(Debug)]
pub(crate) struct Lent<'a, const WRITABLE: bool> {
    addr: usize,
    len: usize,
    _borrow: PhantomData<&'a ()>,
}

pub(crate) type Source<'a> = Lent<'a, false>;
pub(crate) type Sink<'a> = Lent<'a, true>;

impl<'a, const WRITABLE: bool> Lent<'a, WRITABLE> {
    /// Part of a buffer of a request in flight. Its owner has given the buffer up, and this crate
    /// makes no reference to its bytes.
    pub(crate) fn of_slice(batch: &'a InFlight, slice: &Slice) -> Self {
        let buffer = &batch.request(slice.request).buffers()[slice.buffer];
        let (addr, len) = (slice.local, slice.len);
        assert!(addr >= buffer.addr() && addr + len as u64 <= buffer.addr() + buffer.len() as u64);
        Self::within(buffer.region(), addr, len)
    }

    /// Part of a region that is open to peers. Its buffers give out no reference that the access
    /// would conflict with.
    pub(crate) fn of_region(region: &'a Region, addr: u64, len: usize) -> Self {
        let operation = if WRITABLE {
            Operation::Write
        } else {
            Operation::Read
        };
        assert!(region.contains(addr, len as u64) && region.access().allows(operation));
        Self::within(region, addr, len)
    }

    fn within(region: &'a Region, addr: u64, len: usize) -> Self {
        assert!(region.device().is_none(), "a socket moves only host bytes");
        if WRITABLE {
            // No more than about a call can fill, since a frame may be very long.
            region.prepare(addr, len.min(2 * MAX_LEN));
        }
        Self::new(addr as usize, len)
    }

    fn new(addr: usize, len: usize) -> Self {
        Self {
            addr,
            len,
            _borrow: PhantomData,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.addr)
    }
}

impl Source<'_> {
    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.resize(start + self.len, 0);
        // SAFETY: the range is valid for reads, and no `&mut` to it exists, `bytes` included.
        unsafe { ptr::copy_nonoverlapping(self.pointer(), bytes[start..].as_mut_ptr(), self.len) };
    }
}

impl Sink<'_> {
    pub(crate) fn copy_from(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: the range is valid for writes, and no reference to it exists, `bytes` included.
        // The region's owner may be copying the range too. It then races with the peer, as it would
        // with the kernel or a NIC, and gets a mix of bytes, all of them valid.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.pointer(), self.len) };
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::new(bytes.as_ptr().expose_provenance(), bytes.len())
    }
}

impl<'a> From<&'a mut [u8]> for Sink<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::new(bytes.as_mut_ptr().expose_provenance(), bytes.len())
    }
}

/// The ranges of one call.
pub(crate) struct Vectors<'a, const WRITABLE: bool> {
    list: SmallVec<[libc::iovec; MAX_VECTORS]>,
    skip: usize,
    len: usize,
    _borrow: PhantomData<&'a ()>,
}

pub(crate) type Gather<'a> = Vectors<'a, false>;
pub(crate) type Scatter<'a> = Vectors<'a, true>;

impl<'a, const WRITABLE: bool> Vectors<'a, WRITABLE> {
    /// An empty list that leaves out the first `skip` bytes pushed, which an earlier call moved.
    pub(crate) fn skipping(skip: usize) -> Self {
        Self {
            list: SmallVec::new(),
            skip,
            len: 0,
            _borrow: PhantomData,
        }
    }

    /// Once the list has all the vectors that it can take, the rest is left for the next call.
    pub(crate) fn push(&mut self, lent: impl Into<Lent<'a, WRITABLE>>) {
        let lent = lent.into();
        let skipped = self.skip.min(lent.len);
        let len = lent.len - skipped;
        self.skip -= skipped;
        if len > 0 && self.list.len() < MAX_VECTORS {
            self.len += len;
            self.list.push(libc::iovec {
                iov_base: lent.pointer().wrapping_add(skipped).cast(),
                iov_len: len,
            });
        }
    }

    /// Pushes each of `ranges`, as far as the list has vectors for them.
    pub(crate) fn extend(&mut self, mut ranges: impl Iterator<Item = Lent<'a, WRITABLE>>) {
        while self.list.len() < MAX_VECTORS
            && let Some(lent) = ranges.next()
        {
            self.push(lent);
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.list.len() == MAX_VECTORS || self.len >= MAX_LEN
    }

    /// Makes the call, and returns how many bytes it moved, or `None` if the socket was not ready.
    fn call(
        &mut self,
        stream: &TcpStream,
        interest: Interest,
        syscall: impl FnOnce(&mut libc::msghdr) -> isize,
    ) -> io::Result<Option<usize>> {
        // SAFETY: all zeroes is a valid `msghdr`, with no address and no control data.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        message.msg_iov = self.list.as_mut_ptr();
        message.msg_iovlen = self.list.len() as _;

        let mut moved = None;
        let result = stream.try_io(interest, || {
            let len =
                usize::try_from(syscall(&mut message)).map_err(|_| io::Error::last_os_error())?;
            moved = Some(len);
            // A short count means the socket is spent. Saying so now saves the call that would.
            match len > 0 && len < self.len.min(MAX_LEN) {
                true => Err(io::ErrorKind::WouldBlock.into()),
                false => Ok(()),
            }
        });
        match result {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(moved),
        }
    }
}

impl Gather<'_> {
    /// Sends some of what `fill` lists, after the first `skip` bytes of it. It may move nothing,
    /// and is then to be polled again.
    pub(crate) fn poll_send(
        stream: &TcpStream,
        cx: &mut Context<'_>,
        skip: usize,
        fill: impl FnOnce(&mut Self),
    ) -> Poll<io::Result<usize>> {
        ready!(stream.poll_write_ready(cx))?;
        let mut vectors = Self::skipping(skip);
        fill(&mut vectors);
        // SAFETY: each vector is part of a `Source`, which is valid for reads during the call.
        let moved = vectors.call(stream, Interest::WRITABLE, |message| unsafe {
            libc::sendmsg(stream.as_raw_fd(), message, libc::MSG_NOSIGNAL)
        })?;
        Poll::Ready(Ok(moved.unwrap_or(0)))
    }

    /// Puts references to as many of the pages as fit into `pipe`, and returns their length.
    pub(crate) fn splice_into(&self, pipe: &impl AsRawFd) -> io::Result<usize> {
        let (list, flags) = (&self.list, libc::SPLICE_F_NONBLOCK);
        // SAFETY: each vector is part of a `Source`, which is valid during the call. Later the
        // kernel only reads the pages, through references of its own that outlast an unmapping.
        let len = unsafe { libc::vmsplice(pipe.as_raw_fd(), list.as_ptr(), list.len(), flags) };
        usize::try_from(len).map_err(|_| io::Error::last_os_error())
    }
}

impl Scatter<'_> {
    /// Receives into what `fill` lists, as [`Gather::poll_send`] sends. The end of the stream is an
    /// error.
    pub(crate) fn poll_receive(
        stream: &TcpStream,
        cx: &mut Context<'_>,
        skip: usize,
        fill: impl FnOnce(&mut Self),
    ) -> Poll<io::Result<usize>> {
        ready!(stream.poll_read_ready(cx))?;
        let mut vectors = Self::skipping(skip);
        fill(&mut vectors);
        // SAFETY: each vector is part of a `Sink`, which is valid for writes during the call.
        let moved = vectors.call(stream, Interest::READABLE, |message| unsafe {
            libc::recvmsg(stream.as_raw_fd(), message, 0)
        })?;
        Poll::Ready(match moved {
            Some(0) => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the connection was closed",
            )),
            _ => Ok(moved.unwrap_or(0)),
        })
    }
}
