//! Device memory, which is cut from one sparse file so that other processes can map it.

use std::{
    ffi::{CString, c_int},
    fs::File,
    os::fd::IntoRawFd,
    process,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use crate::{
    memory::{Block, Kind, Pages},
    os::Mapping,
    queue::Job,
    stream::Stream,
    *,
};

const CAPACITY: usize = 80 << 30;

/// The arena's name is this and its owner's process id.
pub(crate) const ARENA_PREFIX: &str = "stand-in-gpu-";

pub(crate) static ARENA: LazyLock<File> = LazyLock::new(|| {
    let name = CString::new(format!("{ARENA_PREFIX}{}", process::id())).unwrap();
    os::memory_file(&name, 1 << 60).expect("a file for device memory")
});

/// Offsets are never reused, so a stale IPC handle cannot name a new allocation.
static NEXT_OFFSET: AtomicUsize = AtomicUsize::new(0);

/// How far from an allocation's start is its label: the page that holds its IPC handle.
pub(crate) fn label_distance(len: usize) -> usize {
    len.next_multiple_of(os::page_size())
}

/// The checks and the spoiling that host allocations share with those on a device.
pub(crate) fn allocate(
    len: usize,
    make: impl FnOnce() -> Result<Block, Status>,
) -> Result<usize, Status> {
    capture::require_relaxed_mode()?;
    require(len > 0, INVALID_VALUE)?;
    require(len <= CAPACITY, OUT_OF_MEMORY)?;
    let block = make()?;
    // The driver does not clear memory. Spoiling all of it would commit it.
    fill(&block, block.addr, 0xCD, len.min(64));
    memory::insert(block)
}

fn cut_from_arena(len: usize) -> Result<Block, Status> {
    let context = Some(device::current()?.index);
    let with_label = label_distance(len) + os::page_size();
    let offset = NEXT_OFFSET.fetch_add(with_label, Relaxed);
    let pages = Pages::new(Mapping::shared(&ARENA, offset, with_label)?, len)?;
    Ok(Block {
        addr: pages.addr(),
        len,
        context,
        kind: Kind::Allocated { pages, offset },
    })
}

fn fill(block: &Block, addr: usize, value: u8, len: usize) {
    assert!(block.addr <= addr && addr + len <= block.end());
    match block.pages() {
        Some(pages) if value == 0 && len == block.len => pages.bytes.discard(len),
        // SAFETY: the range is inside the block.
        _ => unsafe { block.pointer(addr).write_bytes(value, len) },
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(addr: &mut usize, len: usize) -> Status {
    call(|| allocate(len, || cut_from_arena(len)).map(|start| *addr = start))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(addr: usize) -> Status {
    call(|| {
        capture::require_relaxed_mode()?;
        memory::space().on_current_device(addr, 1)?;
        let is_own = |block: &Block| matches!(block.kind, Kind::Allocated { .. });
        let block = memory::remove(addr, "freed", is_own).ok_or(INVALID_VALUE)?;
        block.pages().unwrap().bytes.discard(usize::MAX);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(addr: usize, value: u8, len: usize, stream: usize) -> Status {
    call(|| {
        let block = memory::space().on_current_device(addr, len)?.clone();
        Stream::any(stream)?.push(Job::Fill(Box::new(move || fill(&block, addr, value, len))));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(start: &mut usize, len: &mut usize, addr: usize) -> Status {
    call(|| {
        let space = memory::space();
        let block = space.on_current_device(addr, 1)?;
        (*start, *len) = (block.addr, block.len);
        Ok(())
    })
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
        memory::space().on_current_device(addr, len)?;
        let is_aligned = (addr | len).is_multiple_of(os::page_size());
        require(is_aligned && kind == 1 && flags == 0, INVALID_VALUE)?;
        *handle = os::memory_file(c"stand-in dma-buf", len)?.into_raw_fd();
        Ok(())
    })
}
