//! One donor's subfolder, for as long as it holds that.

use std::fs::{self, DirBuilder, DirEntry, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use super::lock::Lock;
use super::state::{FolderState, Unusable};

const MAX_STATE_BYTES: u64 = 4096;

/// Locked by the donor that uses the files, and by the one that they belong to. Those differ when a
/// donor asks for a subfolder that another has adopted.
const USER: &str = "user.lock";
const OWNER: &str = "owner.lock";

/// The files that outlast a [discard](Folder::discard).
const REMAINS: [&str; 3] = [USER, OWNER, "store"];

pub(super) struct Folder {
    path: PathBuf,
    state_file: File,
    /// As it was at the start.
    state: FolderState,
    // Dropped in this order, so that the next owner finds no user.
    _user: Lock,
    _owner: Option<Lock>,
}

impl Folder {
    /// Becomes the owner of `path`, which is made if need be. `None` if its present owner or its user
    /// does not let go in time.
    pub(super) fn claim(
        path: &Path,
        owner_timeout: Duration,
        user_timeout: Duration,
    ) -> io::Result<Option<Self>> {
        // The objects are users' prompts.
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        match Lock::take_within(path, OWNER, owner_timeout)? {
            Some(owner) => Self::enter(path, Some(owner), user_timeout),
            None => Ok(None),
        }
    }

    /// The same for one given subfolder, which it is an error not to get.
    pub(super) fn claim_within(path: &Path, timeout: Duration) -> io::Result<Self> {
        Self::claim(path, timeout, timeout)?.ok_or_else(|| {
            let reason = format!("another donor still holds {path:?}");
            io::Error::new(io::ErrorKind::ResourceBusy, reason)
        })
    }

    /// Starts to use an unused subfolder, which is to be left once it [`is_claimed`].
    pub(super) fn adopt(path: &Path) -> io::Result<Option<Self>> {
        Self::enter(path, None, Duration::ZERO)
    }

    fn enter(path: &Path, owner: Option<Lock>, timeout: Duration) -> io::Result<Option<Self>> {
        let Some(user) = Lock::take_within(path, USER, timeout)? else {
            return Ok(None);
        };
        // This is the lock of format 1, whose donors keep out by themselves once the state is saved.
        let state_file = open_private(&path.join("state"))?;
        match state_file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let state = count_start(path, &state_file);
        state_file.unlock()?;
        Ok(Some(Self {
            path: path.to_owned(),
            state_file,
            state: state?,
            _user: user,
            _owner: owner,
        }))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn state(&self) -> FolderState {
        self.state
    }

    /// Notes the address of the master that it serves.
    pub(super) fn set_store(&self, store: &str) -> io::Result<()> {
        let file = open_private(&self.path.join("store"))?;
        file.write_all_at(store.as_bytes(), 0)?;
        file.set_len(store.len() as u64)
    }

    /// The journal and the data file, whose names are durable by then.
    pub(super) fn open_files(&self) -> io::Result<(File, File)> {
        let journal = open_private(&self.path.join("journal"))?;
        let data = open_private(&self.path.join("data"))?;
        // The page cache would only hold a second time what the donor has chosen not to.
        if let Err(error) = fcntl_setfl(&data, fcntl_getfl(&data)? | OFlags::DIRECT) {
            tracing::info!(folder = ?self.path, %error, "no direct I/O; using the page cache");
        }
        // Format 1 may have left a draft of its journal, with keys in it.
        let _ = fs::remove_file(self.path.join("journal.new"));
        File::open(&self.path)?.sync_all()?;
        File::open(self.path.join(".."))?.sync_all()?;
        Ok((journal, data))
    }

    pub(super) fn mark_joined(&self) -> io::Result<()> {
        let joined = FolderState {
            is_migrated: false,
            ..self.state
        };
        save(&self.state_file, joined)
    }

    /// Leaves nothing for the next donor, which therefore takes a new id.
    pub(super) fn discard(&self) -> io::Result<()> {
        // Either is enough, and a failing disk may take only one.
        let removed = ["state", "journal", "data"].map(|it| fs::remove_file(self.path.join(it)));
        File::open(&self.path)?.sync_all()?;
        removed.into_iter().collect()
    }

    /// Deletes an adopted subfolder, unless a donor has asked for it. One that is a link, or holds
    /// anything that no donor put there, only loses the donor's contents.
    pub(super) fn delete(&self) -> io::Result<()> {
        let Some(_owner) = Lock::try_take(&self.path, OWNER)? else {
            return Ok(());
        };
        self.discard()?;
        let is_own = |it: io::Result<DirEntry>| {
            it.is_ok_and(|it| REMAINS.iter().any(|&name| it.file_name() == name))
        };
        if self.path.is_symlink() || !fs::read_dir(&self.path)?.all(is_own) {
            return Ok(());
        }
        // Under another name, since a starting donor may make this one anew at any moment.
        let deleted = self.path.with_extension(format!("{:x}", self.state.donor));
        fs::rename(&self.path, &deleted)?;
        fs::remove_dir_all(deleted)
    }
}

/// Whether a donor has made `path` its own. A folder of the user's may have the same kind of name.
pub(super) fn has_state(path: &Path) -> bool {
    path.join("state").is_file()
}

pub(super) fn is_unused(path: &Path) -> bool {
    matches!(Lock::try_take(path, USER), Ok(Some(_)))
}

/// Whether a donor wants this subfolder for its own.
pub(crate) fn is_claimed(path: &Path) -> bool {
    matches!(Lock::try_take(path, OWNER), Ok(None))
}

pub(super) fn data_bytes(path: &Path) -> u64 {
    path.join("data").metadata().map_or(0, |it| it.len())
}

pub(super) fn store_of(path: &Path) -> Option<String> {
    let store = fs::read_to_string(path.join("store"));
    store.ok().filter(|it| !it.is_empty())
}

fn count_start(path: &Path, file: &File) -> io::Result<FolderState> {
    let mut bytes = Vec::new();
    file.take(MAX_STATE_BYTES).read_to_end(&mut bytes)?;
    let mut state = match FolderState::decode(&bytes) {
        Ok(state) => state,
        Err(reason @ Unusable::Later(_)) => {
            let advice = format!("{path:?}: {reason}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, advice));
        }
        Err(reason) => {
            if !bytes.is_empty() {
                tracing::warn!(folder = ?path, "the disk starts empty, since {reason}");
            }
            // No record of the journal is intact under another id.
            let state = FolderState::of_new_donor();
            file.set_len(state.encode().len() as u64)?;
            state
        }
    };
    state.start_count = state.start_count.saturating_add(1);
    save(file, state)?;
    Ok(state)
}

fn save(file: &File, state: FolderState) -> io::Result<()> {
    file.write_all_at(&state.encode(), 0)?;
    file.sync_data()
}

/// Opens a private file for reading and writing, and makes it if need be.
fn open_private(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::super::{ParentFolder, state};
    use super::*;

    fn claim(parent: &Path) -> io::Result<Folder> {
        ParentFolder::new(parent, "").claim(0)
    }

    #[test]
    fn a_subfolder_has_one_donor_at_a_time_and_counts_its_starts() {
        let parent = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| claim(parent.path()).unwrap());
        assert!(first.path != second.path && first.state.donor != second.state.donor);

        let (path, donor) = (second.path.clone(), second.state.donor);
        let refusal = Folder::claim_within(&path, Duration::ZERO).map(drop);
        assert_eq!(refusal.unwrap_err().kind(), io::ErrorKind::ResourceBusy);
        thread::spawn(|| drop((first, second)));
        let again = Folder::claim_within(&path, Duration::from_secs(60)).unwrap();
        assert_eq!((again.state.donor, again.state.start_count), (donor, 2));
    }

    #[test]
    fn a_flipped_bit_starts_a_new_donor_and_a_later_format_is_left_alone() {
        let parent = tempfile::tempdir().unwrap();
        let folder = claim(parent.path()).unwrap();
        let (path, donor) = (folder.path.join("state"), folder.state.donor);
        drop(folder);
        let intact = fs::read(&path).unwrap();
        for at in 0..intact.len() {
            let mut damaged = intact.clone();
            damaged[at] ^= 2;
            fs::write(&path, damaged).unwrap();
            assert_ne!(claim(parent.path()).unwrap().state.donor, donor);
        }

        let later = state::of_a_later_release();
        fs::write(&path, &later).unwrap();
        let error = claim(parent.path()).map(drop).unwrap_err();
        assert!(error.to_string().contains("later release"), "{error}");
        assert_eq!(fs::read(&path).unwrap(), later);
    }
}
