//! Lends memory, and a disk behind it, to the KV cache store.
//!
//! A donor registers memory with its engine and offers it to the master. Clients then read and
//! write that memory one-sidedly. The donor only carries out the master's orders: it fences writers,
//! keeps the manifest of what it holds and fetches copies from others, and frees nothing on its own.
//!
//! ```no_run
//! # async fn lend(engine: transfer_engine::Engine) -> Result<(), store_donor::Error> {
//! use store_donor::{Config, Donor};
//!
//! let donor = Donor::start(engine, "127.0.0.1:50051", Config::new(4 << 30)).await?;
//! // ...
//! donor.shutdown().await;
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

mod adoption;
mod backing;
mod departure;
mod disk;
mod donor;
mod fetcher;
mod grant;
mod ledger;
mod manifest;
mod memory;
pub mod mooncake;
mod mounts;
mod rescue;
mod service;
mod succession;
mod syncs;
mod witness;

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

pub use backing::Backing;
pub use departure::{Departure, FAILOVER_TIME};
#[cfg(fuzzing)]
pub use disk::fuzzing;
pub use donor::Donor;
pub use manifest::DonorUsage;
pub use mounts::{MountId, Mounts};
pub use succession::{Replacement, Successor, SuccessorListener, TakeOverError};

/// The donor's decisions without its I/O, for the project's simulation. Not a stable interface.
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation {
    pub use crate::ledger::{BadOrders, Duties, Ledger, Legacy, Spilling};
}

/// A donor's settings. Start from [`Config::new`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The bytes to lend.
    pub capacity: usize,
    /// Where they come from. Default: new memory.
    pub backing: Backing,
    /// How long [`Donor::start`] keeps trying to reach the master. Default: 10 s.
    pub join_timeout: Duration,
    /// How long the master may have been away before [`Donor::hand_over`] stops waiting for it. With
    /// a disk that is at most [`FAILOVER_TIME`]. Default: the whole of the handover's time.
    pub outage_timeout: Option<Duration>,
    /// The name of its segment, by which puts prefer it. Default: the engine's.
    pub name: Option<String>,
    /// Where objects go when the memory is full. Default: nowhere.
    pub disk: Option<DiskConfig>,
    /// Whether, with no `disk`, it takes one that the master [gives](store_protocol::DiskGrant).
    /// Default: true.
    pub takes_granted_disk: bool,
    /// Whether a [`Successor`] may take it over, if its `backing` is the default. Its memory is then
    /// [heritable](transfer_engine::Memory::allocate_heritable). Default: false.
    pub is_replaceable: bool,
}

/// A donor's share of a disk.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DiskConfig {
    /// The folder, which is made if need be. Donors may share one: each takes one of its subfolders
    /// `kvferry-0`, `kvferry-1`, …, with the objects in there, and they adopt any that is left over.
    pub folder: PathBuf,
    /// The bytes to lend, from 4 KiB to 512 TiB. They are reserved at the start. If the file system
    /// has less room, the disk is [fitted](Self::fitted), and grows to no more than this.
    pub capacity: u64,
    /// The most objects to keep there. Default: as many as fit.
    pub max_objects: Option<NonZeroU64>,
    /// Whether the master gave it.
    pub(crate) is_granted: bool,
    /// The most that the disks in `folder` and in the folders beside it take together.
    pub(crate) pool_bytes: Option<u64>,
}

impl DiskConfig {
    /// Lends `capacity` bytes in `folder`.
    pub fn new(folder: impl Into<PathBuf>, capacity: u64) -> Self {
        Self {
            folder: folder.into(),
            capacity,
            max_objects: None,
            is_granted: false,
            pool_bytes: None,
        }
    }

    /// Lends what the file system of `folder` can spare. The disk grows as it is used, and shrinks
    /// when other donors or programs need room there.
    pub fn fitted(folder: impl Into<PathBuf>) -> Self {
        Self::new(folder, store_protocol::limits::MAX_LENT_BYTES)
    }

    /// The capacity at which a disk that is full of the smallest objects takes at most `file_bytes`,
    /// with their records.
    fn capacity_within(file_bytes: u64) -> u64 {
        file_bytes - file_bytes / 16
    }
}

impl Config {
    /// Lends `capacity` bytes.
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            backing: Backing::default(),
            join_timeout: Duration::from_secs(10),
            outage_timeout: None,
            name: None,
            disk: None,
            takes_granted_disk: true,
            is_replaceable: false,
        }
    }
}

fn random_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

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
        cause: std::io::Error,
    },

    /// There are as many [`Mounts`] as there may be.
    #[error("at most {} segments can be mounted at once", mounts::MAX_MOUNTS)]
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
