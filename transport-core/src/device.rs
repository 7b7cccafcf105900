//! What a kind of device, such as a GPU, gives the [copy layer](crate::copy).

use std::{fmt, os::fd::OwnedFd, ptr::NonNull};

use crate::{
    Memory, MemoryLocation, Result,
    copy::{DeviceQueue, Piece},
};

/// A run of memory on a device, which the host reaches only through its [`queue`](Self::queue).
///
/// # Safety
///
/// [`addr`](Self::addr) and [`len`](Self::len) never change, and name memory of the queue's device
/// that stays allocated while this value lives and to which no Rust reference exists: a NIC will
/// write there.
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

    /// Where the device's copies are made.
    fn queue(&self) -> &'static DeviceQueue;

    /// Exports the memory for NICs to import. An error sends them to the peer-memory module.
    fn dma_buf(&self) -> Result<DmaBuf>;
}

/// The driver of one device. Any of its calls may block, so none is for a runtime's thread.
///
/// # Safety
///
/// [`copy`](Self::copy) touches nothing but its pieces, and nothing once it has returned.
/// [`allocate_pinned`](Self::allocate_pinned) gives memory that nothing else uses.
pub unsafe trait Device: fmt::Debug + Send + Sync {
    /// Says that this thread will serve no other device, which makes its calls cheaper.
    fn adopt_thread(&self);

    /// Puts the device's one mark behind what the application has queued on the default stream.
    /// Returns `false` if the stream cannot be used just now.
    fn mark_default_stream(&self) -> Result<bool>;

    /// Whether the default stream has come to the mark.
    fn has_reached_mark(&self) -> Result<bool>;

    /// Copies `pieces`, in any order.
    ///
    /// # Safety
    ///
    /// One end of each piece is in one allocation of this device, and the other end is as `other`
    /// says. Both stay valid during the call, and no reference to a destination exists.
    unsafe fn copy(&self, pieces: &[Piece], other: OtherEnd) -> Result<()>;

    /// Lets all devices of this kind reach host memory in place, until it is unpinned.
    ///
    /// # Safety
    ///
    /// The range must stay mapped until then.
    unsafe fn pin(&self, addr: u64, len: usize, is_writable: bool) -> Result<()>;

    /// Undoes the [`pin`](Self::pin) at `addr`.
    ///
    /// # Safety
    ///
    /// No copy may be using the range.
    unsafe fn unpin(&self, addr: u64);

    /// Allocates pinned host memory that lasts as long as the process.
    fn allocate_pinned(&self, len: usize) -> Result<NonNull<u8>>;

    /// Allocates zeroed memory on the device, which whoever has the handle can read and write.
    fn allocate_exported(&'static self, len: usize) -> Result<(Memory, IpcHandle)>;

    /// Maps the first `len` bytes of what another process has exported, as memory of this device.
    fn import(&'static self, handle: IpcHandle, len: usize) -> Result<Memory>;
}

/// What a device copies its own memory to or from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OtherEnd {
    /// More of its own.
    Device,
    /// Host memory, with each piece inside one pinned range.
    Pinned,
    /// Any host memory.
    Pageable,
}

/// Names an allocation on a device to the other processes of its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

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
