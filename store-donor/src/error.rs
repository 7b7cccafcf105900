use std::io;
use std::path::PathBuf;

use crate::config::MAX_MOUNTS;

/// Why a donor could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The master's address cannot be understood, or needs a feature that this build lacks.
    #[error(transparent)]
    Address(transfer_engine::metadata::Error),

    /// The memory could not be allocated or registered.
    #[error("cannot set aside the memory to lend: {0}")]
    Memory(transfer_engine::Error),

    /// The disk's folder is out of reach, or was written by a later release. It was left as it is.
    #[error("cannot keep objects in {folder:?}: {cause}")]
    #[non_exhaustive]
    Disk {
        /// The folder as it was given.
        folder: PathBuf,
        /// What is wrong with it.
        cause: io::Error,
    },

    /// There are as many [`Mounts`](crate::Mounts) as there may be.
    #[error("at most {MAX_MOUNTS} segments can be mounted at once")]
    TooManyMounts,

    /// The master did not answer in time, or turned the donor down.
    #[error("cannot join the master at {address}: {reason}")]
    Join {
        /// The master's address as it was given, less any password.
        address: String,
        /// How the last attempt ended.
        reason: String,
    },
}

impl Error {
    pub(crate) fn disk(folder: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        let folder = folder.into();
        |cause| Self::Disk { folder, cause }
    }
}
