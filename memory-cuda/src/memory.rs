use std::{
    ffi::c_uint,
    io,
    ops::Range,
    os::fd::{FromRawFd, OwnedFd},
};

use rustix::param::page_size;
use transport_core::{
    DeviceMemory, DmaBuf, Error, IpcHandle, MemoryLocation, Result, copy::DeviceQueue,
};

use crate::{
    driver::{HANDLE_DMA_BUF, IPC_LAZY_PEER_ACCESS, POINTER_SYNC_MEMOPS, Status},
    gpu::Gpu,
};

/// NICs map GPU memory in pages of this length.
const GPU_PAGE_LEN: usize = 64 << 10;
/// And in these, where what they are given starts and ends on one.
const LARGE_PAGE_LEN: usize = 2 << 20;

#[derive(Debug)]
pub(crate) struct GpuMemory {
    gpu: &'static Gpu,
    addr: u64,
    len: usize,
    owner: Owner,
}

#[derive(Debug)]
enum Owner {
    Library,
    Application,
    Peer,
}

impl GpuMemory {
    pub(crate) fn allocate(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let padded = len.checked_next_multiple_of(page_len_for(len));
        let Some(padded) = padded.filter(|padded| *padded > 0) else {
            return Err(Error::Invalid(format!("a region cannot hold {len} bytes")));
        };
        let mut addr = 0;
        // SAFETY: `addr` is valid for the call.
        gpu.call(format_args!("allocate {len} bytes"), |driver| unsafe {
            (driver.allocate)(&mut addr, padded)
        })?;
        // SAFETY: the range was just allocated, and is freed only when this value is dropped.
        let mut memory = unsafe { Self::foreign(gpu, addr, len) }?;
        memory.owner = Owner::Library;
        gpu.run(|stream| {
            // SAFETY: the range is the allocation.
            gpu.call("clear memory", |driver| unsafe {
                (driver.fill)(addr, 0, padded, stream.handle)
            })
        })?;
        Ok(memory)
    }

    /// # Safety
    ///
    /// The range must be memory of `gpu` that outlives the value.
    pub(crate) unsafe fn foreign(gpu: &'static Gpu, addr: u64, len: usize) -> Result<Self> {
        gpu.warm_up();
        gpu.call("use memory", |driver| {
            // With this, the owner's blocking copies have landed by the time a NIC can be told to
            // read them. Memory mapped with `cuMemMap` lacks the attribute, and is still usable.
            let on: c_uint = 1;
            // SAFETY: the attribute is a 32-bit flag.
            let _ = unsafe {
                (driver.set_pointer_attribute)((&raw const on).cast(), POINTER_SYNC_MEMOPS, addr)
            };
            Status::SUCCESS
        })?;
        Ok(Self {
            gpu,
            addr,
            len,
            owner: Owner::Application,
        })
    }

    pub(crate) fn import(gpu: &'static Gpu, handle: IpcHandle, len: usize) -> Result<Self> {
        let mut addr = 0;
        // SAFETY: `addr` is valid for the call.
        gpu.call("map a peer's memory", |driver| unsafe {
            (driver.import)(&mut addr, handle, IPC_LAZY_PEER_ACCESS)
        })?;
        let memory = Self {
            gpu,
            addr,
            len,
            owner: Owner::Peer,
        };
        let found = memory.allocation_at(addr)?.end - addr;
        let short = || Error::Invalid(format!("a peer's memory has {found} bytes, not {len}"));
        (found >= len as u64).then_some(memory).ok_or_else(short)
    }

    fn allocation_at(&self, addr: u64) -> Result<Range<u64>> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: both places are valid for the call.
        self.gpu.call("measure an allocation", |driver| unsafe {
            (driver.address_range)(&mut start, &mut len, addr)
        })?;
        Ok(start..start + len as u64)
    }

    /// The GPU's pages around the memory, as far as they are allocated. Each end is looked up by
    /// itself, since memory that was put together with `cuMemMap` may span allocations.
    fn pages_around(&self) -> Range<u64> {
        let (start, end) = (self.addr, self.addr + self.len as u64);
        let page_len = page_len_for(self.len) as u64;
        let least = self.allocation_at(start).map_or(start, |it| it.start);
        let most = self.allocation_at(end - 1).map_or(end, |it| it.end);
        least.max(start - start % page_len)..most.min(end.next_multiple_of(page_len))
    }

    /// The handle is for the whole allocation.
    pub(crate) fn export(&self) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; _]);
        // SAFETY: `handle` is valid for the call.
        self.gpu.call("export memory", |driver| unsafe {
            (driver.export)(&mut handle, self.addr)
        })?;
        Ok(handle)
    }
}

// SAFETY: the range never changes. It is freed only on drop, or kept by the caller of `foreign`.
unsafe impl DeviceMemory for GpuMemory {
    fn addr(&self) -> u64 {
        self.addr
    }

    fn len(&self) -> usize {
        self.len
    }

    fn location(&self) -> MemoryLocation {
        MemoryLocation::Cuda(self.gpu.index)
    }

    fn pci_address(&self) -> Option<&str> {
        Some(&self.gpu.pci_address)
    }

    fn queue(&self) -> &'static DeviceQueue {
        self.gpu.queue()
    }

    fn dma_buf(&self) -> Result<DmaBuf> {
        const ACTION: &str = "export a dma-buf";
        let Some(export) = self.gpu.driver.export_range else {
            let cause = io::Error::other("the driver is older than CUDA 11.7");
            return Err(Error::io(ACTION, cause));
        };
        // Only the NIC's driver sees the margins: a memory region is made of the memory alone.
        let (pages, host_page) = (self.pages_around(), page_size() as u64);
        // The driver exports whole host pages only.
        let start = pages.start - pages.start % host_page;
        let len = (pages.end.next_multiple_of(host_page) - start) as usize;
        let offset = self.addr - start;
        let mut fd = -1;
        // SAFETY: a handle of this type is an `int`.
        self.gpu.call(ACTION, |_| unsafe {
            export(&mut fd, start, len, HANDLE_DMA_BUF, 0)
        })?;
        // SAFETY: the driver opened the descriptor for this call, and keeps no claim to it.
        Ok(DmaBuf::new(unsafe { OwnedFd::from_raw_fd(fd) }, offset))
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        let release = match self.owner {
            Owner::Library => self.gpu.driver.free,
            Owner::Peer => self.gpu.driver.close_import,
            Owner::Application => return,
        };
        // It fails only if the context is lost, and the memory with it.
        // SAFETY: every copy keeps this value alive, so none is running.
        let _ = (self.gpu).call("free memory", |_| unsafe { release(self.addr) });
    }
}

/// A large page for a short run would waste the GPU's memory, or its window on the bus.
fn page_len_for(len: usize) -> usize {
    match len {
        ..LARGE_PAGE_LEN => GPU_PAGE_LEN,
        _ => LARGE_PAGE_LEN,
    }
}
