//! The memory calls of Linux, which the standard library lacks.

use std::{
    ffi::{CStr, c_char, c_int},
    fs::File,
    os::fd::{AsRawFd, FromRawFd},
};

use crate::*;

const NONE: c_int = 0;
const READ_WRITE: c_int = 3;
const SHARED: c_int = 1;
const PRIVATE_ANONYMOUS_UNRESERVED: c_int = 0x4022;
const REMOVE: c_int = 9;
const CLOSE_ON_EXEC: u32 = 1;

unsafe extern "C" {
    fn mmap(addr: usize, len: usize, protection: c_int, flags: c_int, fd: c_int, at: i64) -> usize;
    fn munmap(addr: usize, len: usize) -> c_int;
    fn madvise(addr: usize, len: usize, advice: c_int) -> c_int;
    fn memfd_create(name: *const c_char, flags: u32) -> c_int;
    safe fn getpagesize() -> c_int;
}

/// Its pages are committed as they are touched.
pub(crate) struct Mapping {
    pub(crate) addr: usize,
    len: usize,
}

impl Mapping {
    pub(crate) fn anonymous(len: usize) -> Result<Self, Status> {
        Self::new(len, READ_WRITE, PRIVATE_ANONYMOUS_UNRESERVED, -1, 0)
    }

    pub(crate) fn inaccessible(len: usize) -> Result<Self, Status> {
        Self::new(len, NONE, PRIVATE_ANONYMOUS_UNRESERVED, -1, 0)
    }

    pub(crate) fn shared(file: &File, offset: usize, len: usize) -> Result<Self, Status> {
        Self::new(len, READ_WRITE, SHARED, file.as_raw_fd(), offset as i64)
    }

    /// Gives back the pages of the first `len` bytes of a shared mapping, which then read as zeroes.
    pub(crate) fn discard(&self, len: usize) {
        // SAFETY: the range is inside this mapping, to whose bytes there are no references.
        let result = unsafe { madvise(self.addr, len.min(self.len), REMOVE) };
        assert_eq!(result, 0, "cannot discard device memory");
    }

    fn new(
        len: usize,
        protection: c_int,
        flags: c_int,
        fd: c_int,
        at: i64,
    ) -> Result<Self, Status> {
        // SAFETY: the kernel chooses an unused address.
        let addr = unsafe { mmap(0, len, protection, flags, fd, at) };
        require(addr != usize::MAX, OUT_OF_MEMORY).map(|()| Self { addr, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's, and whatever uses it holds its block.
        unsafe { munmap(self.addr, self.len) };
    }
}

pub(crate) fn memory_file(name: &CStr, len: usize) -> Result<File, Status> {
    // SAFETY: the name is a C string.
    let fd = unsafe { memfd_create(name.as_ptr(), CLOSE_ON_EXEC) };
    require(fd >= 0, OUT_OF_MEMORY)?;
    // SAFETY: the descriptor is new.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(len as u64).map_err(|_| OUT_OF_MEMORY)?;
    Ok(file)
}

pub(crate) fn page_size() -> usize {
    getpagesize() as usize
}
