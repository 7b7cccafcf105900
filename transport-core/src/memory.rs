use std::{any::Any, ptr::NonNull};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::{Error, MemoryLocation, Result};

/// A run of bytes that stays at its address: the raw material of a [`Region`](crate::Region).
#[derive(Debug)]
pub struct Memory {
    addr: usize,
    len: usize,
    location: MemoryLocation,
    /// `None` for memory that belongs to someone else.
    mapping: Option<MmapRaw>,
    _owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Memory {
    /// Maps `len` zeroed bytes of host memory, in huge pages where the kernel grants them.
    pub fn allocate(len: usize) -> Result<Self> {
        check_len(len)?;
        let mapping = MmapOptions::new()
            .len(len)
            .map_anon()
            .map(MmapRaw::from)
            .map_err(|cause| Error::io(format!("allocate {len} bytes"), cause))?;
        // Only a hint: a kernel without transparent huge pages refuses it.
        let _ = mapping.advise(Advice::HugePage);
        Ok(Self {
            addr: mapping.as_mut_ptr().expose_provenance(),
            len,
            location: MemoryLocation::Any,
            mapping: Some(mapping),
            _owner: None,
        })
    }

    /// Wraps host memory that belongs to someone else, such as a tensor.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` must be initialised, and stay valid for reads and writes from any
    /// thread while the region made from them is registered, while a request on it has no outcome,
    /// and whenever a [`Buffer`](crate::Buffer) of it is used. Their owner must hold no reference
    /// to bytes that a request, a peer or a buffer's method is using at the time.
    ///
    /// A request whose future was dropped never shows its outcome, and goes on for a moment. Where
    /// that can happen, use [`with_owner`](Self::with_owner).
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Result<Self> {
        check_len(len)?;
        Ok(Self {
            addr: start.as_ptr().expose_provenance(),
            len,
            location: MemoryLocation::Any,
            mapping: None,
            _owner: None,
        })
    }

    /// Keeps `owner` until nothing can touch the memory any more: its region is not registered,
    /// and its last buffer, request and handle are gone.
    ///
    /// `owner` may be dropped on a transport's thread, so that must not block or call a transport.
    pub fn with_owner(self, owner: impl Any + Send + Sync) -> Self {
        Self {
            _owner: Some(Box::new((self._owner, owner))),
            ..self
        }
    }

    pub(crate) fn addr(&self) -> usize {
        self.addr
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn location(&self) -> MemoryLocation {
        self.location
    }

    /// Whether this is host memory that nobody outside the library knows of.
    pub(crate) fn is_private(&self) -> bool {
        self.mapping.is_some()
    }
}

fn check_len(len: usize) -> Result<()> {
    if len == 0 || isize::try_from(len).is_err() {
        let most = isize::MAX;
        return Err(Error::Invalid(format!(
            "a region holds 1 to {most} bytes, not {len}"
        )));
    }
    Ok(())
}
