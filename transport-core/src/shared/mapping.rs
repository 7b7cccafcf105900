use std::{ffi::c_void, io, os::fd::BorrowedFd, ptr};

use rustix::{
    fs::{fstat, fstatfs},
    mm::{self, Advice, MapFlags, ProtFlags},
};

use crate::{HugePageSize, pages::HUGE_PAGE_LEN};

/// A file, mapped where its huge pages can be mapped whole. A forked child does not get it.
#[derive(Debug)]
pub(crate) struct Mapping {
    addr: usize,
    len: usize,
    reserved_pages: Option<HugePageSize>,
    /// The addresses that were set aside for it, with any room to align it.
    outer_addr: usize,
    outer_len: usize,
}

impl Mapping {
    /// All of `file`, for its owner.
    pub(super) fn writable(file: BorrowedFd<'_>, hint: usize) -> io::Result<Self> {
        let len = fstat(file)?.st_size as usize;
        let mapping = Self::new(file, len, ProtFlags::READ | ProtFlags::WRITE, hint)?;
        // Before `MADV_COLLAPSE` there was only this, which counts where `shmem_enabled` is `advise`.
        // SAFETY: the range is the mapping, and the advice changes no byte.
        let _ = unsafe { mm::madvise(pointer(mapping.addr), len, Advice::LinuxHugepage) };
        Ok(mapping)
    }

    /// It lies at `hint` if that is aligned and free.
    pub(super) fn new(
        file: BorrowedFd<'_>,
        len: usize,
        access: ProtFlags,
        hint: usize,
    ) -> io::Result<Self> {
        let mapping = match reserved_pages(file)? {
            Some(size) => Self::of_reserved_pages(file, len, access, hint, size)?,
            None => Self::aligned(file, len, access, hint)?,
        };
        // SAFETY: the range is the mapping, of which nothing else knows.
        unsafe { mm::madvise(pointer(mapping.addr), mapping.len, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    fn aligned(
        file: BorrowedFd<'_>,
        len: usize,
        access: ProtFlags,
        hint: usize,
    ) -> io::Result<Self> {
        let outer_len = len.saturating_add(HUGE_PAGE_LEN);
        let (hint, none) = (pointer(hint), ProtFlags::empty());
        // SAFETY: without `MAP_FIXED`, the call replaces no mapping.
        let outer = unsafe { mm::mmap_anonymous(hint, outer_len, none, MapFlags::PRIVATE) }?;
        let outer_addr = outer.expose_provenance();
        let mapping = Self {
            addr: outer_addr.next_multiple_of(HUGE_PAGE_LEN),
            len,
            reserved_pages: None,
            outer_addr,
            outer_len,
        };
        let (start, flags) = (pointer(mapping.addr), MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the range is inside the outer one, of which nothing else knows.
        unsafe { mm::mmap(start, len, access, flags, file, 0) }?;
        Ok(mapping)
    }

    /// The kernel aligns these itself, and fails the call if the pool is short.
    fn of_reserved_pages(
        file: BorrowedFd<'_>,
        len: usize,
        access: ProtFlags,
        hint: usize,
        size: HugePageSize,
    ) -> io::Result<Self> {
        let len = len.next_multiple_of(size.bytes());
        // SAFETY: without `MAP_FIXED`, the call replaces no mapping.
        let start = unsafe { mm::mmap(pointer(hint), len, access, MapFlags::SHARED, file, 0) }?;
        let addr = start.expose_provenance();
        Ok(Self {
            addr,
            len,
            reserved_pages: Some(size),
            outer_addr: addr,
            outer_len: len,
        })
    }

    pub(crate) fn addr(&self) -> usize {
        self.addr
    }

    /// With any padding.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn reserved_pages(&self) -> Option<HugePageSize> {
        self.reserved_pages
    }

    /// The length of its huge pages.
    pub(crate) fn page_len(&self) -> usize {
        (self.reserved_pages).map_or(HUGE_PAGE_LEN, HugePageSize::bytes)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the outer range is this value's, and whatever points into it holds this value.
        let _ = unsafe { mm::munmap(pointer(self.outer_addr), self.outer_len) };
    }
}

pub(super) fn reserved_pages(file: BorrowedFd<'_>) -> io::Result<Option<HugePageSize>> {
    let system = fstatfs(file)?;
    let is_reserved = system.f_type as u32 == libc::HUGETLBFS_MAGIC as u32;
    Ok(HugePageSize::from_bytes(system.f_bsize as u64).filter(|_| is_reserved))
}

pub(super) fn pointer(addr: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(addr)
}
