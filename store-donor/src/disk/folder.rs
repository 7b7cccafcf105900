//! One donor's folder: its lock, and the file `state`, which says whose it is.
//!
//! That file is `kvferryD` and five little-endian `u64`: the format's version, the donor's id, its
//! life, 1 if that life closed the folder, and the CRC-64/NVME of all before.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use super::checksum;

const MAGIC: u64 = u64::from_le_bytes(*b"kvferryD");
/// Of all the files in the folder.
const VERSION: u64 = 1;
const MAX_STATE_BYTES: u64 = 4096;

/// The donors that can share a parent folder.
const MAX_FOLDERS: usize = 1024;

pub(super) struct Folder {
    path: PathBuf,
    /// Locked for as long as it is open.
    state: File,
    donor: u64,
    life: u64,
}

/// What the file `state` says.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum State {
    Known {
        donor: u64,
        life: u64,
        is_closed: bool,
    },
    Later {
        version: u64,
    },
    Damaged,
}

impl Folder {
    /// Starts a life in the first free folder under `parent`. Says whether the last one closed it.
    pub(super) fn claim(parent: &Path) -> io::Result<(Self, bool)> {
        for nth in 0..MAX_FOLDERS {
            let path = parent.join(format!("kvferry-{nth}"));
            // The objects are users' prompts.
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)?;
            let state = open(&path.join("state"))?;
            match state.try_lock() {
                Ok(()) => return Self::start_life(path, state),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Err(io::Error::other(format!(
            "{MAX_FOLDERS} donors use it already"
        )))
    }

    fn start_life(path: PathBuf, state: File) -> io::Result<(Self, bool)> {
        let mut bytes = Vec::new();
        (&state).take(MAX_STATE_BYTES).read_to_end(&mut bytes)?;
        let (donor, life, was_closed) = match decode(&bytes) {
            State::Known {
                donor,
                life,
                is_closed,
            } => (donor, life, is_closed),
            State::Later { version } => {
                let advice = format!(
                    "{path:?} has the format {version} of a later release; upgrade, or delete it"
                );
                return Err(io::Error::new(io::ErrorKind::InvalidData, advice));
            }
            State::Damaged => {
                if !bytes.is_empty() {
                    tracing::warn!(folder = ?path, "the disk's state is damaged, so it starts empty");
                }
                state.set_len(0)?;
                // No record of the journal is intact under another id.
                (crate::random_id(), 0, true)
            }
        };
        let folder = Self {
            path,
            state,
            donor,
            life: life.saturating_add(1),
        };
        folder.save(false)?;
        Ok((folder, was_closed))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn donor(&self) -> u64 {
        self.donor
    }

    pub(super) fn life(&self) -> u64 {
        self.life
    }

    pub(super) fn open_data(&self, capacity: u64) -> io::Result<File> {
        let data = open(&self.path.join("data"))?;
        if data.metadata()?.len() > capacity {
            data.set_len(capacity)?;
        }
        // The page cache would only hold a second time what the donor has chosen not to.
        if let Err(error) = fcntl_setfl(&data, fcntl_getfl(&data)? | OFlags::DIRECT) {
            tracing::info!(folder = ?self.path, %error, "no direct I/O; using the page cache");
        }
        Ok(data)
    }

    /// Leaves word that the journal, which must be durable by now, lists nothing that was forgotten.
    pub(super) fn mark_closed(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()?;
        self.save(true)
    }

    /// In place, which works on a full disk too. A torn write costs the contents and no more.
    fn save(&self, is_closed: bool) -> io::Result<()> {
        let bytes = encode(self.donor, self.life, is_closed);
        self.state.write_all_at(&bytes, 0)?;
        self.state.sync_data()
    }
}

/// Opens a private file for reading and writing, and makes it if need be.
pub(super) fn open(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)
}

pub(super) fn encode(donor: u64, life: u64, is_closed: bool) -> Vec<u8> {
    let words = [MAGIC, VERSION, donor, life, is_closed.into()];
    let mut bytes = words.map(u64::to_le_bytes).concat();
    bytes.extend(checksum(&[&bytes]).to_le_bytes());
    bytes
}

pub(super) fn decode(bytes: &[u8]) -> State {
    match intact_words(bytes).as_deref() {
        // A longer file would keep its end when it is saved in place, and be damaged from then on.
        Some(&[MAGIC, VERSION, donor, life, closed @ (0 | 1)]) if bytes.len().is_multiple_of(8) => {
            State::Known {
                donor,
                life,
                is_closed: closed == 1,
            }
        }
        Some(&[MAGIC, version, ..]) if version > VERSION => State::Later { version },
        _ => State::Damaged,
    }
}

/// The words before the checksum, if that fits them.
fn intact_words(bytes: &[u8]) -> Option<Vec<u64>> {
    let (body, stated) = bytes.split_last_chunk()?;
    let words = body.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    (checksum(&[body]) == u64::from_le_bytes(*stated)).then(|| words.collect())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_folder_has_one_donor_at_a_time_and_knows_how_the_last_life_ended() {
        let parent = tempfile::tempdir().unwrap();
        let claim = || Folder::claim(parent.path()).unwrap();
        let ((first, _), (second, _)) = (claim(), claim());
        assert!(first.path != second.path && first.donor != second.donor);

        let ids = [first.donor, second.donor];
        first.mark_closed().unwrap();
        drop((first, second));
        let again = [claim(), claim()].map(|(it, was_closed)| (it.donor, it.life, was_closed));
        assert_eq!(again, [(ids[0], 2, true), (ids[1], 2, false)]);
    }

    #[test]
    fn a_flipped_bit_starts_a_new_donor_and_a_later_format_is_left_alone() {
        let parent = tempfile::tempdir().unwrap();
        let (folder, _) = Folder::claim(parent.path()).unwrap();
        let (path, donor) = (folder.path.join("state"), folder.donor);
        drop(folder);
        let intact = fs::read(&path).unwrap();
        for at in 0..intact.len() {
            let mut damaged = intact.clone();
            damaged[at] ^= 2;
            fs::write(&path, damaged).unwrap();
            assert_ne!(Folder::claim(parent.path()).unwrap().0.donor, donor);
        }

        let mut later = [MAGIC, VERSION + 1].map(u64::to_le_bytes).concat();
        later.extend(checksum(&[&later]).to_le_bytes());
        fs::write(&path, &later).unwrap();
        let error = Folder::claim(parent.path()).map(drop).unwrap_err();
        assert!(error.to_string().contains("later release"), "{error}");
        assert_eq!(fs::read(&path).unwrap(), later);
    }
}
