//! What passes between a donor and its successor. Later releases may add fields.

use std::ffi::OsStr;
use std::io;
use std::num::NonZeroU64;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use store_protocol::{Extent, Prepare};

use crate::DiskConfig;
use crate::disk::{Disk, JournalPreview};

/// Raised when a successor would be wrong to pass over what it does not know. A successor should
/// speak the versions of the releases before it.
pub(super) const VERSION: u32 = 2;

/// The first frame, by which a successor tells whether this is the donor that it is meant for.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct TakeoverOffer {
    #[prost(uint32, tag = "1")]
    pub(crate) version: u32,
    #[prost(fixed64, tag = "2")]
    pub(crate) donor: u64,
    /// Its engine's peer port.
    #[prost(string, tag = "3")]
    pub(crate) address: String,
    #[prost(string, tag = "4")]
    pub(crate) engine_name: String,
    #[prost(fixed64, tag = "5")]
    pub(crate) incarnation: u64,
    #[prost(message, required, tag = "6")]
    pub(crate) memory: Extent,
    #[prost(message, optional, tag = "7")]
    pub(crate) disk: Option<OfferedDisk>,
    /// If so, the secret's handshake follows.
    #[prost(bool, tag = "8")]
    pub(crate) has_secret: bool,
    #[prost(string, tag = "9")]
    pub(crate) segment_name: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct OfferedDisk {
    /// An absolute path.
    #[prost(bytes = "vec", tag = "1")]
    subfolder: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub(crate) capacity: u64,
    #[prost(uint64, optional, tag = "3")]
    pub(crate) max_objects: Option<u64>,
    #[prost(bool, tag = "4")]
    pub(crate) is_granted: bool,
    #[prost(uint64, optional, tag = "5")]
    pool_bytes: Option<u64>,
}

impl OfferedDisk {
    pub(crate) fn of(disk: &Disk) -> Self {
        let subfolder = disk.subfolder().canonicalize();
        let subfolder = subfolder.unwrap_or_else(|_| disk.subfolder().to_owned());
        let config = disk.config();
        Self {
            subfolder: subfolder.into_os_string().into_vec(),
            capacity: config.capacity,
            max_objects: config.max_objects.map(u64::from),
            is_granted: config.is_granted,
            pool_bytes: config.pool_bytes,
        }
    }

    pub(crate) fn subfolder(&self) -> PathBuf {
        OsStr::from_bytes(&self.subfolder).into()
    }

    pub(crate) async fn preview(&self, donor: u64) -> io::Result<JournalPreview> {
        let config = DiskConfig {
            folder: self.subfolder(),
            capacity: self.capacity,
            max_objects: self.max_objects.and_then(NonZeroU64::new),
            is_granted: self.is_granted,
            pool_bytes: self.pool_bytes,
        };
        JournalPreview::read(config, donor).await
    }
}

/// One byte on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Request {
    /// Answered with [`FilesReply`], and unless that refuses, with one byte that has the files.
    Files = b'F',
    /// Answered with [`Changes`](crate::core::Changes).
    Changes = b'C',
    /// Not answered. The next `Changes` are, once the donor has paused.
    Pause = b'P',
    /// Answered with [`Released`].
    Release = b'R',
}

/// The files are the memory, the sockets of the peer port, and the program's own sockets.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct FilesReply {
    #[prost(string, optional, tag = "1")]
    pub(super) refusal: Option<String>,
    #[prost(uint32, tag = "2")]
    pub(super) peer_sockets: u32,
    #[prost(uint32, tag = "3")]
    pub(super) other_sockets: u32,
}

/// What is settled only once the writers are fenced.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Released {
    #[prost(message, repeated, tag = "1")]
    pub(crate) prepared: Vec<Prepare>,
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) seals: Vec<u8>,
}
