//! Vectored socket calls on memory that Rust references must not be made to.
//!
//! The calls do not block, and the kernel has finished copying when they return. So it never holds
//! memory beyond the borrows here, except for what is [spliced](crate::splice).

use std::{io, iter, marker::PhantomData, mem, os::fd::AsRawFd, ptr};

use smallvec::SmallVec;
use tokio::{io::Interest, net::TcpStream};
use transport_core::{Operation, Region, Request};

use crate::staging::{Claim, DeviceRange};

/// How many bytes a task moves before it lets the others on its thread run.
pub(crate) const TURN_LEN: usize = 1 << 20;

/// Half the kernel's limit.
const MAX_VECTORS: usize = 512;
/// The most vectors that one frame takes.
const FRAME_VECTORS: usize = 3;
/// Listing much more than a socket buffer holds is wasted work.
const MAX_LEN: usize = 2 << 20;

/// Some memory that is to be sent from, or with `WRITABLE` received into.
#[derive(Debug)]
pub(crate) enum Part<'a, const WRITABLE: bool> {
    Host(Lent<'a, WRITABLE>),
    Device(DeviceRange),
}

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

impl<'a, const WRITABLE: bool> Part<'a, WRITABLE> {
    /// Part of the buffer of a request in flight. Its owner has given the buffer up, and this crate
    /// makes no reference to its bytes.
    pub(crate) fn of_request<C: Claim>(
        request: &'a Request,
        addr: u64,
        len: usize,
        claim: impl FnOnce() -> C,
    ) -> Self {
        let buffer = request.buffer();
        assert!(addr >= buffer.addr() && addr + len as u64 <= buffer.addr() + buffer.len() as u64);
        Self::new(buffer.region(), addr, len, claim)
    }

    /// Part of a region that is open to peers. Its buffers give out no reference that the access
    /// would conflict with.
    pub(crate) fn of_region<C: Claim>(
        region: &'a Region,
        addr: u64,
        len: usize,
        claim: impl FnOnce() -> C,
    ) -> Self {
        let operation = if WRITABLE {
            Operation::Write
        } else {
            Operation::Read
        };
        assert!(region.contains(addr, len as u64) && region.access().allows(operation));
        Self::new(region, addr, len, claim)
    }

    /// The only way from an address to a [`Lent`], so the host never touches a device's.
    fn new<C: Claim>(region: &'a Region, addr: u64, len: usize, claim: impl FnOnce() -> C) -> Self {
        if WRITABLE {
            // No more than about a call can fill, since a frame may be very long.
            region.prepare(addr, len.min(2 * MAX_LEN));
        }
        match region.device() {
            None => Self::Host(Lent::new(addr as usize, len)),
            Some(_) => Self::Device(DeviceRange::new(region, addr, len, claim())),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Host(lent) => lent.len,
            Self::Device(range) => range.len(),
        }
    }
}

impl<const WRITABLE: bool> Lent<'_, WRITABLE> {
    fn new(addr: usize, len: usize) -> Self {
        Self {
            addr,
            len,
            _borrow: PhantomData,
        }
    }

    fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.addr)
    }
}

impl Source<'_> {
    pub(crate) fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.copy_to(&mut bytes);
        bytes
    }

    /// Copies as much as fits, and returns how much that is.
    pub(crate) fn copy_to(&self, target: &mut [u8]) -> usize {
        let len = self.len.min(target.len());
        // SAFETY: the range is valid for reads, and no `&mut` to it exists, `target` included.
        unsafe { ptr::copy_nonoverlapping(self.pointer(), target.as_mut_ptr(), len) };
        len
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

impl<'a> From<&'a [u8]> for Part<'a, false> {
    fn from(bytes: &'a [u8]) -> Self {
        Source::new(bytes.as_ptr().expose_provenance(), bytes.len()).into()
    }
}

impl<'a> From<&'a mut [u8]> for Part<'a, true> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Sink::new(bytes.as_mut_ptr().expose_provenance(), bytes.len()).into()
    }
}

impl<'a, const WRITABLE: bool> From<Lent<'a, WRITABLE>> for Part<'a, WRITABLE> {
    fn from(lent: Lent<'a, WRITABLE>) -> Self {
        Self::Host(lent)
    }
}

/// The ranges of one call.
pub(crate) struct Vectors<'a, const WRITABLE: bool> {
    list: SmallVec<[libc::iovec; MAX_VECTORS]>,
    /// Each with the number of vectors before it. They have to be staged before a call.
    on_device: Vec<(usize, DeviceRange)>,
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
            on_device: Vec::new(),
            skip,
            len: 0,
            _borrow: PhantomData,
        }
    }

    pub(crate) fn push(&mut self, part: impl Into<Part<'a, WRITABLE>>) {
        let part = part.into();
        let skipped = self.skip.min(part.len());
        let len = part.len() - skipped;
        self.skip -= skipped;
        self.len += len;
        match part {
            _ if len == 0 => {}
            Part::Host(lent) => self.list.push(libc::iovec {
                iov_base: lent.pointer().wrapping_add(skipped).cast(),
                iov_len: len,
            }),
            Part::Device(mut range) => {
                range.advance(skipped);
                self.on_device.push((self.list.len(), range));
            }
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.list.len() + self.on_device.len() + FRAME_VECTORS > MAX_VECTORS || self.len >= MAX_LEN
    }

    pub(crate) fn first_on_device(&self) -> Option<&DeviceRange> {
        self.on_device.first().map(|(_, range)| range)
    }

    /// Gives back what was pushed and not skipped, in order.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Part<'a, WRITABLE>> {
        self.len = 0;
        let mut on_device = self.on_device.drain(..).peekable();
        let (mut on_host, mut passed) = (self.list.drain(..), 0);
        iter::from_fn(move || {
            if let Some((_, range)) = on_device.next_if(|(before, _)| *before == passed) {
                return Some(Part::Device(range));
            }
            passed += 1;
            let vector = on_host.next()?;
            Some(Lent::new(vector.iov_base.expose_provenance(), vector.iov_len).into())
        })
    }

    /// Makes the call, and returns how many bytes it moved, or `None` if the socket was not ready.
    fn call(
        &mut self,
        stream: &TcpStream,
        interest: Interest,
        syscall: impl FnOnce(&mut libc::msghdr) -> isize,
    ) -> io::Result<Option<usize>> {
        assert!(self.on_device.is_empty(), "device memory was not staged");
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
    /// Sends some of the bytes, or none if the socket is not ready.
    pub(crate) fn send(&mut self, stream: &TcpStream) -> io::Result<usize> {
        // SAFETY: each vector is part of a `Source`, which is valid for reads during the call.
        let moved = self.call(stream, Interest::WRITABLE, |message| unsafe {
            libc::sendmsg(stream.as_raw_fd(), message, libc::MSG_NOSIGNAL)
        })?;
        Ok(moved.unwrap_or(0))
    }

    /// Puts references to as many of the pages as fit into `pipe`, and returns their length.
    pub(crate) fn splice_into(&self, pipe: &impl AsRawFd) -> io::Result<usize> {
        assert!(self.on_device.is_empty(), "device memory was not staged");
        let (list, flags) = (&self.list, libc::SPLICE_F_NONBLOCK);
        // SAFETY: each vector is part of a `Source`, which is valid during the call. Later the
        // kernel only reads the pages, through references of its own that outlast an unmapping.
        let len = unsafe { libc::vmsplice(pipe.as_raw_fd(), list.as_ptr(), list.len(), flags) };
        usize::try_from(len).map_err(|_| io::Error::last_os_error())
    }
}

impl Scatter<'_> {
    /// Receives some bytes, or none if the socket is not ready. The end of the stream is an error.
    pub(crate) fn receive(&mut self, stream: &TcpStream) -> io::Result<usize> {
        // SAFETY: each vector is part of a `Sink`, which is valid for writes during the call.
        let moved = self.call(stream, Interest::READABLE, |message| unsafe {
            libc::recvmsg(stream.as_raw_fd(), message, 0)
        })?;
        match moved {
            Some(0) => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the connection was closed",
            )),
            _ => Ok(moved.unwrap_or(0)),
        }
    }
}
