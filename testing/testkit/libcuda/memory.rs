//! The unified address space: every range that the driver knows, on a device or on the host.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    ptr,
    sync::{Arc, RwLock, RwLockReadGuard},
};

use crate::{os::Mapping, *};

static SPACE: RwLock<Space> = RwLock::new(Space(BTreeMap::new()));

/// Blocks by their addresses. They do not overlap.
pub(crate) struct Space(BTreeMap<usize, Arc<Block>>);

/// Queued copies hold the blocks that they touch.
pub(crate) struct Block {
    pub(crate) addr: usize,
    pub(crate) len: usize,
    /// The device whose context may use it, or `None` for portable host memory.
    pub(crate) context: Option<usize>,
    pub(crate) kind: Kind,
}

pub(crate) enum Kind {
    /// `offset` is its place in the arena.
    Allocated {
        pages: Pages,
        offset: usize,
    },
    Imported {
        pages: Pages,
    },
    HostAllocated {
        _pages: Mapping,
    },
    Registered {
        is_read_only: bool,
    },
}

/// Device memory. Unless the host may touch it, nothing is readable at its address.
pub(crate) struct Pages {
    pub(crate) bytes: Mapping,
    decoy: Option<Mapping>,
}

impl Pages {
    pub(crate) fn new(bytes: Mapping, len: usize) -> Result<Self, Status> {
        let is_hidden = setting("KVFERRY_STAND_IN_HOST_ACCESS", 0) == 0;
        let decoy = is_hidden.then(|| Mapping::inaccessible(len)).transpose()?;
        Ok(Self { bytes, decoy })
    }

    pub(crate) fn addr(&self) -> usize {
        self.decoy.as_ref().unwrap_or(&self.bytes).addr
    }
}

impl Block {
    /// `None` for host memory.
    pub(crate) fn pages(&self) -> Option<&Pages> {
        match &self.kind {
            Kind::Allocated { pages, .. } | Kind::Imported { pages } => Some(pages),
            Kind::HostAllocated { .. } | Kind::Registered { .. } => None,
        }
    }

    pub(crate) fn end(&self) -> usize {
        self.addr + self.len
    }

    pub(crate) fn is_visible_to(&self, device: usize) -> bool {
        self.context.is_none_or(|context| context == device)
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.kind, Kind::Registered { is_read_only: true })
    }

    /// Where the byte at `addr` really is.
    pub(crate) fn pointer(&self, addr: usize) -> *mut u8 {
        let start = self.pages().map_or(self.addr, |pages| pages.bytes.addr);
        ptr::with_exposed_provenance_mut(start + (addr - self.addr))
    }
}

impl Space {
    /// The block that holds the range, if any. The range must not be partly inside one.
    pub(crate) fn find(&self, addr: usize, len: usize) -> Result<Option<&Arc<Block>>, Status> {
        let end = addr.checked_add(len.max(1)).ok_or(INVALID_VALUE)?;
        let block = self.overlapping(addr, end);
        let is_inside = |block: &Arc<Block>| block.addr <= addr && end <= block.end();
        require(block.is_none_or(is_inside), INVALID_VALUE).map(|()| block)
    }

    /// The device memory of the current context that holds the range.
    pub(crate) fn on_current_device(&self, addr: usize, len: usize) -> Result<&Arc<Block>, Status> {
        let current = device::current()?.index;
        let block = self.find(addr, len)?.ok_or(INVALID_VALUE)?;
        require(block.pages().is_some(), INVALID_VALUE)?;
        require(block.is_visible_to(current), INVALID_CONTEXT).map(|()| block)
    }

    fn overlapping(&self, addr: usize, end: usize) -> Option<&Arc<Block>> {
        let (_, block) = self.0.range(..end).next_back()?;
        (addr < block.end()).then_some(block)
    }
}

/// No block comes or goes while this is held.
pub(crate) fn space() -> RwLockReadGuard<'static, Space> {
    SPACE.read().unwrap()
}

/// Returns the block's address.
pub(crate) fn insert(block: Block) -> Result<usize, Status> {
    let (mut space, addr) = (SPACE.write().unwrap(), block.addr);
    match space.overlapping(addr, block.end()).map(|it| &it.kind) {
        Some(Kind::Registered { .. }) => return Err(HOST_MEMORY_ALREADY_REGISTERED),
        Some(_) => return Err(INVALID_VALUE),
        None => space.0.insert(addr, Arc::new(block)),
    };
    Ok(addr)
}

/// Takes out the block that starts at `addr`, if it `is_meant`. A copy must not be using it.
pub(crate) fn remove(addr: usize, verb: &str, is_meant: impl Fn(&Block) -> bool) -> Option<Block> {
    let blocks = &mut SPACE.write().unwrap().0;
    blocks.get(&addr).filter(|block| is_meant(block))?;
    let block = Arc::into_inner(blocks.remove(&addr)?);
    Some(block.unwrap_or_else(|| panic!("{addr:#x} was {verb} during a copy")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: u32,
    attributes: *const u32,
    values: *const *mut c_int,
    addr: usize,
) -> Status {
    const MEMORY_TYPE: u32 = 2;
    const DEVICE_ORDINAL: u32 = 9;
    call(|| {
        let space = space();
        let block = space.find(addr, 1)?;
        let memory_type = block.map_or(0, |it| if it.pages().is_some() { 2 } else { 1 });
        let ordinal = block.map_or(-2, |it| it.context.unwrap_or(0) as c_int);
        for index in 0..count as usize {
            // SAFETY: both arrays hold `count` entries, and each value has its attribute's type.
            unsafe {
                let value = *values.add(index);
                match *attributes.add(index) {
                    MEMORY_TYPE => *value = memory_type,
                    DEVICE_ORDINAL => *value = ordinal,
                    _ => return Err(INVALID_VALUE),
                }
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerSetAttribute(_value: &u32, attribute: u32, addr: usize) -> Status {
    const SYNC_MEMOPS: u32 = 6;
    call(|| {
        space().on_current_device(addr, 1)?;
        require(attribute == SYNC_MEMOPS, INVALID_VALUE)
    })
}
