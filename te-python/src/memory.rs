//! From the addresses that Python passes to regions and buffers.
//!
//! This is where the package trusts its caller, as `ctypes` does: an address names memory that
//! stays allocated until the call ends, or until it is unregistered.

use std::{
    num::NonZero,
    ptr::{self, NonNull},
    sync::Arc,
};

use memory_cuda::{Cuda, gpu_of};
use rustix::mm::{MsyncFlags, msync};
use tokio::sync::oneshot;
use transport_core::{Access, Buffer, Error, Memory, Region, Result};

/// The memory that a caller lends to one call. It tells when all of that has been let go.
#[derive(Debug)]
pub(crate) struct Loan {
    guard: Arc<oneshot::Sender<()>>,
    guard_dropped: oneshot::Receiver<()>,
}

impl Loan {
    pub(crate) fn new() -> Self {
        let (guard, guard_dropped) = oneshot::channel();
        Self {
            guard: Arc::new(guard),
            guard_dropped,
        }
    }

    /// The `len` bytes at `addr` in `region`, which came from [`foreign_region`].
    pub(crate) fn cut(&self, region: &Region, addr: u64, len: usize) -> Result<Buffer> {
        // SAFETY: the caller keeps the bytes until the call ends, which waits for this loan. What
        // calls with overlapping ranges leave there is the caller's business alone.
        unsafe { Buffer::lent(region, addr, len, self.guard.clone()) }
    }

    /// The `len` bytes at `addr` as a region of their own, which no engine knows.
    pub(crate) fn cut_unregistered(&self, addr: u64, len: usize) -> Result<Buffer> {
        if len > 0 {
            return self.cut(&foreign_region(addr, len, Access::Local)?, addr, len);
        }
        // SAFETY: only an empty piece gets out, so the byte is never touched.
        let nowhere = unsafe { Memory::from_raw(NonNull::dangling(), 1) }?;
        Ok(Buffer::new(nowhere, Access::Local).split_to(0))
    }

    /// Is ready once every buffer that was cut under this loan is gone.
    pub(crate) async fn returned(self) {
        drop(self.guard);
        let _ = self.guard_dropped.await;
    }
}

/// A region over the caller's host or GPU memory. It costs a system call and a call to CUDA.
pub(crate) fn foreign_region(addr: u64, len: usize, access: Access) -> Result<Region> {
    let memory = match gpu_of(addr)? {
        // SAFETY: see the module's description.
        Some(_) => unsafe { Cuda::load()?.wrap(addr, len) }?,
        // SAFETY: see the module's description.
        None => unsafe { Memory::from_raw(check_mapped(addr, len)?, len) }?,
    };
    Ok(Buffer::new(memory, access).region().clone())
}

/// Allocates host memory that Python will know by its address. It lasts as long as the region.
pub(crate) fn allocate_region(len: usize, access: Access) -> Result<Region> {
    allocate_aligned(len, NonZero::<usize>::MIN, access)
}

/// [`allocate_region`] at a multiple of `alignment`.
pub(crate) fn allocate_aligned(
    len: usize,
    alignment: NonZero<usize>,
    access: Access,
) -> Result<Region> {
    let owner = Buffer::allocate(len.saturating_add(alignment.get() - 1), Access::Local)?;
    let start = check_mapped(owner.addr().next_multiple_of(alignment.get() as u64), len)?;
    // SAFETY: the owner keeps the mapping, and nothing ever asks it for a reference.
    let memory = unsafe { Memory::from_raw(start, len) }?.with_owner(owner);
    Ok(Buffer::new(memory, access).region().clone())
}

/// Turns a wild address into an error, where a copy would end the process.
fn check_mapped(addr: u64, len: usize) -> Result<NonNull<u8>> {
    let start = ptr::with_exposed_provenance_mut::<u8>(addr as usize);
    let offset = start.addr() % rustix::param::page_size();
    let is_mapped = isize::try_from(len).is_ok() && {
        let page = start.wrapping_sub(offset).cast();
        // SAFETY: with this flag Linux only looks the range up.
        unsafe { msync(page, offset + len, MsyncFlags::ASYNC) }.is_ok()
    };
    NonNull::new(start).filter(|_| is_mapped).ok_or_else(|| {
        Error::Invalid(format!(
            "the {len} bytes at {addr:#x} are not memory of this process"
        ))
    })
}
