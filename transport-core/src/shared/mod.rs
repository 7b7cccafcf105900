//! Memory in a sealed file, which other processes can map but neither write nor cut short.
//!
//! Only heritable memory can be written by a second process: the one that its owner gives it to.

mod mapping;

use std::{
    fs, io,
    num::NonZero,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{Arc, Once},
    thread,
};

use rustix::{
    fs::{MemfdFlags, Mode, SealFlags, fchmod, fcntl_add_seals, fcntl_get_seals, fstat, fstatfs},
    mm::{self, Advice, ProtFlags},
    process::{Resource, geteuid, getrlimit},
};

pub(crate) use self::mapping::Mapping;
use self::mapping::{pointer, reserved_pages};
use crate::{
    Access, HugePageSize, Memory, Region,
    pages::{HUGE_PAGE_LEN, Trial, padded},
};

/// The C library may be older than the kernel, which has had this since 6.1.
const MADV_COLLAPSE: libc::c_int = 25;
/// So many fill the memory's bandwidth with zeros.
const MAX_POPULATING_THREADS: usize = 16;

/// Linux puts nothing here of its own accord, so a later process finds the same range free. With a
/// smaller address space the hint is ignored, and the range is only likely to be free.
const HERITABLE_HINT: u64 = 0x3000_0000_0000;

/// With these the file keeps its length, so no access to a mapping of it can fault.
const FIXED_LENGTH: SealFlags = SealFlags::SHRINK
    .union(SealFlags::GROW)
    .union(SealFlags::SEAL);

/// The owner's side: the file, and its writable mapping.
#[derive(Debug)]
pub(crate) struct SharedMemory {
    /// Nothing can be written through it.
    file: OwnedFd,
    /// Of heritable memory, the same file open for writing.
    writable_file: Option<OwnedFd>,
    mapping: Arc<Mapping>,
    /// One for each transparent huge page.
    prepared: Box<[Once]>,
}

impl SharedMemory {
    /// Memory that only this mapping can ever write.
    pub(crate) fn create(len: usize, reserved: Option<HugePageSize>) -> io::Result<Self> {
        let file = create_file(len, reserved)?;
        let mapping = Mapping::writable(file.as_fd(), 0)?;
        fcntl_add_seals(&file, FIXED_LENGTH | SealFlags::FUTURE_WRITE)?;
        Ok(Self::new(file, None, mapping))
    }

    /// A seal against writes would shut the heir out too. So readers get the file opened for
    /// reading, and its mode keeps other users from opening it again through `/proc`.
    pub(crate) fn create_heritable(len: usize, reserved: Option<HugePageSize>) -> io::Result<Self> {
        let file = create_file(len, reserved)?;
        fchmod(&file, Mode::RUSR)?;
        fcntl_add_seals(&file, FIXED_LENGTH)?;
        let hint = usize::try_from(HERITABLE_HINT).unwrap_or(0);
        Self::map_heritable(file, hint)
    }

    pub(crate) fn inherit(file: OwnedFd, addr: usize, len: usize) -> io::Result<Self> {
        check_cannot_fault(file.as_fd(), len)?;
        let memory = Self::map_heritable(file, addr)?;
        match memory.addr() == addr {
            true => Ok(memory),
            false => Err(io::Error::other("its addresses are in use in this process")),
        }
    }

    fn map_heritable(file: OwnedFd, hint: usize) -> io::Result<Self> {
        let read_only = fs::File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let mapping = Mapping::writable(file.as_fd(), hint)?;
        Ok(Self::new(read_only.into(), Some(file), mapping))
    }

    fn new(file: OwnedFd, writable_file: Option<OwnedFd>, mapping: Mapping) -> Self {
        let transparent_pages = match mapping.reserved_pages() {
            Some(_) => 0,
            None => mapping.len() / HUGE_PAGE_LEN,
        };
        Self {
            file,
            writable_file,
            mapping: Arc::new(mapping),
            prepared: (0..transparent_pages).map(|_| Once::new()).collect(),
        }
    }

    pub(crate) fn try_huge_page() -> Trial {
        match Self::create(HUGE_PAGE_LEN, None) {
            Ok(memory) => (memory.collapse(0)).map_or_else(Trial::Refused, |()| Trial::Granted),
            Err(_) => Trial::CannotShare,
        }
    }

    pub(crate) fn addr(&self) -> usize {
        self.mapping.addr()
    }

    pub(crate) fn mapping(&self) -> Arc<Mapping> {
        self.mapping.clone()
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(crate) fn writable_file(&self) -> Option<BorrowedFd<'_>> {
        self.writable_file.as_ref().map(AsFd::as_fd)
    }

    /// Most hosts give a file huge pages only on request, so this does what the first write does
    /// for private memory. Where it fails the pages are small, and only slower.
    pub(crate) fn prepare(&self, offset: usize, len: usize) {
        let end = offset.saturating_add(len).div_ceil(HUGE_PAGE_LEN);
        for index in offset / HUGE_PAGE_LEN..end.min(self.prepared.len()) {
            self.prepared[index].call_once(|| {
                // The kernel asks for another try if something held a page for a moment.
                if (self.collapse(index)).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock) {
                    let _ = self.collapse(index);
                }
            });
        }
    }

    fn collapse(&self, index: usize) -> io::Result<()> {
        let page = pointer(self.mapping.addr() + index * HUGE_PAGE_LEN);
        // SAFETY: the range is inside the mapping, and neither advice changes a byte.
        let status = unsafe {
            // The kernel collapses no range that is wholly empty, and takes the node of what is there.
            let _ = mm::madvise(page, 1, Advice::LinuxPopulateWrite);
            libc::madvise(page, HUGE_PAGE_LEN, MADV_COLLAPSE)
        };
        (status == 0)
            .then_some(())
            .ok_or_else(io::Error::last_os_error)
    }

    /// Takes every page now. A reserved one that a cgroup denied later would end the process.
    pub(crate) fn populate(&self) -> io::Result<()> {
        let (addr, len) = (self.mapping.addr(), self.mapping.len());
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let share = len.div_ceil(threads.min(MAX_POPULATING_THREADS));
        let share = share.next_multiple_of(self.mapping.page_len());
        let populate = |offset| {
            let (start, len) = (pointer(addr + offset), share.min(len - offset));
            // SAFETY: the range is inside the mapping, and the advice changes no byte.
            unsafe { mm::madvise(start, len, Advice::LinuxPopulateWrite) }
        };
        thread::scope(|scope| {
            let start =
                |offset| thread::Builder::new().spawn_scoped(scope, move || populate(offset));
            let threads: Vec<_> = (0..len).step_by(share).map(start).collect();
            (threads.into_iter())
                .try_for_each(|it| Ok(it?.join().expect("it only calls the kernel")?))
        })
    }
}

fn create_file(len: usize, reserved: Option<HugePageSize>) -> io::Result<OwnedFd> {
    let (len, pages) = match reserved.map(HugePageSize::bytes) {
        Some(page) => {
            let size = MemfdFlags::from_bits_retain(page.ilog2() << libc::MFD_HUGE_SHIFT);
            (len.next_multiple_of(page), MemfdFlags::HUGETLB | size)
        }
        None => {
            check_overcommit()?;
            (padded(len), MemfdFlags::empty())
        }
    };
    check_file_limit(len)?;
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | pages;
    let file = rustix::fs::memfd_create("kvferry", flags)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    Ok(file)
}

fn check_cannot_fault(file: BorrowedFd<'_>, len: usize) -> io::Result<()> {
    let refuse = |reason: String| Err(io::Error::new(io::ErrorKind::InvalidData, reason));
    // The seals come first, since they are what keeps the length true.
    let is_sealed = fcntl_get_seals(file).is_ok_and(|seals| seals.contains(FIXED_LENGTH));
    let (status, is_reserved) = (fstat(file)?, reserved_pages(file)?.is_some());
    let is_memory = is_reserved || fstatfs(file)?.f_type as u64 == libc::TMPFS_MAGIC as u64;
    if !is_sealed || !is_memory || (status.st_size as u64) < len as u64 {
        return refuse(format!("it is not sealed memory of {len} bytes"));
    }
    // Its owner could free a page that the pool then lacks. These two can end this process anyway.
    if is_reserved && ![0, geteuid().as_raw()].contains(&status.st_uid) {
        return refuse("it lies in another user's reserved huge pages".to_owned());
    }
    Ok(())
}

/// Past it, the kernel answers with a signal where private memory gets an error.
fn check_file_limit(len: usize) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(longest) if longest < len as u64 => {
            Err(io::Error::other("it is more than `ulimit -f` allows"))
        }
        _ => Ok(()),
    }
}

/// With strict accounting, a page that the kernel denies is a signal too.
fn check_overcommit() -> io::Result<()> {
    match fs::read("/proc/sys/vm/overcommit_memory").as_deref() {
        Ok([b'2', ..]) => Err(io::Error::other("vm.overcommit_memory is 2")),
        _ => Ok(()),
    }
}

/// Maps the first `len` bytes of another process's [shared file](Region::shared_file) for reading,
/// as the source of [copies](crate::copy). Any file that could be cut short is refused.
///
/// The bytes can change at any time, but reading them cannot fault, whatever that process does.
pub fn map_shared(file: BorrowedFd<'_>, len: usize) -> io::Result<Region> {
    check_cannot_fault(file, len)?;
    let mapping = Mapping::new(file, len, ProtFlags::READ, 0)?;
    // SAFETY: the range is the mapping, and the advice only keeps it out of core dumps.
    let _ = unsafe {
        mm::madvise(
            pointer(mapping.addr()),
            mapping.len(),
            Advice::LinuxDontDump,
        )
    };
    Ok(Region::new(Memory::view(mapping, len), Access::Local))
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Write};

    use rustix::fs::{FallocateFlags, fallocate, ftruncate, memfd_create};

    use super::*;

    const LEN: usize = 4096;

    fn assert_only_readable(mut file: File) {
        assert!(file.write(b"x").is_err());
        assert!(ftruncate(&file, 0).is_err() && ftruncate(&file, 1 << 30).is_err());
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        assert!(fallocate(&file, punch, 0, LEN as u64).is_err());
        assert!(Mapping::new(file.as_fd(), LEN, ProtFlags::WRITE, 0).is_err());

        let view = map_shared(file.as_fd(), LEN).unwrap();
        let start = pointer(view.addr() as usize);
        // SAFETY: the range is the view, which nothing uses.
        let upgraded = unsafe { mm::mprotect(start, LEN, mm::MprotectFlags::WRITE) };
        assert!(upgraded.is_err());
    }

    #[test]
    fn the_file_can_only_be_read_even_when_it_is_opened_again() {
        let memory = SharedMemory::create(LEN, None).unwrap();
        let path = format!("/proc/self/fd/{}", memory.file().as_raw_fd());
        assert_only_readable(File::options().read(true).write(true).open(path).unwrap());
        assert_only_readable(memory.file.into());
    }

    #[test]
    fn heritable_memory_is_written_by_its_heir_and_not_by_its_readers() {
        let memory = SharedMemory::create_heritable(LEN, None).unwrap();
        assert_only_readable(memory.file.try_clone().unwrap().into());
        assert_eq!(fstat(memory.file()).unwrap().st_mode & 0o777, 0o400);

        let (addr, file) = (memory.addr(), memory.writable_file.as_ref().unwrap());
        let [first, second, third] = [(); 3].map(|()| file.try_clone().unwrap());
        assert!(SharedMemory::inherit(first, addr, LEN).is_err());
        File::from(second).write_all(b"kept").unwrap();
        drop(memory);

        let heir = SharedMemory::inherit(third, addr, LEN).unwrap();
        // SAFETY: the range is inside the heir's mapping, which nothing else uses.
        let found = unsafe { pointer(addr).cast::<[u8; 4]>().replace(*b"anew") };
        assert_eq!(&found, b"kept");
        assert_only_readable(heir.file.into());
    }

    #[test]
    fn a_file_that_is_short_or_could_be_cut_short_is_not_mapped() {
        let memory = SharedMemory::create(LEN, None).unwrap();
        assert!(map_shared(memory.file(), LEN + 1).is_err());
        let unsealed = memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        for file in [unsealed, tempfile::tempfile().unwrap().into()] {
            ftruncate(&file, LEN as u64).unwrap();
            assert!(map_shared(file.as_fd(), LEN).is_err());
        }
    }
}
