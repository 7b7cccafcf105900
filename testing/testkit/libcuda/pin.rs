//! Pinned host memory: the driver's own, and ranges that are registered with it.

use std::{fs, sync::RwLock, thread, time::Duration};

use crate::{
    memory::{Block, Kind},
    os::Mapping,
    *,
};

const PORTABLE: u32 = 1;
const DEVICE_MAP: u32 = 2;
const READ_ONLY: u32 = 8;

const MAX_REGISTRATION: usize = 64 << 30;
/// A tenth of a second for each gigabyte.
const BYTES_PER_NANOSECOND: u64 = 10;

/// The lock of the whole driver, which a registration holds for as long as it takes.
static REGISTERING: RwLock<()> = RwLock::new(());

pub(crate) fn wait_for_registration() {
    drop(REGISTERING.read());
}

/// The only context in which memory with these flags counts as pinned, unless it is portable.
fn context_for(flags: u32) -> Result<Option<usize>, Status> {
    let current = device::current()?.index;
    Ok((flags & PORTABLE == 0).then_some(current))
}

/// Whether all of the range is mapped with `permissions`, which are `r` or `rw`.
fn is_mapped(mut addr: usize, end: usize, permissions: &str) -> bool {
    let maps = fs::read("/proc/self/maps").expect("the process's mappings");
    for line in String::from_utf8_lossy(&maps).lines() {
        let (range, rest) = line.split_once(' ').unwrap();
        let (first, last) = range.split_once('-').unwrap();
        let [first, last] = [first, last].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        if (first..last).contains(&addr) && rest.starts_with(permissions) {
            addr = last;
        }
    }
    addr >= end
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(addr: &mut usize, len: usize, flags: u32) -> Status {
    call(|| {
        require(flags & !(PORTABLE | DEVICE_MAP) == 0, INVALID_VALUE)?;
        require(!refuses("pinned-alloc"), OUT_OF_MEMORY)?;
        *addr = allocation::allocate(len, || {
            let pages = Mapping::anonymous(len)?;
            Ok(Block {
                addr: pages.addr,
                len,
                context: context_for(flags)?,
                kind: Kind::HostAllocated { _pages: pages },
            })
        })?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(addr: usize, len: usize, flags: u32) -> Status {
    call(|| {
        capture::require_relaxed_mode()?;
        let (context, is_read_only) = (context_for(flags)?, flags & READ_ONLY != 0);
        let unknown_flags = flags & !(PORTABLE | DEVICE_MAP | READ_ONLY);
        require(unknown_flags == 0 && len > 0, INVALID_VALUE)?;
        require(!(is_read_only && refuses("read-only-pin")), NOT_SUPPORTED)?;
        require(len <= MAX_REGISTRATION && !refuses("pin"), OUT_OF_MEMORY)?;
        let permissions = if is_read_only { "r" } else { "rw" };
        let end = addr.checked_add(len).ok_or(INVALID_VALUE)?;
        require(is_mapped(addr, end, permissions), INVALID_VALUE)?;

        let _driver = REGISTERING.write();
        thread::sleep(Duration::from_nanos(len as u64 / BYTES_PER_NANOSECOND));
        memory::insert(Block {
            addr,
            len,
            context,
            kind: Kind::Registered { is_read_only },
        })?;
        counts::REGISTERED_BYTES.add(len);
        counts::LONGEST_REGISTRATION.raise_to(len);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(addr: usize) -> Status {
    call(|| {
        capture::require_relaxed_mode()?;
        let current = device::current()?.index;
        let is_registered = |block: &Block| {
            matches!(block.kind, Kind::Registered { .. }) && block.is_visible_to(current)
        };
        let block = memory::remove(addr, "unregistered", is_registered);
        counts::REGISTERED_BYTES.subtract(block.ok_or(HOST_MEMORY_NOT_REGISTERED)?.len);
        Ok(())
    })
}
