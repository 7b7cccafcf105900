use std::{ffi::c_uint, io, sync::OnceLock};

use transport_core::{Error, Memory, Result};

use crate::{
    Capabilities,
    driver::{Driver, MEMORY_TYPE_DEVICE, POINTER_DEVICE_ORDINAL, POINTER_MEMORY_TYPE, Status},
    gpu::Gpu,
    memory::GpuMemory,
};

/// The GPUs of this process, numbered from 0 as CUDA numbers them.
#[derive(Clone, Copy, Debug)]
pub struct Cuda {
    gpus: &'static [Gpu],
}

impl Cuda {
    /// Loads and initialises the driver. Fails if there is no driver, or no GPU.
    ///
    /// A GPU gets a context only once its memory is allocated or wrapped.
    pub fn load() -> Result<Self> {
        static GPUS: OnceLock<Vec<Gpu>> = OnceLock::new();
        if let Some(gpus) = GPUS.get() {
            return Ok(Self { gpus });
        }
        let driver = Driver::load()?;
        // SAFETY: the call takes no pointer, and may be repeated.
        let status = unsafe { (driver.init)(0) };
        let mut count = 0;
        if status != Status::NO_DEVICE {
            driver.check(status, "initialise CUDA")?;
            // SAFETY: `count` is valid for the call.
            driver.check(unsafe { (driver.device_count)(&mut count) }, "count GPUs")?;
        }
        if count == 0 {
            let reason = "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
            let cause = io::Error::new(io::ErrorKind::NotFound, reason);
            return Err(Error::io("initialise CUDA", cause));
        }
        let gpus = (0..count as u32).map(|index| Gpu::new(driver, index));
        let gpus = gpus.collect::<Result<_>>()?;
        Ok(Self {
            gpus: GPUS.get_or_init(|| gpus),
        })
    }

    /// How many GPUs there are: at least one.
    pub fn device_count(&self) -> u32 {
        self.gpus.len() as u32
    }

    /// The place of `gpu` on the bus as sysfs spells it, such as `0000:3b:00.0`.
    pub fn pci_address(&self, gpu: u32) -> Result<&'static str> {
        Ok(&self.gpu(gpu)?.pci_address)
    }

    /// Tries each of the fast ways to copy on `gpu`, which gets a context for it. This blocks.
    pub fn capabilities(&self, gpu: u32) -> Result<Capabilities> {
        self.gpu(gpu).map(Capabilities::probe)
    }

    /// Allocates `len` zeroed bytes on `gpu`. This blocks, and so does freeing them.
    pub fn allocate(&self, gpu: u32, len: usize) -> Result<Memory> {
        Memory::on_device(GpuMemory::allocate(self.gpu(gpu)?, len)?)
    }

    /// Wraps GPU memory that belongs to someone else, such as a tensor. Fails unless its first and
    /// last byte are on one GPU.
    ///
    /// Transfers wait for the default stream, so synchronise only with kernels on other streams.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `addr` must stay allocated for as long as [`Memory::from_raw`] demands,
    /// and no Rust reference to them may exist. [`Memory::with_owner`] can see to the former.
    pub unsafe fn wrap(&self, addr: u64, len: usize) -> Result<Memory> {
        let last = addr.saturating_add(len.saturating_sub(1) as u64);
        match (gpu_of(addr)?, gpu_of(last)?) {
            (Some(gpu), Some(same)) if gpu == same => {
                // SAFETY: the range is on this GPU, and the caller keeps it there.
                Memory::on_device(unsafe { GpuMemory::foreign(self.gpu(gpu)?, addr, len) }?)
            }
            _ => Err(Error::Invalid(format!(
                "the {len} bytes at {addr:#x} are not the memory of one GPU"
            ))),
        }
    }

    fn gpu(&self, gpu: u32) -> Result<&'static Gpu> {
        self.gpus.get(gpu as usize).ok_or_else(|| {
            let last = self.gpus.len() - 1;
            Error::Invalid(format!("there is no GPU {gpu}; choose from 0 to {last}"))
        })
    }
}

/// The GPU whose memory `addr` points to, or `None` for any other address, pinned ones included.
///
/// This neither loads nor initialises CUDA: a process that has not done so has no device pointers.
pub fn gpu_of(addr: u64) -> Result<Option<u32>> {
    let Some(driver) = Driver::if_loaded()? else {
        return Ok(None);
    };
    let (mut memory_type, mut gpu): (c_uint, u32) = (0, 0);
    let mut attributes = [POINTER_MEMORY_TYPE, POINTER_DEVICE_ORDINAL];
    let mut values = [(&raw mut memory_type).cast(), (&raw mut gpu).cast()];
    // SAFETY: both attributes are 32-bit integers, and `addr` is only looked up.
    let status = unsafe {
        (driver.pointer_attributes)(2, attributes.as_mut_ptr(), values.as_mut_ptr(), addr)
    };
    match status {
        Status::NOT_INITIALIZED
        | Status::STUB_LIBRARY
        | Status::NO_DEVICE
        | Status::INVALID_CONTEXT
        | Status::INVALID_VALUE => Ok(None),
        _ => {
            driver.check(status, format_args!("look up the address {addr:#x}"))?;
            Ok((memory_type == MEMORY_TYPE_DEVICE).then_some(gpu))
        }
    }
}
