use std::{any::Any, io, os::fd::OwnedFd, ptr::NonNull, sync::Arc};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::io::Errno;

use crate::{
    DeviceMemory, Error, HugePageSize, MemoryLocation, Result,
    copy::{DeviceQueue, PinnedPages},
    numa,
    pages::{HUGE_PAGE_LEN, padded},
    shared::{Mapping, SharedMemory},
};

/// A store fills its memory from one end, and should come to use every node's NICs early on.
const STRIPES_PER_NODE: usize = 8;

/// A run of bytes that stays at its address: the raw material of a [`Region`](crate::Region).
#[derive(Debug)]
pub struct Memory {
    addr: usize,
    len: usize,
    location: MemoryLocation,
    stripe_len: Option<usize>,
    backing: Backing,
    /// Only for memory that outlives its users, and that nobody else would pin.
    pins: Option<PinnedPages>,
    is_public: bool,
    _owner: Option<Box<dyn Any + Send + Sync>>,
}

#[derive(Debug)]
enum Backing {
    Mapped(Arc<MmapRaw>),
    Shared(SharedMemory),
    /// Another process's shared memory, which its pins keep mapped. It never gets a buffer.
    View,
    Foreign,
    Device(Box<dyn DeviceMemory>),
}

impl Memory {
    /// Maps `len` zeroed bytes of host memory, in huge pages where the kernel grants them.
    pub fn allocate(len: usize) -> Result<Self> {
        check_len(len)?;
        let alignment = if len < HUGE_PAGE_LEN {
            1
        } else {
            HUGE_PAGE_LEN
        };
        let mapping = MmapOptions::new()
            .len(padded(len) + alignment - 1)
            .map_anon()
            .map(MmapRaw::from)
            .map_err(|cause| Error::io(format!("allocate {len} bytes"), cause))?;
        // Only a hint: a kernel without transparent huge pages refuses it.
        let _ = mapping.advise(Advice::HugePage);
        let addr = mapping.as_mut_ptr().expose_provenance();
        let addr = addr.next_multiple_of(alignment);
        Ok(Self::new(addr, len, Backing::Mapped(Arc::new(mapping))))
    }

    /// Like [`allocate`](Self::allocate), on the NUMA node `node` for as long as that has room.
    pub fn allocate_on(len: usize, node: u32) -> Result<Self> {
        let memory = Self::allocate(len)?;
        prefer_node(memory.addr, padded(len), node)?;
        Ok(Self {
            location: MemoryLocation::Cpu(node),
            ..memory
        })
    }

    /// Memory that the host cannot touch, such as a GPU's.
    pub fn on_device(device: impl DeviceMemory) -> Result<Self> {
        check_len(device.len())?;
        let (addr, len) = (device.addr() as usize, device.len());
        Ok(Self {
            location: device.location(),
            ..Self::new(addr, len, Backing::Device(Box::new(device)))
        })
    }

    /// Wraps host memory that belongs to someone else, such as a tensor.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` must be initialised, and stay valid for reads and writes from any
    /// thread while the region made from them is registered, while a request on it has no outcome,
    /// and whenever a [`Buffer`](crate::Buffer) of it is used. Their owner must hold no reference
    /// to bytes that a request, a peer or a buffer's method is using at the time.
    ///
    /// A request whose future was dropped never shows its outcome, and goes on for a moment. Where
    /// that can happen, use [`with_owner`](Self::with_owner).
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Result<Self> {
        check_len(len)?;
        let addr = start.as_ptr().expose_provenance();
        Ok(Self::new(addr, len, Backing::Foreign))
    }

    /// Keeps `owner` until nothing can touch the memory any more: its region is not registered,
    /// and its last buffer, request and handle are gone.
    ///
    /// `owner` may be dropped on a transport's thread, so that must not block or call a transport.
    pub fn with_owner(self, owner: impl Any + Send + Sync) -> Self {
        Self {
            _owner: Some(Box::new((self._owner, owner))),
            ..self
        }
    }

    /// Promises that this memory will never hold anything but what peers may read, so that
    /// transports can serve reads of it without a copy.
    ///
    /// The kernel then holds on to the pages, and nothing can recall them. A read that the peer is
    /// slow to take in sees the bytes as they are by then, even after the region was unregistered.
    /// It changes nothing for memory that the library did not allocate on the host.
    pub fn public(self) -> Self {
        Self {
            is_public: self.is_allocated(),
            ..self
        }
    }

    /// Makes this memory [public](Self::public), and such that peers on this host can map it for
    /// reading. That too cannot be recalled, so the promise holds for as long as the memory lasts.
    ///
    /// A forked child cannot use the memory. Fails, and changes nothing, if the library did not
    /// allocate it on the host, or if a sandbox or a limit forbids a memfd of its length.
    pub fn share(&mut self) -> Result<()> {
        if !self.is_allocated() {
            let reason = "only host memory that the library allocated can be shared";
            return Err(Error::Invalid(reason.to_owned()));
        }
        if self.shared().is_some() {
            return Ok(());
        }
        // No byte can have been written yet, so there is nothing to carry over.
        let shared = SharedMemory::create(self.len, None);
        let shared = shared.map_err(|why| Error::io(format!("share {} bytes", self.len), why))?;
        if let MemoryLocation::Cpu(node) = self.location {
            prefer_node(shared.addr(), padded(self.len), node)?;
        }
        (self.addr, self.is_public) = (shared.addr(), true);
        self.pins = Some(PinnedPages::new(self.addr, self.len, shared.mapping()));
        self.backing = Backing::Shared(shared);
        Ok(())
    }

    /// Allocates [shared](Self::share) memory that another process can [inherit](Self::inherit).
    ///
    /// It is not sealed against writes. A reader on this host that is root, or the same user, could
    /// get to write it; others cannot.
    pub fn allocate_heritable(len: usize) -> Result<Self> {
        check_len(len)?;
        let shared = SharedMemory::create_heritable(len, None);
        let shared = shared.map_err(|why| Error::io(format!("share {len} bytes"), why))?;
        Ok(Self::around(shared, len))
    }

    /// Allocates [shared](Self::share) memory in reserved huge pages, [spread](Self::spread) over
    /// `nodes`, and [heritable](Self::allocate_heritable) if asked.
    ///
    /// It takes all its pages at once, which blocks for as long as zeroing them does, and needs
    /// Linux 5.14. Only processes of the same user can map it, unless this one is root's.
    pub fn allocate_reserved(
        len: usize,
        size: HugePageSize,
        nodes: &[u32],
        is_heritable: bool,
    ) -> Result<Self> {
        check_len(len)?;
        let failed = |cause: io::Error| {
            let pages = len.div_ceil(size.bytes());
            let remedy = match Errno::from_io_error(&cause) {
                // They were reserved, and then could not be taken.
                Some(Errno::FAULT) => "Raise the container's limit on huge pages.".to_owned(),
                _ => size.remedy(),
            };
            let cause = io::Error::new(cause.kind(), format!("{cause}. {remedy}"));
            Error::io(format!("take {pages} reserved pages of {size}"), cause)
        };
        let shared = match is_heritable {
            true => SharedMemory::create_heritable(len, Some(size)),
            false => SharedMemory::create(len, Some(size)),
        };
        let memory = Self::around(shared.map_err(failed)?, len).spread(nodes)?;
        let shared = memory.shared().expect("it was made so");
        shared.populate().map_err(failed)?;
        Ok(memory)
    }

    /// Deals the memory out to the NUMA `nodes` in stripes, each on its node for as long as that has
    /// room. Pages that exist stay where they are, and [sharing](Self::share) must come first.
    ///
    /// With no nodes this does nothing. Else it fails unless the library allocated it on the host.
    pub fn spread(self, nodes: &[u32]) -> Result<Self> {
        let (len, page_len) = match &self.backing {
            _ if nodes.is_empty() => return Ok(self),
            Backing::Mapped(_) => (padded(self.len), HUGE_PAGE_LEN),
            Backing::Shared(shared) => (shared.mapping().len(), shared.mapping().page_len()),
            _ => {
                let reason = "only host memory that the library allocated can be spread";
                return Err(Error::Invalid(reason.to_owned()));
            }
        };
        let stripe_len = (len.div_ceil(nodes.len() * STRIPES_PER_NODE)).next_multiple_of(page_len);
        for (offset, &node) in (0..len).step_by(stripe_len).zip(nodes.iter().cycle()) {
            prefer_node(self.addr + offset, stripe_len.min(len - offset), node)?;
        }
        Ok(Self {
            location: MemoryLocation::Any,
            stripe_len: Some(stripe_len),
            ..self
        })
    }

    /// The size of its pages, if they are [reserved](Self::allocate_reserved) ones.
    pub fn reserved_pages(&self) -> Option<HugePageSize> {
        self.shared()?.mapping().reserved_pages()
    }

    /// Maps another process's [heritable file](crate::Region::heritable_file) at the address that
    /// it has there. Both can write it from then on, so they must agree on who does.
    pub fn inherit(file: OwnedFd, addr: u64, len: usize) -> Result<Self> {
        check_len(len)?;
        let shared = SharedMemory::inherit(file, addr as usize, len);
        let shared = shared.map_err(|why| Error::io(format!("inherit {len} bytes"), why))?;
        Ok(Self::around(shared, len))
    }

    fn around(shared: SharedMemory, len: usize) -> Self {
        let addr = shared.addr();
        Self {
            pins: Some(PinnedPages::new(addr, len, shared.mapping())),
            is_public: true,
            ..Self::new(addr, len, Backing::Shared(shared))
        }
    }

    /// Like [`allocate`](Self::allocate), for memory that is pinned once a device has copied it.
    pub(crate) fn allocate_pinnable(len: usize) -> Result<Self> {
        let mut memory = Self::allocate(len)?;
        if let Backing::Mapped(mapping) = &memory.backing {
            // Before Linux 5.9, a write after a fork would leave the device with the old page.
            (mapping.advise(Advice::DontFork)).map_err(|why| Error::io("allocate a stage", why))?;
            memory.pins = Some(PinnedPages::new(memory.addr, len, mapping.clone()));
        }
        Ok(memory)
    }

    /// The first `len` bytes of a read-only `mapping`.
    pub(crate) fn view(mapping: Mapping, len: usize) -> Self {
        let addr = mapping.addr();
        Self {
            pins: Some(PinnedPages::new(addr, len, Arc::new(mapping))),
            ..Self::new(addr, len, Backing::View)
        }
    }

    fn new(addr: usize, len: usize, backing: Backing) -> Self {
        Self {
            addr,
            len,
            location: MemoryLocation::Any,
            stripe_len: None,
            backing,
            pins: None,
            is_public: false,
            _owner: None,
        }
    }

    pub(crate) fn pins(&self) -> Option<&PinnedPages> {
        self.pins.as_ref()
    }

    pub(crate) fn is_writable(&self) -> bool {
        !matches!(self.backing, Backing::View)
    }

    pub(crate) fn shared(&self) -> Option<&SharedMemory> {
        match &self.backing {
            Backing::Shared(shared) => Some(shared),
            _ => None,
        }
    }

    pub(crate) fn is_public(&self) -> bool {
        self.is_public
    }

    pub(crate) fn addr(&self) -> usize {
        self.addr
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn location(&self) -> MemoryLocation {
        self.location
    }

    pub(crate) fn stripe_len(&self) -> Option<usize> {
        self.stripe_len
    }

    /// Whether this is host memory that nobody outside the library knows of.
    pub(crate) fn is_allocated(&self) -> bool {
        matches!(self.backing, Backing::Mapped(_) | Backing::Shared(_))
    }

    pub(crate) fn device(&self) -> Option<&dyn DeviceMemory> {
        match &self.backing {
            Backing::Device(device) => Some(&**device),
            _ => None,
        }
    }

    pub(crate) fn queue(&self) -> Option<&'static DeviceQueue> {
        self.device().map(DeviceMemory::queue)
    }
}

fn prefer_node(addr: usize, len: usize, node: u32) -> Result<()> {
    numa::prefer(addr, len, node)
        .map_err(|cause| Error::io(format!("allocate on NUMA node {node}"), cause))
}

fn check_len(len: usize) -> Result<()> {
    if len == 0 || isize::try_from(len).is_err() {
        let most = isize::MAX;
        return Err(Error::Invalid(format!(
            "a region holds 1 to {most} bytes, not {len}"
        )));
    }
    Ok(())
}
