pub(crate) mod pool;

use std::{fmt, ptr, slice, sync::Arc};

use crate::{
    Access, Error, Memory, Region, Result,
    copy::{CopyList, Place},
};

/// A piece of a [`Region`] that no other buffer overlaps, unless it was [lent](Self::lent).
///
/// A buffer starts out as the whole of its region, and can be split and joined again. A request
/// takes its buffer, so the bytes are out of reach while they move:
///
/// ```compile_fail,E0382
/// # use transport_core::{Access, Buffer, Request};
/// let mut buffer = Buffer::allocate(4096, Access::Local)?;
/// let request = Request::read(buffer, 0x1000);
/// buffer.copy_in(0, b"too late")?;
/// # Ok::<(), transport_core::Error>(())
/// ```
pub struct Buffer {
    region: Region,
    addr: usize,
    len: usize,
    guard: Option<Arc<dyn Send + Sync>>,
}

impl Buffer {
    /// Makes a region of `memory`, and returns the buffer that covers it.
    pub fn new(memory: Memory, access: Access) -> Self {
        Self {
            addr: memory.addr(),
            len: memory.len(),
            region: Region::new(memory, access),
            guard: None,
        }
    }

    /// Cuts the `len` bytes at `addr` from `region`, whatever other buffers of it exist. This is for
    /// callers that name memory by address, such as bindings to other languages.
    ///
    /// The buffer and every piece of it keep `guard`, whose end thus tells that nothing touches the
    /// bytes through them any more. It may be dropped on a transport's thread, so that must not
    /// block or call a transport.
    ///
    /// Fails if the range is not in the region, or if the library allocated that in host memory,
    /// where buffers give out references.
    ///
    /// # Safety
    ///
    /// The bytes must stay valid until the buffer and its pieces are gone. No slice that is passed
    /// to a buffer's method may overlap them. While one buffer's bytes are being written, nothing
    /// may rely on what another that overlaps it reads or leaves there.
    pub unsafe fn lent(
        region: &Region,
        addr: u64,
        len: usize,
        guard: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        if region.memory().is_allocated() || !region.memory().is_writable() {
            let reason = "host memory that the library allocated cannot be lent; split its buffer";
            return Err(Error::Invalid(reason.to_owned()));
        }
        if !region.contains(addr, len as u64) {
            return Err(Error::OutOfBounds {
                offset: addr.wrapping_sub(region.addr()) as usize,
                len,
                buffer_len: region.len(),
            });
        }
        Ok(Self {
            region: region.clone(),
            addr: addr as usize,
            len,
            guard: Some(guard),
        })
    }

    /// A second buffer of the same bytes, which keeps `owner`.
    ///
    /// # Safety
    ///
    /// `owner` must keep this buffer from being changed or dropped, and nothing may write through
    /// the new one.
    pub(crate) unsafe fn alias(&self, owner: Arc<dyn Send + Sync>) -> Self {
        Self {
            region: self.region.clone(),
            guard: Some(owner),
            ..*self
        }
    }

    /// A new region of `len` zeroed bytes of host memory, not yet registered.
    pub fn allocate(len: usize, access: Access) -> Result<Self> {
        Ok(Self::new(Memory::allocate(len)?, access))
    }

    /// The region that this is a piece of.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The address of the first byte. Peers name it in their requests.
    pub fn addr(&self) -> u64 {
        self.addr as u64
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes off and returns the first `len` bytes.
    ///
    /// # Panics
    ///
    /// If the buffer is shorter than `len`.
    pub fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.len, "cannot split {len} bytes off {self:?}");
        let front = Self {
            region: self.region.clone(),
            addr: self.addr,
            len,
            guard: self.guard.clone(),
        };
        self.addr += len;
        self.len -= len;
        front
    }

    /// Cuts the buffer into pieces of `len` bytes. The last may be shorter.
    ///
    /// # Panics
    ///
    /// If `len` is zero.
    pub fn into_chunks(mut self, len: usize) -> impl Iterator<Item = Self> {
        assert!(len > 0, "chunks cannot be empty");
        std::iter::from_fn(move || (!self.is_empty()).then(|| self.split_to(len.min(self.len))))
    }

    /// Appends `next`, or hands it back if it does not directly follow in the same region, or was
    /// lent under another guard.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        let origin = |buffer: &Self| {
            let guard = buffer.guard.as_ref().map(|guard| Arc::as_ptr(guard).addr());
            (buffer.region.id(), guard)
        };
        if origin(&next) != origin(self) || next.addr != self.addr + self.len {
            return Err(next);
        }
        self.len += next.len;
        Ok(())
    }

    /// The bytes in place, if nobody else can change them: the library allocated them in host
    /// memory, and peers may not write there. Otherwise use [`copy_out`](Self::copy_out).
    pub fn bytes(&self) -> Option<&[u8]> {
        let stable =
            self.region.memory().is_allocated() && self.region.access() != Access::ReadWrite;
        // SAFETY: the region keeps the initialised mapping alive. No other buffer overlaps this
        // one, no peer may write to it, and a request could not have it while it is borrowed.
        stable.then(|| unsafe { slice::from_raw_parts(self.pointer(), self.len) })
    }

    /// The bytes in place, if nobody else can see them: the library allocated them in host memory,
    /// with [`Access::Local`]. Otherwise use [`copy_in`](Self::copy_in).
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        let unseen = self.region.memory().is_allocated() && self.region.access() == Access::Local;
        // SAFETY: as in `bytes`; besides, no peer may read here, and the borrow is exclusive.
        unseen.then(|| unsafe { slice::from_raw_parts_mut(self.pointer(), self.len) })
    }

    /// Copies `source` into the buffer at `offset`. On a device this blocks, until its default
    /// stream has done what it holds and the bytes have landed.
    pub fn copy_in(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        let (to, mut list) = (self.place(offset, source.len())?, CopyList::default());
        // SAFETY: both are borrowed until the copy has ended, and the exclusive borrow rules out
        // any reference into the buffer, `source` included.
        unsafe { list.push(Place::at(source.as_ptr()), to, source.len()) };
        list.wait()
    }

    /// Fills `target` from the buffer at `offset`. On a device this blocks, as
    /// [`copy_in`](Self::copy_in) does.
    ///
    /// If a peer is writing the range meanwhile, the copy holds a mix of old and new bytes.
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let (from, mut list) = (self.place(offset, target.len())?, CopyList::default());
        // SAFETY: both are borrowed until the copy has ended, and `target` is not used meanwhile.
        unsafe { list.push(from, Place::at(target.as_mut_ptr()), target.len()) };
        list.wait()
    }

    /// A copy of all the bytes.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.copy_out(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Where the `len` bytes at `offset` start, if the buffer has them.
    pub(crate) fn place(&self, offset: usize, len: usize) -> Result<Place<'_>> {
        check_bounds(offset, len, self.len)?;
        Ok(Place::new(&self.region, self.addr() + offset as u64))
    }

    fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.addr)
    }
}

pub(crate) fn check_bounds(offset: usize, len: usize, buffer_len: usize) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= buffer_len => Ok(()),
        _ => Err(Error::OutOfBounds {
            offset,
            len,
            buffer_len,
        }),
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x})", self.len, self.addr)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_join_only_with_their_neighbour() {
        let whole = Buffer::allocate(10, Access::Local).unwrap();
        let pieces: Vec<_> = whole.into_chunks(4).collect();
        let [mut first, mut second, third] = pieces.try_into().unwrap();
        second.copy_in(0, b"abcd").unwrap();

        let third = first.join(third).unwrap_err();
        first.join(second).unwrap();
        first.join(third).unwrap();
        assert_eq!(first.bytes().unwrap(), b"\0\0\0\0abcd\0\0");
    }

    #[test]
    fn a_guard_lasts_as_long_as_any_piece_that_was_lent_under_it() {
        let mut bytes = *b"abcdefgh";
        // SAFETY: `bytes` outlives the buffers and is not used meanwhile.
        let memory = unsafe { Memory::from_raw(ptr::NonNull::from(&mut bytes).cast(), 8) };
        let foreign = Buffer::new(memory.unwrap(), Access::Local);
        let lend = |from: &Buffer, offset, len, guard: &Arc<()>| {
            // SAFETY: as above, and nothing is written.
            unsafe { Buffer::lent(from.region(), from.addr() + offset, len, guard.clone()) }
        };
        let (guard, other) = (Arc::new(()), Arc::new(()));

        let mut back = lend(&foreign, 2, 4, &guard).unwrap();
        let mut front = back.split_to(1);
        drop(back);
        assert_eq!(Arc::strong_count(&guard), 2);
        assert!(front.join(lend(&foreign, 3, 1, &other).unwrap()).is_err());
        front.join(lend(&foreign, 3, 2, &guard).unwrap()).unwrap();
        assert_eq!(front.to_vec().unwrap(), b"cde");
        drop(front);
        assert_eq!(Arc::strong_count(&guard), 1);

        assert!(lend(&foreign, 5, 4, &guard).is_err());
        let private = Buffer::allocate(8, Access::Local).unwrap();
        assert!(lend(&private, 0, 8, &guard).is_err());
    }

    #[test]
    fn copies_stay_inside_the_piece() {
        let mut piece = Buffer::allocate(16, Access::Local).unwrap().split_to(8);
        for offset in [5, usize::MAX] {
            let error = piece.copy_in(offset, b"abcd").unwrap_err();
            assert!(matches!(error, Error::OutOfBounds { buffer_len: 8, .. }));
            assert!(piece.copy_out(offset, &mut [0; 4]).is_err());
        }
    }

    #[test]
    fn no_reference_is_given_to_bytes_that_others_can_reach() {
        let references =
            |mut buffer: Buffer| (buffer.bytes().is_some(), buffer.bytes_mut().is_some());
        let allocated = |access| references(Buffer::allocate(1, access).unwrap());
        assert_eq!(allocated(Access::Local), (true, true));
        assert_eq!(allocated(Access::ReadOnly), (true, false));
        assert_eq!(allocated(Access::ReadWrite), (false, false));

        let mut byte = 0_u8;
        // SAFETY: `byte` outlives the buffer and is not used meanwhile.
        let foreign = unsafe { Memory::from_raw((&mut byte).into(), 1) }.unwrap();
        assert_eq!(
            references(Buffer::new(foreign, Access::Local)),
            (false, false)
        );
    }
}
