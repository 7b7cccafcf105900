use std::{
    fmt,
    os::fd::OwnedFd,
    task::{Context, Poll},
};

use crate::{MemoryLocation, Result};

/// A run of memory on a device such as a GPU, which the host reaches only through these calls.
///
/// # Safety
///
/// [`addr`](Self::addr) and [`len`](Self::len) never change, and name memory that stays allocated
/// while this value lives and to which no Rust reference exists: a NIC will write there.
#[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
pub unsafe trait DeviceMemory: fmt::Debug + Send + Sync + 'static {
    /// The address of the first byte, in the process's unified address space.
    fn addr(&self) -> u64;

    /// The length in bytes.
    fn len(&self) -> usize;

    /// Which device this is.
    fn location(&self) -> MemoryLocation;

    /// The device's place on the bus, such as `0000:17:00.0`, by which the nearest NICs are found.
    fn pci_address(&self) -> Option<&str>;

    /// Copies `source` to `addr`, and returns once it is there.
    fn copy_in(&self, addr: u64, source: &[u8]) -> Result<()>;

    /// Fills `target` from `addr`.
    fn copy_out(&self, addr: u64, target: &mut [u8]) -> Result<()>;

    /// Exports the memory for NICs to import. An error sends them to the peer-memory module.
    fn dma_buf(&self) -> Result<DmaBuf>;

    /// A pinned buffer that serves all memory at this [`location`](Self::location), if one is free.
    /// It does not wait for one: the plain copies work without.
    fn stage(&self) -> Option<Box<dyn Stage>> {
        None
    }
}

/// A pinned host buffer, which a device copies to or from while the caller does other work.
///
/// # Safety
///
/// No copy is running once [`wait`](Self::wait) has returned, [`poll_done`](Self::poll_done) has
/// been ready, or the stage has been dropped.
pub unsafe trait Stage: fmt::Debug + Send {
    /// The buffer, which is never empty. Waits for the copies that are running.
    fn bytes(&mut self) -> &mut [u8];

    /// Starts copying `len` bytes from `offset` in the buffer to `addr` on the device.
    ///
    /// # Safety
    ///
    /// The range at `addr` must be part of a [`DeviceMemory`] at the stage's location, which lives
    /// until the copy has ended.
    unsafe fn start_copy_in(&mut self, addr: u64, offset: usize, len: usize);

    /// Starts copying `len` bytes from `addr` on the device to `offset` in the buffer.
    ///
    /// # Safety
    ///
    /// As for [`start_copy_in`](Self::start_copy_in).
    unsafe fn start_copy_out(&mut self, addr: u64, offset: usize, len: usize);

    /// Is ready once all copies have ended, with an error if any of them failed.
    fn poll_done(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>>;

    /// Like [`poll_done`](Self::poll_done), but blocks.
    fn wait(&mut self) -> Result<()>;
}

/// Device memory as a Linux dma-buf.
#[derive(Debug)]
#[non_exhaustive]
pub struct DmaBuf {
    /// The dma-buf, which may hold more than the memory.
    pub fd: OwnedFd,
    /// Where in it the memory starts.
    pub offset: u64,
}

impl DmaBuf {
    /// Memory that starts `offset` bytes into `fd`.
    pub fn new(fd: OwnedFd, offset: u64) -> Self {
        Self { fd, offset }
    }
}
