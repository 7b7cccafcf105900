use std::{ptr, sync::mpsc};

use smallvec::SmallVec;

use super::{DeviceQueue, device_queue::Direction, streaming};
use crate::{Error, Region, RegionId, Result};

/// On AMD's CPUs glibc copies an eighth more slowly from the size of the L2 cache on.
const MAX_MEMCPY_LEN: u64 = 256 << 10;

/// Copies that may be made in any order, and have one result.
#[derive(Debug, Default)]
pub struct CopyList {
    parts: SmallVec<[Part; 1]>,
    len: usize,
    /// The regions of the last piece. A piece may not span two allocations.
    last: [Option<RegionId>; 2],
}

/// One end of a copy.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    region: Option<&'a Region>,
    addr: u64,
}

/// A run of bytes to copy, by its addresses in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Piece {
    /// The source.
    pub from: u64,
    /// The destination.
    pub to: u64,
    /// The length in bytes.
    pub len: u64,
}

/// Neighbours in a list that are copied in the same way.
#[derive(Debug)]
pub(super) struct Part {
    device: Option<(&'static DeviceQueue, Direction)>,
    /// The host memory that has to be prepared or pinned, if any.
    host: Option<Region>,
    pieces: SmallVec<[Piece; 2]>,
    bypasses_cache: bool,
}

impl CopyList {
    /// Copying this much takes a thread less time than waking another would.
    pub const BRIEF_LEN: usize = 256 << 10;

    /// Adds a copy of `len` bytes.
    ///
    /// # Panics
    ///
    /// If a range leaves its region, the destination is a [view](crate::provider::map_shared), or
    /// the ends are on two devices.
    ///
    /// # Safety
    ///
    /// From when the list is submitted until its result is known, both ranges must stay valid, no
    /// reference to the destination may exist, and no exclusive one to the source. Whoever else
    /// writes to either races as with a NIC, and leaves a mix of bytes, all of them valid.
    pub unsafe fn push(&mut self, from: Place<'_>, to: Place<'_>, len: usize) {
        assert!(from.holds(len) && to.holds(len));
        assert!(to.region.is_none_or(|it| it.memory().is_writable()));
        if len == 0 {
            return;
        }
        let (device, host) = match (from.queue(), to.queue()) {
            (None, None) => (None, to.region),
            (None, Some(queue)) => (Some((queue, Direction::In)), from.region),
            (Some(queue), None) => (Some((queue, Direction::Out)), to.region),
            (Some(queue), Some(same)) => {
                assert!(queue == same, "no device copies another's memory");
                (Some((queue, Direction::Within)), None)
            }
        };
        let host = host.filter(|region| region.memory().pins().is_some());
        let piece = Piece {
            from: from.addr,
            to: to.addr,
            len: len as u64,
        };
        let regions = [from, to].map(|place| place.region.map(Region::id));
        let fits = |part: &&mut Part| {
            part.device == device && part.host.as_ref().map(Region::id) == host.map(Region::id)
        };
        match self.parts.last_mut().filter(fits) {
            Some(part) => match part.pieces.last_mut() {
                Some(last) if last.leads_to(&piece) && self.last == regions => {
                    last.len += piece.len
                }
                _ => part.pieces.push(piece),
            },
            None => self.parts.push(Part {
                device,
                host: host.cloned(),
                pieces: SmallVec::from_iter([piece]),
                bypasses_cache: false,
            }),
        }
        (self.len, self.last) = (self.len + len, regions);
    }

    /// Says that what is listed so far goes where no CPU will read it soon. Unless the list is
    /// brief, it is then stored past the cache, which spares reading each line of the destination.
    pub fn bypass_cache(&mut self) {
        let is_long = self.len > Self::BRIEF_LEN;
        (self.parts.iter_mut()).for_each(|part| part.bypasses_cache = is_long);
    }

    /// Whether there is nothing to copy.
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// Whether the list needs no device, and has at most [`BRIEF_LEN`](Self::BRIEF_LEN) bytes.
    pub fn is_brief(&self) -> bool {
        self.len <= Self::BRIEF_LEN && self.parts.iter().all(|part| part.device.is_none())
    }

    /// Makes the copies behind their devices' default streams, and blocks until they have ended.
    pub fn wait(self) -> Result<()> {
        self.parts.into_iter().try_for_each(|part| {
            let Some(queue) = part.device() else {
                return part.copy();
            };
            let (sender, ended) = mpsc::channel();
            let copy = move |passed: Result<()>| match passed {
                Ok(()) => (queue.copies().0).spawn(move || drop(sender.send(part.copy()))),
                Err(error) => drop(sender.send(Err(error))),
            };
            queue.after_default_stream(|| false, copy);
            ended.recv().unwrap_or(Err(Error::Closed))
        })
    }

    pub(super) fn pop(&mut self) -> Option<Part> {
        self.parts.pop()
    }
}

impl Part {
    pub(super) fn device(&self) -> Option<&'static DeviceQueue> {
        self.device.map(|(queue, _)| queue)
    }

    /// Blocks until the copies have ended.
    pub(super) fn copy(self) -> Result<()> {
        if let (Some(region), None | Some((_, Direction::Out))) = (&self.host, self.device) {
            (self.pieces.iter()).for_each(|piece| region.prepare(piece.to, piece.len as usize));
        }
        match self.device {
            // SAFETY: the caller of `push` vouches for the ranges, which it sorted by their kind.
            Some((queue, direction)) => unsafe {
                queue.copy(&self.pieces, direction, self.host.as_ref())
            },
            None if self.bypasses_cache => {
                // SAFETY: as above.
                unsafe { streaming::copy(&self.pieces) };
                Ok(())
            }
            None => {
                // SAFETY: as above.
                (self.pieces.iter()).for_each(|piece| unsafe { piece.copy_in_host() });
                Ok(())
            }
        }
    }
}

impl<'a> Place<'a> {
    /// The byte at `addr` in `region`.
    pub fn new(region: &'a Region, addr: u64) -> Self {
        Self {
            region: Some(region),
            addr,
        }
    }

    /// Host memory that is in no region.
    pub(crate) fn at(start: *const u8) -> Self {
        Self {
            region: None,
            addr: start.expose_provenance() as u64,
        }
    }

    /// The place `offset` bytes on.
    pub(crate) fn add(self, offset: u64) -> Self {
        Self {
            addr: self.addr + offset,
            ..self
        }
    }

    fn holds(&self, len: usize) -> bool {
        (self.region).is_none_or(|region| region.contains(self.addr, len as u64))
    }

    fn queue(&self) -> Option<&'static DeviceQueue> {
        self.region?.queue()
    }
}

impl Piece {
    /// Cuts the piece up. `room` is given what is left, and says how much of it may go together.
    pub fn cut(mut self, mut room: impl FnMut(&Self) -> u64) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let len = (self.len > 0).then(|| self.len.min(room(&self)))?;
            let front;
            (front, self) = self.split_at(len);
            Some(front)
        })
    }

    pub(super) fn split_at(self, len: u64) -> (Self, Self) {
        let rest = Self {
            from: self.from + len,
            to: self.to + len,
            len: self.len - len,
        };
        (Self { len, ..self }, rest)
    }

    fn leads_to(&self, next: &Self) -> bool {
        self.from + self.len == next.from && self.to + self.len == next.to
    }

    /// # Safety
    ///
    /// Both ranges must be host memory that is as [`CopyList::push`] demands.
    pub(super) unsafe fn copy_in_host(&self) {
        for bite in self.cut(|_| MAX_MEMCPY_LEN) {
            let from = ptr::with_exposed_provenance::<u8>(bite.from as usize);
            let to = ptr::with_exposed_provenance_mut(bite.to as usize);
            // SAFETY: the caller vouches for the ranges, which may overlap.
            unsafe { ptr::copy(from, to, bite.len as usize) };
        }
    }
}
