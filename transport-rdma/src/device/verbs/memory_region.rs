use std::{
    ffi::{c_int, c_uint},
    io,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::{self, NonNull},
    sync::Arc,
};

use ibverbs::ibv_access_flags as Flags;
use transport_core::{Operation, Region};

use super::{
    context::Domain,
    ffi::{self, created, released},
};
use crate::device::{Keys, MemoryRegion};

#[derive(Debug)]
pub(super) struct VerbsRegion {
    raw: NonNull<ffi::ibv_mr>,
    _domain: Arc<Domain>,
    _bytes: Region,
}

// SAFETY: see the parent module's header.
unsafe impl Send for VerbsRegion {}
// SAFETY: see the parent module's header.
unsafe impl Sync for VerbsRegion {}

impl VerbsRegion {
    /// Registers host memory, or device memory through the kernel's peer-memory module.
    pub(super) fn by_address(
        domain: &Arc<Domain>,
        region: &Region,
        chunk: Range<u64>,
    ) -> io::Result<Self> {
        let start = ptr::with_exposed_provenance_mut(chunk.start as usize);
        Self::new("ibv_reg_mr", domain, region, &chunk, |len, access| {
            // SAFETY: the domain is live, and `new` keeps the range's memory for the NIC.
            unsafe { ffi::ibv_reg_mr_iova2(domain.raw.as_ptr(), start, len, chunk.start, access) }
        })
    }

    /// Registers the `chunk` that lies at `offset` in `fd`, which may be closed afterwards.
    pub(super) fn from_dma_buf(
        domain: &Arc<Domain>,
        region: &Region,
        chunk: Range<u64>,
        fd: BorrowedFd<'_>,
        offset: u64,
    ) -> io::Result<Self> {
        let (pd, fd) = (domain.raw.as_ptr(), fd.as_raw_fd());
        Self::new(
            "ibv_reg_dmabuf_mr",
            domain,
            region,
            &chunk,
            |len, access| {
                // SAFETY: the domain is live, the descriptor is open, and the kernel checks the range.
                unsafe { ffi::ibv_reg_dmabuf_mr(pd, offset, len, chunk.start, fd, access as c_int) }
            },
        )
    }

    /// Gives `register` the length, and only the access that the region was made with. The result
    /// holds `region` until it has deregistered.
    fn new(
        call: &str,
        domain: &Arc<Domain>,
        region: &Region,
        chunk: &Range<u64>,
        register: impl FnOnce(usize, c_uint) -> *mut ffi::ibv_mr,
    ) -> io::Result<Self> {
        let len = chunk.end - chunk.start;
        assert!(region.contains(chunk.start, len));
        let mut access = Flags::IBV_ACCESS_LOCAL_WRITE;
        if domain.config.relaxed_ordering {
            // An optional flag: a device without it ignores it.
            access |= Flags::IBV_ACCESS_RELAXED_ORDERING;
        }
        if region.access().allows(Operation::Read) {
            access |= Flags::IBV_ACCESS_REMOTE_READ;
        }
        if region.access().allows(Operation::Write) {
            access |= Flags::IBV_ACCESS_REMOTE_WRITE;
        }
        Ok(Self {
            raw: created(call, register(len as usize, access.0))?,
            _domain: domain.clone(),
            _bytes: region.clone(),
        })
    }
}

impl MemoryRegion for VerbsRegion {
    fn keys(&self) -> Keys {
        // SAFETY: the region is registered, and libibverbs does not change it meanwhile.
        let raw = unsafe { self.raw.as_ref() };
        Keys {
            local: raw.lkey,
            remote: raw.rkey,
        }
    }
}

impl Drop for VerbsRegion {
    fn drop(&mut self) {
        // SAFETY: this is the region's only owner.
        released("ibv_dereg_mr", unsafe {
            ffi::ibv_dereg_mr(self.raw.as_ptr())
        });
    }
}
