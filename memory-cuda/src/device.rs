//! A GPU, as the copy layer uses it.

use std::{
    ffi::c_void,
    io,
    ptr::{self, NonNull},
};

use transport_core::{Device, Error, IpcHandle, Memory, OtherEnd, Result, copy::Piece};

use crate::{
    driver::{
        ATTRIBUTE_READ_ONLY_PINS, ATTRIBUTE_SAME_ADDRESS_WHEN_PINNED, EVENT_DISABLE_TIMING,
        HOST_FOR_ALL_GPUS, HOST_READ_ONLY, Handle, Status,
    },
    gpu::Gpu,
    memory::GpuMemory,
};

// SAFETY: `copy_pieces` waits for its stream, and pinned memory is newly allocated.
unsafe impl Device for Gpu {
    fn adopt_thread(&self) {
        self.keep_thread();
    }

    fn mark_default_stream(&self) -> Result<bool> {
        let (mark, mut is_barred) = (self.mark()?, false);
        // SAFETY: the event is never destroyed, and the other argument is valid for the call.
        self.call("use the default stream", |driver| unsafe {
            // While a blocking stream is being captured, any other use would spoil the graph.
            match (driver.is_capturing)(Handle::DEFAULT_STREAM, &mut 0) {
                Status::SUCCESS => (driver.record_event)(mark, Handle::DEFAULT_STREAM),
                status => status.unless(Status::CAPTURE_IMPLICIT, &mut is_barred),
            }
        })?;
        Ok(!is_barred)
    }

    fn has_reached_mark(&self) -> Result<bool> {
        let (mark, mut is_busy) = (self.mark()?, false);
        // SAFETY: the event is never destroyed.
        self.call("wait for the default stream", |driver| unsafe {
            (driver.query_event)(mark).unless(Status::NOT_READY, &mut is_busy)
        })?;
        Ok(!is_busy)
    }

    unsafe fn copy(&self, pieces: &[Piece], other: OtherEnd) -> Result<()> {
        match pieces {
            [] => Ok(()),
            // SAFETY: the caller vouches for the pieces.
            _ => unsafe { self.copy_pieces(pieces, other) },
        }
    }

    unsafe fn pin(&self, addr: u64, len: usize, is_writable: bool) -> Result<()> {
        let (action, flags) = match is_writable {
            true => ("pin host memory", HOST_FOR_ALL_GPUS),
            false => ("pin a peer's memory", HOST_FOR_ALL_GPUS | HOST_READ_ONLY),
        };
        let lack = |what: &str| {
            let cause = io::Error::new(io::ErrorKind::Unsupported, what);
            Err(Error::io(format!("{action} on GPU {}", self.index), cause))
        };
        if !self.has(ATTRIBUTE_SAME_ADDRESS_WHEN_PINNED)? {
            return lack("this platform would give it another address");
        }
        if !is_writable && !self.has(ATTRIBUTE_READ_ONLY_PINS)? {
            return lack("this platform pins no read-only mapping");
        }
        // SAFETY: the caller keeps the range mapped.
        self.call(action, |driver| unsafe {
            (driver.pin)(pointer(addr), len, flags)
        })
    }

    unsafe fn unpin(&self, addr: u64) {
        // It fails only if the context is lost, and the pin with it.
        // SAFETY: the caller vouches that no copy is running there.
        let _ = self.call("unpin", |driver| unsafe { (driver.unpin)(pointer(addr)) });
    }

    /// It is never freed: that would wait for the whole GPU.
    fn allocate_pinned(&self, len: usize) -> Result<NonNull<u8>> {
        let mut start = ptr::null_mut();
        // SAFETY: `start` is valid for the call.
        self.call("allocate pinned memory", |driver| unsafe {
            (driver.allocate_pinned)(&mut start, len, HOST_FOR_ALL_GPUS)
        })?;
        Ok(NonNull::new(start).expect("the driver reported success"))
    }

    fn allocate_exported(&'static self, len: usize) -> Result<(Memory, IpcHandle)> {
        let memory = GpuMemory::allocate(self, len)?;
        let handle = memory.export()?;
        Ok((Memory::on_device(memory)?, handle))
    }

    fn import(&'static self, handle: IpcHandle, len: usize) -> Result<Memory> {
        Memory::on_device(GpuMemory::import(self, handle, len)?)
    }
}

impl Gpu {
    fn mark(&self) -> Result<Handle> {
        if let Some(mark) = self.mark.get() {
            return Ok(*mark);
        }
        let mark = self.create_event(EVENT_DISABLE_TIMING)?;
        Ok(*self.mark.get_or_init(|| mark))
    }
}

fn pointer(addr: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(addr as usize)
}
