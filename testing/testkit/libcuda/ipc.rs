//! Device memory that one process exports and another maps.

use std::{
    fs::{self, File},
    mem,
    os::{fd::AsRawFd, unix::fs::FileExt},
    process,
    sync::{LazyLock, Mutex},
    time::UNIX_EPOCH,
};

use crate::{
    allocation::{ARENA, ARENA_PREFIX, label_distance},
    memory::{Block, Kind, Pages},
    os::Mapping,
    *,
};

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

static IMPORTS: Mutex<Vec<Import>> = Mutex::new(Vec::new());

/// Tells this process from an earlier one with its id.
static EPOCH: LazyLock<usize> = LazyLock::new(|| UNIX_EPOCH.elapsed().unwrap().as_nanos() as usize);

/// A `CUipcMemHandle`. It is valid while its allocation's label holds the same bytes.
#[derive(Clone, Copy, PartialEq)]
#[repr(C, packed)]
struct Handle {
    process: usize,
    epoch: usize,
    arena_fd: usize,
    offset: usize,
    len: usize,
    unused: [u8; 24],
}

struct Import {
    handle: Handle,
    device: usize,
    addr: usize,
    openings: usize,
}

impl Handle {
    fn bytes(self) -> [u8; 64] {
        // SAFETY: the fields are integers, without padding.
        unsafe { mem::transmute(self) }
    }

    fn label(self) -> u64 {
        (self.offset + label_distance(self.len)) as u64
    }

    /// The owner's arena, if the owner and the allocation still live.
    fn arena(self) -> Option<File> {
        let (process, fd) = (self.process, self.arena_fd);
        let path = format!("/proc/{process}/fd/{fd}");
        let name = fs::read_link(&path).ok()?;
        name.to_str().filter(|name| name.contains(ARENA_PREFIX))?;
        let arena = File::options().read(true).write(true).open(path).ok()?;
        let mut label = [0; 64];
        arena.read_exact_at(&mut label, self.label()).ok()?;
        (label == self.bytes()).then_some(arena)
    }

    fn map(self, device: usize) -> Result<usize, Status> {
        let arena = self.arena().ok_or(INVALID_HANDLE)?;
        let pages = Pages::new(Mapping::shared(&arena, self.offset, self.len)?, self.len)?;
        memory::insert(Block {
            addr: pages.addr(),
            len: self.len,
            context: Some(device),
            kind: Kind::Imported { pages },
        })
    }
}

/// The handle names the whole allocation, wherever in it `addr` is.
#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(handle: &mut Handle, addr: usize) -> Status {
    call(|| {
        require(!refuses("ipc-export"), INVALID_VALUE)?;
        let space = memory::space();
        let block = space.on_current_device(addr, 1)?;
        let Kind::Allocated { offset, .. } = block.kind else {
            return Err(INVALID_VALUE);
        };
        *handle = Handle {
            process: process::id() as usize,
            epoch: *EPOCH,
            arena_fd: ARENA.as_raw_fd() as usize,
            offset,
            len: block.len,
            unused: [0; _],
        };
        let labelled = ARENA.write_all_at(&handle.bytes(), handle.label());
        labelled.map_err(|_| OUT_OF_MEMORY)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(addr: &mut usize, handle: Handle, flags: u32) -> Status {
    call(|| {
        let device = device::current()?.index;
        require(flags == LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE)?;
        require(handle.process != process::id() as usize, INVALID_CONTEXT)?;
        require(!refuses("ipc-open"), MAP_FAILED)?;
        let mut imports = IMPORTS.lock().unwrap();
        let is_same = |it: &&mut Import| it.handle == handle && it.device == device;
        if let Some(import) = imports.iter_mut().find(is_same) {
            import.openings += 1;
            *addr = import.addr;
            return Ok(());
        }
        *addr = handle.map(device)?;
        imports.push(Import {
            handle,
            device,
            addr: *addr,
            openings: 1,
        });
        counts::IMPORTS_OPEN.add(1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(addr: usize) -> Status {
    call(|| {
        let mut imports = IMPORTS.lock().unwrap();
        let index = imports.iter().position(|import| import.addr == addr);
        let import = &mut imports[index.ok_or(INVALID_VALUE)?];
        require(import.device == device::current()?.index, INVALID_CONTEXT)?;
        import.openings -= 1;
        if import.openings == 0 {
            imports.retain(|import| import.addr != addr);
            memory::remove(addr, "closed", |_| true);
            counts::IMPORTS_OPEN.subtract(1);
        }
        Ok(())
    })
}
