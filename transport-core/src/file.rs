//! A range of a file as memory, such as a pool in `/dev/shm` that another program can spare.

use std::{
    fs::File,
    hash::{BuildHasher, RandomState},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
    path::Path,
    ptr::NonNull,
};

use memmap2::MmapOptions;
use rustix::{fs::FallocateFlags, io::Errno};

use crate::{Error, Memory, Result};

/// A range of a file that is mapped, and locked against a second such use until this is dropped.
///
/// Linux cannot keep the file's other users from writing or truncating it. So the range ends in a
/// random canary, by which [`is_intact`](Self::is_intact) tells when one of them has.
#[derive(Debug)]
pub struct FileRange {
    file: File,
    canary: [u8; CANARY_BYTES],
    canary_offset: u64,
}

const CANARY_BYTES: usize = 8;

impl FileRange {
    /// Maps `len` bytes from `offset`, a multiple of the page size. The memory lacks the last eight.
    ///
    /// The range gets all its pages first, since touching one that the file system has no room
    /// for would end the process. That may block for seconds.
    pub fn map(path: &Path, offset: u64, len: usize) -> Result<(Self, Memory)> {
        let failed = |cause| Error::io(format!("map {path:?}"), cause);
        let file = File::options().read(true).write(true).open(path);
        let file = file.map_err(failed)?;
        if let Some(flaw) = flaw(&file, offset, len).map_err(failed)? {
            return Err(Error::Invalid(format!("cannot map {path:?}: {flaw}")));
        }
        lock(&file, libc::F_WRLCK, offset, len).map_err(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock => Error::Invalid(format!(
                "some of that range of {path:?} is in use already, and locked"
            )),
            _ => failed(cause),
        })?;
        match rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, offset, len as u64) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(cause) => return Err(failed(cause.into())),
        }
        let mapping = MmapOptions::new().offset(offset).len(len).map_raw(&file);
        let mapping = mapping.map_err(failed)?;
        let start = NonNull::new(mapping.as_mut_ptr()).expect("a mapping is never at zero");
        let usable = len - CANARY_BYTES;
        let canary = RandomState::new().hash_one(offset).to_ne_bytes();
        // SAFETY: the mapping has `len` bytes, and this process has no other pointer into it yet.
        // A plain write would not do, since hugetlbfs has none.
        unsafe { start.add(usable).cast().write_unaligned(canary) };
        // SAFETY: the memory owns the mapping. Its bytes are only ever copied through raw pointers,
        // so another writer of the file is no worse than a peer.
        let memory = unsafe { Memory::from_raw(start, usable) }?.with_owner(mapping);
        let range = Self {
            file,
            canary,
            canary_offset: offset + usable as u64,
        };
        Ok((range, memory))
    }

    /// False once the file was cut short, even if it has grown again, or the canary overwritten.
    pub fn is_intact(&self) -> bool {
        let mut found = [0; CANARY_BYTES];
        let read = self.file.read_exact_at(&mut found, self.canary_offset);
        read.is_ok() && found == self.canary
    }
}

impl Drop for FileRange {
    fn drop(&mut self) {
        // Closing is not enough: the mapping, or a forked child, keeps the file open.
        let _ = lock(&self.file, libc::F_UNLCK, 0, 0);
    }
}

fn flaw(file: &File, offset: u64, len: usize) -> io::Result<Option<String>> {
    let (metadata, page) = (file.metadata()?, rustix::param::page_size() as u64);
    Ok(Some(if !metadata.is_file() {
        "it is not a regular file".into()
    } else if metadata.mode() & libc::S_IWOTH != 0 {
        "every user may write it; run chmod o-w on it".into()
    } else if !offset.is_multiple_of(page) {
        format!("the offset must be a multiple of {page}")
    } else if len <= CANARY_BYTES {
        format!("the range must have over {CANARY_BYTES} bytes")
    } else if offset.saturating_add(len as u64) > metadata.len() {
        format!("the range ends past its {} bytes", metadata.len())
    } else {
        return Ok(None);
    }))
}

/// This kind of lock belongs to the open file, and so keeps apart the users within a process too.
/// A `len` of zero has no end.
fn lock(file: &File, kind: libc::c_int, offset: u64, len: usize) -> io::Result<()> {
    let range = libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: offset as libc::off_t,
        l_len: len as libc::off_t,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and the kernel only reads `range`.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const range) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
