//! Copies that the driver makes, each of which is checked when it is queued.

use std::{ptr, slice, sync::Arc};

use crate::{
    memory::{Block, Kind, Space},
    queue::Job,
    stream::Stream,
    *,
};

pub(crate) struct Piece {
    from: End,
    to: End,
    len: usize,
}

enum End {
    /// Device memory or pinned memory.
    Known(Arc<Block>, usize),
    Pageable(usize),
    /// What a pageable source held when the copy was queued.
    Staged(Vec<u8>),
}

impl Piece {
    /// One end must be on the current device. The other may be on the host or on any device.
    ///
    /// # Safety
    ///
    /// An end on the host must be valid for `len` bytes until the piece has landed.
    pub(crate) unsafe fn new(
        space: &Space,
        to: usize,
        from: usize,
        len: usize,
    ) -> Result<Self, Status> {
        let current = device::current()?.index;
        let (to, from) = (
            End::new(space, current, to, len)?,
            End::new(space, current, from, len)?,
        );
        let devices = [from.device(), to.device()];
        require(devices != [None, None], INVALID_VALUE)?;
        require(devices.contains(&Some(current)), INVALID_CONTEXT)?;
        let is_read_only = matches!(&to, End::Known(block, _) if block.is_read_only());
        require(!is_read_only, INVALID_VALUE)?;
        Ok(Self { from, to, len })
    }

    fn is_pageable(&self) -> bool {
        !matches!((&self.from, &self.to), (End::Known(..), End::Known(..)))
    }

    fn land(mut self) {
        // SAFETY: a known end is inside its block, and `new`'s caller vouches for the others.
        unsafe { self.to.pointer().copy_from(self.from.pointer(), self.len) };
    }
}

impl End {
    fn new(space: &Space, current: usize, addr: usize, len: usize) -> Result<Self, Status> {
        let Some(block) = space.find(addr, len)? else {
            return Ok(Self::Pageable(addr));
        };
        match block.kind {
            _ if block.is_visible_to(current) => Ok(Self::Known(block.clone(), addr)),
            Kind::Allocated { .. } => Ok(Self::Known(block.clone(), addr)),
            Kind::Imported { .. } => Err(INVALID_CONTEXT),
            Kind::HostAllocated { .. } | Kind::Registered { .. } => Ok(Self::Pageable(addr)),
        }
    }

    fn device(&self) -> Option<usize> {
        match self {
            Self::Known(block, _) => block.pages().and(block.context),
            Self::Pageable(_) | Self::Staged(_) => None,
        }
    }

    fn pointer(&mut self) -> *mut u8 {
        match self {
            Self::Known(block, addr) => block.pointer(*addr),
            Self::Pageable(addr) => ptr::with_exposed_provenance_mut(*addr),
            Self::Staged(bytes) => bytes.as_mut_ptr(),
        }
    }
}

/// Queues the pieces as one job, within which they land in any order.
pub(crate) fn enqueue(stream: Stream, mut pieces: Vec<Piece>) {
    counts::PAGEABLE_COPIES.add(pieces.iter().filter(|it| it.is_pageable()).count());
    stream.push(Job::Copy(Box::new(move || {
        random::shuffle(&mut pieces);
        pieces.into_iter().for_each(Piece::land);
        Ok(())
    })));
}

/// A pageable source is read at once. The driver may return before a pageable target is written,
/// so this always does.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) -> Status {
    call(|| {
        let stream = Stream::non_blocking(stream)?;
        // SAFETY: the caller vouches for both ends, but for a pageable source, which is staged below.
        let mut piece = unsafe { Piece::new(&memory::space(), to, from, len) }?;
        if let End::Pageable(_) = piece.from {
            // SAFETY: the source is valid during the call.
            let source = unsafe { slice::from_raw_parts(piece.from.pointer(), len) };
            piece.from = End::Staged(source.to_vec());
        }
        counts::SINGLE_COPIES.add(1);
        enqueue(stream, vec![piece]);
        Ok(())
    })
}
