//! Allocations, on a device or pinned on the host.

use std::{
    collections::BTreeMap,
    ffi::{c_char, c_int},
    fs::File,
    os::fd::{FromRawFd, IntoRawFd},
    ptr,
    sync::{Arc, Mutex},
};

use crate::*;

const DEVICE_CAPACITY: usize = 80 << 30;

static BLOCKS: Mutex<BTreeMap<usize, Arc<Block>>> = Mutex::new(BTreeMap::new());

pub(crate) struct Block {
    addr: usize,
    len: usize,
    /// Where the bytes are. Unless the host may touch them, nothing is readable at `addr`.
    backing: usize,
    /// `None` for pinned host memory.
    pub(crate) device: Option<usize>,
}

/// The allocation in which `addr` lies, if there is one. The range must not run past its end.
pub(crate) fn find(addr: usize, len: usize) -> Result<Option<Arc<Block>>, Status> {
    let blocks = BLOCKS.lock().unwrap();
    match blocks.range(..=addr).next_back() {
        Some((_, block)) if addr - block.addr < block.len => {
            require(len <= block.len - (addr - block.addr), INVALID_VALUE)?;
            Ok(Some(block.clone()))
        }
        _ => Ok(None),
    }
}

/// The allocation of the current context that holds the range.
pub(crate) fn on_current_device(addr: usize, len: usize) -> Result<Arc<Block>, Status> {
    let current = device::current()?.index;
    let block = find(addr, len)?.ok_or(INVALID_VALUE)?;
    require(
        block.device.ok_or(INVALID_VALUE)? == current,
        INVALID_CONTEXT,
    )?;
    Ok(block)
}

impl Block {
    fn allocate(len: usize, device: Option<usize>) -> Result<usize, Status> {
        stream::despite_capture()?;
        require(len > 0, INVALID_VALUE)?;
        require(len <= DEVICE_CAPACITY, OUT_OF_MEMORY)?;
        let backing = map(len, READ_WRITE)?;
        let is_open = device.is_none() || setting("KVFERRY_STAND_IN_HOST_ACCESS", 0) != 0;
        let addr = if is_open { backing } else { map(len, NONE)? };
        let block = Self {
            addr,
            len,
            backing,
            device,
        };
        // The driver does not clear memory. Spoiling all of it would commit it.
        block.fill(addr, 0xCD, len.min(64));
        BLOCKS.lock().unwrap().insert(addr, Arc::new(block));
        Ok(addr)
    }

    pub(crate) fn pointer(&self, addr: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.backing + (addr - self.addr))
    }

    pub(crate) fn fill(&self, addr: usize, value: u8, len: usize) {
        // SAFETY: callers have checked the range. Dropped pages read as zeroes.
        unsafe {
            let is_cleared =
                value == 0 && len == self.len && madvise(self.backing, len, DONT_NEED) == 0;
            if !is_cleared {
                self.pointer(addr).write_bytes(value, len);
            }
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the mappings are this block's, and every queued copy holds the block.
        unsafe {
            munmap(self.backing, self.len);
            if self.addr != self.backing {
                munmap(self.addr, self.len);
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(addr: &mut usize, len: usize) -> Status {
    call(|| Block::allocate(len, Some(device::current()?.index)).map(|start| *addr = start))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(addr: &mut usize, len: usize, _flags: u32) -> Status {
    call(|| {
        device::current()?;
        Block::allocate(len, None).map(|start| *addr = start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(addr: usize) -> Status {
    call(|| {
        stream::despite_capture()?;
        on_current_device(addr, 1)?;
        let block = BLOCKS.lock().unwrap().remove(&addr).ok_or(INVALID_VALUE)?;
        assert_eq!(Arc::strong_count(&block), 1, "freed during a copy");
        Ok(())
    })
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
        let (memory_type, ordinal) = match find(addr, 1)?.map(|block| block.device) {
            None => (0, -2),
            Some(None) => (1, 0),
            Some(Some(index)) => (2, index as c_int),
        };
        for index in 0..count as usize {
            // SAFETY: both arrays hold `count` entries, and these attributes are integers.
            unsafe {
                **values.add(index) = match *attributes.add(index) {
                    MEMORY_TYPE => memory_type,
                    DEVICE_ORDINAL => ordinal,
                    _ => return Err(INVALID_VALUE),
                };
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerSetAttribute(_value: &u32, attribute: u32, addr: usize) -> Status {
    const SYNC_MEMOPS: u32 = 6;
    call(|| on_current_device(addr, 1).and(require(attribute == SYNC_MEMOPS, INVALID_VALUE)))
}

/// The descriptor is an empty file of the right length, which no NIC will take for a dma-buf.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetHandleForAddressRange(
    handle: &mut c_int,
    addr: usize,
    len: usize,
    kind: u32,
    flags: u64,
) -> Status {
    call(|| {
        on_current_device(addr, len)?;
        let is_aligned = (addr | len).is_multiple_of(getpagesize() as usize);
        require(is_aligned && kind == 1 && flags == 0, INVALID_VALUE)?;
        // SAFETY: the name is a C string.
        let fd = unsafe { memfd_create(c"stand-in dma-buf".as_ptr(), CLOSE_ON_EXEC) };
        require(fd >= 0, OUT_OF_MEMORY)?;
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(len as u64).map_err(|_| OUT_OF_MEMORY)?;
        *handle = file.into_raw_fd();
        Ok(())
    })
}

/// Pages are committed as they are touched.
fn map(len: usize, protection: c_int) -> Result<usize, Status> {
    // SAFETY: the kernel chooses an unused address.
    let addr = unsafe { mmap(0, len, protection, PRIVATE_ANONYMOUS_UNRESERVED, -1, 0) };
    require(addr != usize::MAX, OUT_OF_MEMORY).map(|()| addr)
}

const NONE: c_int = 0;
const READ_WRITE: c_int = 3;
const PRIVATE_ANONYMOUS_UNRESERVED: c_int = 0x4022;
const DONT_NEED: c_int = 4;
const CLOSE_ON_EXEC: u32 = 1;

unsafe extern "C" {
    fn mmap(addr: usize, len: usize, protection: c_int, flags: c_int, fd: c_int, at: i64) -> usize;
    fn munmap(addr: usize, len: usize) -> c_int;
    fn madvise(addr: usize, len: usize, advice: c_int) -> c_int;
    fn memfd_create(name: *const c_char, flags: u32) -> c_int;
    safe fn getpagesize() -> c_int;
}
