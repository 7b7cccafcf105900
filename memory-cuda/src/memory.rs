use std::{
    ffi::c_uint,
    io,
    os::fd::{FromRawFd, OwnedFd},
};

use rustix::param::page_size;
use transport_core::{DeviceMemory, DmaBuf, Error, MemoryLocation, Result, Stage};

use crate::{
    driver::{Driver, HANDLE_DMA_BUF, Handle, POINTER_SYNC_MEMOPS, Status},
    gpu::Gpu,
    stage::PinnedStage,
};

/// NICs map GPU memory in pages of this length.
const GPU_PAGE_LEN: usize = 64 << 10;

#[derive(Debug)]
pub(crate) struct GpuMemory {
    gpu: &'static Gpu,
    addr: u64,
    len: usize,
    is_owned: bool,
}

impl GpuMemory {
    pub(crate) fn allocate(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let padded = len.checked_next_multiple_of(GPU_PAGE_LEN);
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
        memory.is_owned = true;
        // SAFETY: the range is the allocation.
        gpu.run("clear memory", |driver, stream| unsafe {
            (driver.fill)(addr, 0, padded, stream)
        })?;
        Ok(memory)
    }

    /// # Safety
    ///
    /// The range must be memory of `gpu` that outlives the value.
    pub(crate) unsafe fn foreign(gpu: &'static Gpu, addr: u64, len: usize) -> Result<Self> {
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
            is_owned: false,
        })
    }

    /// Copies `len` bytes at `addr` with `enqueue`, if they are part of this memory.
    fn copy(
        &self,
        addr: u64,
        len: usize,
        enqueue: impl FnOnce(&Driver, Handle) -> Status,
    ) -> Result<()> {
        let offset = addr.wrapping_sub(self.addr) as usize;
        match offset.checked_add(len) {
            _ if len == 0 => Ok(()),
            Some(end) if end <= self.len => self.gpu.run("copy", enqueue),
            _ => Err(Error::OutOfBounds {
                offset,
                len,
                buffer_len: self.len,
            }),
        }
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

    fn copy_in(&self, addr: u64, source: &[u8]) -> Result<()> {
        // SAFETY: `copy` checks the range, and waits for the end while `source` is borrowed.
        self.copy(addr, source.len(), |driver, stream| unsafe {
            (driver.copy_in)(addr, source.as_ptr(), source.len(), stream)
        })
    }

    fn copy_out(&self, addr: u64, target: &mut [u8]) -> Result<()> {
        // SAFETY: `copy` checks the range, and waits for the end while `target` is borrowed.
        self.copy(addr, target.len(), |driver, stream| unsafe {
            (driver.copy_out)(target.as_mut_ptr(), addr, target.len(), stream)
        })
    }

    fn dma_buf(&self) -> Result<DmaBuf> {
        const ACTION: &str = "export a dma-buf";
        let Some(export) = self.gpu.driver.export_range else {
            let cause = io::Error::other("the driver is older than CUDA 11.7");
            return Err(Error::io(ACTION, cause));
        };
        // The driver exports whole host pages only.
        let offset = self.addr % page_size() as u64;
        let len = (offset as usize + self.len).next_multiple_of(page_size());
        let mut fd = -1;
        // SAFETY: a handle of this type is an `int`.
        self.gpu.call(ACTION, |_| unsafe {
            export(&mut fd, self.addr - offset, len, HANDLE_DMA_BUF, 0)
        })?;
        // SAFETY: the driver opened the descriptor for this call, and keeps no claim to it.
        Ok(DmaBuf::new(unsafe { OwnedFd::from_raw_fd(fd) }, offset))
    }

    fn stage(&self) -> Option<Box<dyn Stage>> {
        Some(Box::new(PinnedStage::take(self.gpu)?))
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: every copy keeps this value alive, so none is running.
            let free = |driver: &Driver| unsafe { (driver.free)(self.addr) };
            // It fails only if the context is lost, and the memory with it.
            let _ = self.gpu.call("free memory", free);
        }
    }
}
