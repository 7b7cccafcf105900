use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use transfer_engine::HugePageSize;

/// Enough for a standby to replace a master that has died, under default settings.
pub const FAILOVER_TIME: Duration = Duration::from_secs(3);

pub(crate) const MAX_MOUNTS: usize = 1024;

/// A donor's settings. Start from [`Config::new`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The bytes to lend.
    pub capacity: usize,
    /// Where they come from. Default: new memory.
    pub backing: Backing,
    /// If set, new memory is taken from the host's [reserved](transfer_engine::Memory::allocate_reserved)
    /// huge pages of this size. Default: transparent huge pages, where the kernel grants them.
    pub reserved_pages: Option<HugePageSize>,
    /// How long [`start`](crate::Donor::start) keeps trying to reach the master. Default: 10 s.
    pub join_timeout: Duration,
    /// How long the master may have been away before a [handover](crate::Donor::hand_over) stops
    /// waiting for it. With a disk that is at most [`FAILOVER_TIME`]. Default: the handover's time.
    pub outage_timeout: Option<Duration>,
    /// The name of its segment, by which puts prefer it. Default: the engine's.
    pub name: Option<String>,
    /// Where objects go when the memory is full. Default: nowhere.
    pub disk: Option<DiskConfig>,
    /// Whether, with no `disk`, it takes one that the master [gives](store_protocol::DiskGrant).
    /// Default: true.
    pub takes_granted_disk: bool,
    /// Whether a [`Successor`](crate::Successor) may take it over, if its `backing` is the default.
    /// Its memory is then [heritable](transfer_engine::Memory::allocate_heritable). Default: false.
    pub is_replaceable: bool,
}

/// The memory that a donor lends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// New memory of its own, spread over its engine's [NUMA nodes](transfer_engine::Engine::numa_nodes).
    #[default]
    Anonymous,
    /// The same, on this NUMA node for as long as that has room.
    NumaNode(u32),
    /// A [range of a file](transfer_engine::FileRange), which no other program may change meanwhile.
    /// The donor leaves as soon as it finds that one has.
    File {
        /// A regular file that not every user may write.
        path: PathBuf,
        /// Where the range starts: a multiple of the page size.
        offset: u64,
    },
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
    pub(crate) fn capacity_within(file_bytes: u64) -> u64 {
        file_bytes - file_bytes / 16
    }
}

impl Config {
    /// Lends `capacity` bytes.
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            backing: Backing::default(),
            reserved_pages: None,
            join_timeout: Duration::from_secs(10),
            outage_timeout: None,
            name: None,
            disk: None,
            takes_granted_disk: true,
            is_replaceable: false,
        }
    }
}
