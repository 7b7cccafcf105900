use std::{fmt, os::fd::OwnedFd};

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
