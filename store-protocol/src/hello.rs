//! The first message in each direction.

use std::time::Duration;

use crate::Tenant;

/// The one version of the protocol that this build speaks. It rises with any change that the other
/// end must understand, so no message says what its sender is capable of.
pub const VERSION: u32 = 5;

/// The first call on a connection. Its versions keep their tags for good, so that any two releases
/// can tell each other which is the older.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Hello {
    /// The oldest protocol version that the caller speaks.
    #[prost(uint32, tag = "1")]
    pub oldest: u32,
    /// The newest.
    #[prost(uint32, tag = "2")]
    pub newest: u32,
    /// Who is calling.
    #[prost(message, required, tag = "3")]
    pub caller: ClientInfo,
}

/// What holds for all the calls of a client's connection. A donor leaves it empty.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct ClientInfo {
    /// The name of the [`Tenant`] whose keys it uses. Empty for the default one.
    #[prost(string, tag = "1")]
    pub tenant: String,
    /// The `host:port` of the engine whose memory, or else whose host's, is its own.
    #[prost(string, tag = "2")]
    pub home: String,
}

impl ClientInfo {
    /// A client of `tenant`.
    pub fn new(tenant: &Tenant, home: impl ToString) -> Self {
        Self {
            tenant: tenant.wire_name().into(),
            home: home.to_string(),
        }
    }
}

/// The answer to [`Hello`], with the master's timers.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Welcome {
    /// The length of a read guard.
    #[prost(uint64, tag = "2")]
    pub guard_micros: u64,
    /// How often a guard or reservation that is in use should be renewed.
    #[prost(uint64, tag = "3")]
    pub renew_micros: u64,
    /// The silence after which a donor and the master give each other up.
    #[prost(uint64, tag = "4")]
    pub silence_micros: u64,
    /// Whether calls wait until it has rebuilt its index.
    #[prost(bool, tag = "6")]
    pub is_rebuilding: bool,
    /// Whether a full disk may drop objects, as a donor that leaves with no master has to know.
    #[prost(bool, tag = "7")]
    pub evicts_from_disk: bool,
    /// For a donor that has no disk of its own.
    #[prost(message, optional, tag = "37")]
    pub disk: Option<DiskGrant>,
}

/// Where the donors that have no disk of their own get one when they start.
#[derive(Clone, PartialEq, Eq, prost::Message)]
#[non_exhaustive]
pub struct DiskGrant {
    /// A path on each donor's host, under which that host takes a folder.
    #[prost(string, tag = "1")]
    pub folder: String,
    /// The most that the files of one disk take.
    #[prost(uint64, optional, tag = "2")]
    pub disk_bytes: Option<u64>,
    /// The most that all the disks under `folder` take.
    #[prost(uint64, optional, tag = "3")]
    pub total_bytes: Option<u64>,
}

impl DiskGrant {
    /// Disks under `folder`, which take what their file system can spare.
    pub fn new(folder: impl Into<String>) -> Self {
        Self {
            folder: folder.into(),
            ..Self::default()
        }
    }
}

impl Welcome {
    /// How often to send a [`Heartbeat`](crate::Heartbeat).
    pub fn heartbeat_interval(&self) -> Duration {
        let quarter = Duration::from_micros(self.silence_micros / 4);
        quarter.clamp(Duration::from_millis(1), Duration::from_secs(1))
    }
}
