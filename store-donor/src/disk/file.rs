//! What the disk asks of a file. Tests put one in its place that loses power.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memmap2::{Advice, MmapMut};
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

/// The most that one call writes of zeros, and has the file system take for zeros.
const ZEROS_BYTES: u64 = 1 << 20;
const ERASE_BYTES: u64 = 64 << 20;

pub(super) trait DiskFile: Send + Sync {
    fn len(&self) -> io::Result<u64>;

    fn read(&self, into: &mut [u8], at: u64) -> io::Result<()>;

    fn write(&self, bytes: &[u8], at: u64) -> io::Result<()>;

    /// Makes the first blocks of `range` read as zeros, and says where those end. They stay reserved.
    fn erase_some(&self, range: Range<u64>) -> io::Result<u64>;

    fn sync(&self) -> io::Result<()>;

    fn write_zeros(&self, range: Range<u64>) -> io::Result<()> {
        let zeros = aligned(ZEROS_BYTES.min(range.end - range.start) as usize)?;
        let mut starts = range.clone().step_by(ZEROS_BYTES as usize);
        starts.try_for_each(|at| self.write(&zeros[..ZEROS_BYTES.min(range.end - at) as usize], at))
    }
}

impl DiskFile for File {
    fn len(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, into: &mut [u8], at: u64) -> io::Result<()> {
        self.read_exact_at(into, at)
    }

    fn write(&self, bytes: &[u8], at: u64) -> io::Result<()> {
        self.write_all_at(bytes, at)
    }

    fn erase_some(&self, Range { start, end }: Range<u64>) -> io::Result<u64> {
        let start = match seek(self, SeekFrom::Data(start)) {
            Ok(written) if written < end => written,
            Ok(_) | Err(Errno::NXIO) => return Ok(end),
            Err(error) => return Err(error.into()),
        };
        // The file may have shrunk, and must not grow again.
        let end = end.min(self.len()?);
        let (flags, len) = (FallocateFlags::ZERO_RANGE, ERASE_BYTES.min(end - start));
        if fallocate(self, flags, start, len).is_ok() {
            return Ok(start + len);
        }
        // tmpfs and NFS lack that call, and a full file system may refuse it.
        let end = end.min(start + ZEROS_BYTES);
        self.write_zeros(start..end).map(|()| end)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// Zeroed memory that suits direct I/O.
pub(super) fn aligned(len: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(len)?;
    // Only a hint, which spares most page faults.
    let _ = memory.advise(Advice::HugePage);
    Ok(memory)
}
