//! Where a master with no election keeps its roster.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::core::Records;
use crate::roster_format;

/// Ten times the roster of the most donors that a store takes.
const MAX_BYTES: u64 = 4 << 20;

/// The mutex is held by a write under way, which outlives a caller that stops waiting for it.
pub(crate) struct RosterFile(Arc<Mutex<LockedFile>>);

struct LockedFile {
    path: PathBuf,
    /// A file of its own, since the roster's is replaced.
    _lock: File,
}

impl RosterFile {
    /// Keeps other masters out, and reads what the last one left.
    pub(crate) async fn open(path: PathBuf) -> io::Result<(Self, Records)> {
        let open = move || {
            let file = LockedFile::open(&path)?;
            let records = file.read()?;
            Ok((Self(Arc::new(Mutex::new(file))), records))
        };
        spawn_blocking(open).await?
    }

    /// A crash at any point leaves the old content or the new.
    pub(crate) async fn replace(&self, bytes: Vec<u8>) -> io::Result<()> {
        let file = self.0.clone().lock_owned().await;
        spawn_blocking(move || file.replace(&bytes)).await?
    }

    /// Returns once another master can open it.
    pub(crate) async fn close(self) {
        drop(self.0.lock().await);
    }
}

impl LockedFile {
    fn open(path: &Path) -> io::Result<Self> {
        // A link is followed, lest it be replaced.
        let path = match path.canonicalize() {
            Ok(path) if !path.is_file() => return Err(io::Error::other("it is not a plain file")),
            Err(error) if error.kind() == ErrorKind::NotFound => match path.read_link() {
                Ok(target) => return Self::open(&path.with_file_name(target)),
                Err(_) => std::path::absolute(path)?,
            },
            found => found?,
        };
        let lock = File::create(path.with_added_extension("lock"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(io::Error::new(
                ErrorKind::ResourceBusy,
                "another master is using it; stop that one, or give each its own file",
            )),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn read(&self) -> io::Result<Records> {
        let len = match self.path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Records::Blank),
            metadata => metadata?.len(),
        };
        if len > MAX_BYTES {
            let reason = format!("it is longer than {MAX_BYTES} bytes, which no roster is");
            return Err(io::Error::new(ErrorKind::InvalidData, reason));
        }
        roster_format::decode(&fs::read(&self.path)?)
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }

    fn replace(&self, bytes: &[u8]) -> io::Result<()> {
        let draft_path = self.path.with_added_extension("new");
        let mut draft = File::create(&draft_path)?;
        draft.write_all(bytes)?;
        draft.sync_all()?;
        fs::rename(draft_path, &self.path)?;
        let folder = self.path.parent().expect("a file's full path has a folder");
        File::open(folder)?.sync_all()
    }
}
