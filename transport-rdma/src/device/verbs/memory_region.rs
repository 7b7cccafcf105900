use std::{
    ffi::c_int,
    io,
    ops::Range,
    os::fd::AsRawFd,
    ptr::{self, NonNull},
    sync::Arc,
};

use ibverbs::ibv_access_flags as Flags;
use transport_core::{Operation, Region};

use super::{
    context::Domain,
    ffi::{self, created},
};
use crate::device::{DmaBufAt, Keys, MemoryRegion};

#[derive(Debug)]
pub(super) struct VerbsRegion {
    raw: NonNull<ffi::ibv_mr>,
    domain: Arc<Domain>,
    _bytes: Region,
}

// SAFETY: see the parent module's header.
unsafe impl Send for VerbsRegion {}
// SAFETY: see the parent module's header.
unsafe impl Sync for VerbsRegion {}

impl VerbsRegion {
    /// Without a `dma_buf`, device memory goes through the kernel's peer-memory module. Peers get
    /// only the access that `region` was made with. The result holds it until it has deregistered.
    pub(super) fn new(
        domain: &Arc<Domain>,
        region: &Region,
        chunk: Range<u64>,
        dma_buf: Option<DmaBufAt<'_>>,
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
        let (pd, len, iova) = (domain.raw.as_ptr(), len as usize, chunk.start);
        let start = ptr::with_exposed_provenance_mut(iova as usize);
        let raw = match dma_buf {
            // SAFETY: the domain is live, the descriptor is open, and the kernel checks the range.
            Some((fd, offset)) => created("ibv_reg_dmabuf_mr", unsafe {
                ffi::ibv_reg_dmabuf_mr(pd, offset, len, iova, fd.as_raw_fd(), access.0 as c_int)
            }),
            // SAFETY: the domain is live, and the result keeps the range's memory for the NIC.
            None => created("ibv_reg_mr", unsafe {
                ffi::ibv_reg_mr_iova2(pd, start, len, iova, access.0)
            }),
        };
        Ok(Self {
            raw: raw?,
            domain: domain.clone(),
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
        self.domain.context.cut_off("ibv_dereg_mr", unsafe {
            ffi::ibv_dereg_mr(self.raw.as_ptr())
        });
    }
}
