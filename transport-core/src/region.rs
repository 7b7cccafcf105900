use std::{
    ops::Range,
    os::fd::BorrowedFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::{Access, DeviceMemory, Memory, MemoryLocation, copy::DeviceQueue, numa};

/// The unit of registration: some [`Memory`], and what peers may do with it.
///
/// A region is a shared handle that keeps the memory alive. It gives no access to the bytes: for
/// that there is the [`Buffer`](crate::Buffer) that it was made with.
#[derive(Clone, Debug)]
pub struct Region(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    id: RegionId,
    memory: Memory,
    access: Access,
}

#[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
impl Region {
    pub(crate) fn new(memory: Memory, access: Access) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = RegionId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        Self(Arc::new(Inner { id, memory, access }))
    }

    /// Tells this region from every other, including earlier ones at the same address.
    pub fn id(&self) -> RegionId {
        self.0.id
    }

    /// The address of the first byte. Peers name it in their requests.
    pub fn addr(&self) -> u64 {
        self.0.memory.addr() as u64
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.memory.len()
    }

    /// What peers may do while the region is registered.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// Where in the machine the memory was asked to be.
    pub fn location(&self) -> MemoryLocation {
        self.0.memory.location()
    }

    /// The [location](Self::location), or else the NUMA node that the kernel finds the addresses
    /// `range` on. A page that was never written has no node of its own, so pin them first.
    pub fn locate(&self, range: Range<u64>) -> MemoryLocation {
        match self.location() {
            MemoryLocation::Any if self.device().is_none() => {
                numa::node_of(range).map_or(MemoryLocation::Any, MemoryLocation::Cpu)
            }
            location => location,
        }
    }

    /// The length of the stripes of memory that is [spread](Memory::spread), or else of it all.
    pub fn stripe_len(&self) -> usize {
        self.0.memory.stripe_len().unwrap_or(self.len())
    }

    /// The device that holds the memory, if the host must not touch it.
    pub fn device(&self) -> Option<&dyn DeviceMemory> {
        self.0.memory.device()
    }

    /// The queue of that [device](Self::device).
    pub fn queue(&self) -> Option<&'static DeviceQueue> {
        self.0.memory.queue()
    }

    /// Whether the memory is [public](Memory::public).
    pub fn is_public(&self) -> bool {
        self.0.memory.is_public()
    }

    /// The sealed file behind [shared](Memory::share) memory, through which it can only be read.
    pub fn shared_file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.memory.shared()?.file())
    }

    /// The file behind [heritable](Memory::allocate_heritable) memory, through which it can be written.
    pub fn heritable_file(&self) -> Option<BorrowedFd<'_>> {
        self.0.memory.shared()?.writable_file()
    }

    /// Says that the `len` bytes at `addr` are about to be written or pinned. It changes no byte.
    ///
    /// Shared memory gets its huge pages this way, which the first time costs what zeroing them
    /// does. For other memory it does nothing.
    pub fn prepare(&self, addr: u64, len: usize) {
        if let Some(shared) = self.0.memory.shared() {
            shared.prepare(addr.wrapping_sub(self.addr()) as usize, len);
        }
    }

    /// Whether all `len` bytes at `addr` lie inside the region.
    pub fn contains(&self, addr: u64, len: u64) -> bool {
        addr.checked_sub(self.addr())
            .and_then(|offset| offset.checked_add(len))
            .is_some_and(|end| end <= self.len() as u64)
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.0.memory
    }
}

/// The identity of a [`Region`] in this process. Later regions have greater ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RegionId(u64);
