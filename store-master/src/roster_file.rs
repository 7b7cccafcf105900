//! Where a master with no election keeps its roster.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::core::StoredRoster;
use crate::roster_format;

/// Several times the largest roster with its amendments.
const MAX_BYTES: u64 = 256 << 20;

/// The mutex is held by a write under way, which outlives a caller that stops waiting for it.
pub(crate) struct RosterFile(Arc<Mutex<LockedFile>>);

struct LockedFile {
    path: PathBuf,
    /// A file of its own, since the roster's is replaced.
    _lock: File,
    /// Whether the user has named it. If not, the master would rather go without than wait for it.
    is_required: bool,
    is_given_up: bool,
}

impl RosterFile {
    /// Keeps other masters out, and reads what the last one left.
    pub(crate) async fn open(path: PathBuf) -> io::Result<(Self, StoredRoster)> {
        let open = move || {
            let file = LockedFile::open(&path)?;
            let stored = file.read()?;
            Ok((Self(Arc::new(Mutex::new(file))), stored))
        };
        spawn_blocking(open).await?
    }

    /// Like [`open`](Self::open), for a file that the user has not named, and so need not be there.
    /// What cannot be read is left for the donors to supply. With `is_new`, nothing is inherited.
    pub(crate) async fn open_default(
        path: PathBuf,
        is_new: bool,
    ) -> io::Result<Option<(Self, StoredRoster)>> {
        let open = move || match LockedFile::open_default(&path, is_new) {
            Ok(file) => {
                let stored = file.read().unwrap_or_else(|error| {
                    tracing::warn!(?path, %error, "cannot read the roster; asking the donors for theirs");
                    StoredRoster::Blank
                });
                Ok(Some((Self(Arc::new(Mutex::new(file))), stored)))
            }
            Err(error) if error.kind() != ErrorKind::ResourceBusy && path.is_file() => {
                let advice = format!(
                    "{error}; a later master would believe it although it is out of date, \
                     so make its folder writable, or delete it"
                );
                Err(io::Error::new(error.kind(), advice))
            }
            Err(error) => {
                tracing::warn!(?path, %error, "cannot keep the roster, so disks do not outlive a restart of the whole cluster");
                Ok(None)
            }
        };
        spawn_blocking(open).await?
    }

    /// Replaces the content or appends to it. After a failure, only the former will do.
    pub(crate) async fn save(&self, bytes: Vec<u8>, replaces: bool) -> io::Result<()> {
        let mut file = self.0.clone().lock_owned().await;
        spawn_blocking(move || file.save(&bytes, replaces)).await?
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
            Ok(()) => Ok(Self {
                path,
                _lock: lock,
                is_required: true,
                is_given_up: false,
            }),
            Err(TryLockError::WouldBlock) => Err(io::Error::new(
                ErrorKind::ResourceBusy,
                "another master is using it; stop that one, or give each its own file",
            )),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn open_default(path: &Path, is_new: bool) -> io::Result<Self> {
        let mut folders = DirBuilder::new();
        folders
            .recursive(true)
            .mode(0o700)
            .create(path.parent().unwrap_or(path))?;
        let mut file = Self::open(path)?;
        file.is_required = false;
        // The lock's file may be writable where its folder is not.
        let draft = file.path.with_added_extension("new");
        File::create(&draft).and_then(|_| fs::remove_file(&draft))?;
        if is_new {
            file.remove()?;
        }
        Ok(file)
    }

    fn read(&self) -> io::Result<StoredRoster> {
        let len = match self.path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(StoredRoster::Blank),
            metadata => metadata?.len(),
        };
        if len > MAX_BYTES {
            let reason = format!("it is longer than {MAX_BYTES} bytes, which no roster is");
            return Err(io::Error::new(ErrorKind::InvalidData, reason));
        }
        roster_format::decode(&fs::read(&self.path)?)
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }

    fn save(&mut self, bytes: &[u8], replaces: bool) -> io::Result<()> {
        let saved = match replaces {
            _ if self.is_given_up => Ok(()),
            true => self.replace(bytes),
            false => self.append(bytes),
        };
        match saved {
            // One that stayed behind would be believed after a restart of the whole cluster.
            Err(error) if !self.is_required && self.remove().is_ok() => {
                tracing::warn!(path = ?self.path, %error, "cannot save the roster; going on with the donors' copies");
                self.is_given_up = true;
                Ok(())
            }
            saved => saved,
        }
    }

    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        let mut file = File::options().append(true).open(&self.path)?;
        file.write_all(bytes)?;
        file.sync_data()
    }

    fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| self.sync_folder()),
        }
    }

    /// A crash at any point leaves the old content or the new.
    fn replace(&self, bytes: &[u8]) -> io::Result<()> {
        let draft_path = self.path.with_added_extension("new");
        let mut draft = File::create(&draft_path)?;
        draft.write_all(bytes)?;
        draft.sync_all()?;
        fs::rename(draft_path, &self.path)?;
        self.sync_folder()
    }

    fn sync_folder(&self) -> io::Result<()> {
        let folder = self.path.parent().expect("a file's full path has a folder");
        File::open(folder)?.sync_all()
    }
}
