//! The locks on a subfolder.
//!
//! Each is a POSIX record lock, the one kind that a forked child does not share. Such a lock belongs to
//! the process, and ends when that closes any descriptor of the file. So a list keeps the donors of
//! one process apart, and only the one that is on it opens the file.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, process, thread};

use parking_lot::Mutex;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

const POLL: Duration = Duration::from_millis(5);

static HELD: Mutex<BTreeSet<LockId>> = Mutex::new(BTreeSet::new());

/// A process, since a child inherits the list, a folder's device and inode, and a file's name.
type LockId = (u32, u64, u64, &'static str);

pub(super) struct Lock {
    // Dropped in this order.
    _file: File,
    _held: HeldId,
}

struct HeldId(LockId);

impl Lock {
    /// Locks the file `name`. `None` if another donor holds it, or has deleted the folder.
    pub(super) fn try_take(folder: &Path, name: &'static str) -> io::Result<Option<Self>> {
        match Self::try_take_existing(folder, name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            taken => taken,
        }
    }

    fn try_take_existing(folder: &Path, name: &'static str) -> io::Result<Option<Self>> {
        let (inode, path) = (folder.metadata()?, folder.join(name));
        let id = (process::id(), inode.dev(), inode.ino(), name);
        if !HELD.lock().insert(id) {
            return Ok(None);
        }
        let held = HeldId(id);
        let file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) if file.metadata()?.ino() == path.metadata()?.ino() => Ok(Some(Self {
                _file: file,
                _held: held,
            })),
            Ok(()) | Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn take_within(
        folder: &Path,
        name: &'static str,
        timeout: Duration,
    ) -> io::Result<Option<Self>> {
        let deadline = Instant::now() + timeout;
        loop {
            match Self::try_take(folder, name)? {
                None if Instant::now() < deadline => thread::sleep(POLL),
                lock => return Ok(lock),
            }
        }
    }
}

impl Drop for HeldId {
    fn drop(&mut self) {
        HELD.lock().remove(&self.0);
    }
}
