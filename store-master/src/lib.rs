//! The master of the KV cache store: its index, placement, leases and eviction.
//!
//! The master never sees an object's bytes. It tells clients where in the donors' memory to read
//! and write, and tells donors what they hold. Run it as `kvferry master`, or inside a process:
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), store_master::Error> {
//! use store_master::{Config, Master};
//!
//! let master = Master::start("127.0.0.1:0", Config::default()).await?;
//! println!("clients and donors connect to {}", master.address());
//! master.shutdown().await;
//! # Ok(()) }
//! ```
//!
//! Standby masters hold an [election](Config::election) in redis, or with the cargo feature `etcd`
//! in etcd. The feature `admin` adds the module `admin`, with the HTTP port of `kvferry master`.

#![forbid(unsafe_code)]

#[cfg(feature = "admin")]
pub mod admin;
mod config;
mod core;
mod events;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod keepalive;
mod leadership;
mod master;
mod metrics;
mod outbox;
mod probe;
mod roster_file;
mod roster_format;
mod server;

pub use self::core::{Segment, Stat};
pub use config::{Config, KvEvents, Quotas, TaskLimits, Watermark};
pub use events::KvEventCounts;
pub use master::{Master, Namespace, UnfinishedRemoval};
pub use metadata::MasterAddress;
pub use store_protocol::{
    Blocks, ClientReport, DiskGrant, DonorReport, Estimate, InvalidTenant, Miss, Report, Tenant,
    TenantReport, Traffic,
};
pub use te_net::{TrustedNetworks, auth::Secret};

/// The master's decisions without its I/O, for the project's simulation. Not a stable interface.
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation {
    pub use crate::core::{Core, Event, Output, SessionId, StoredRoster};
}

/// Why a master could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The address is taken, is not this host's, or is not an address.
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        /// The address as it was given.
        address: String,
        /// The system's error.
        cause: std::io::Error,
    },

    /// The election's settings are wrong, or its store turned this master down.
    #[error("cannot stand for election: {0}")]
    Election(metadata::Error),

    /// The roster file is damaged, in use or out of reach. It was left as it is.
    #[error("cannot use the roster file {path:?}: {cause}")]
    RosterFile {
        /// The path as it was given.
        path: std::path::PathBuf,
        /// What is wrong with it.
        cause: std::io::Error,
    },

    /// A setting is out of range.
    #[error("the master's {setting} must be {expected}")]
    Config {
        /// The field of [`Config`].
        setting: &'static str,
        /// The values that it takes.
        expected: &'static str,
    },
}
