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
//!
//! `donor.rs` is the program's handle on the task in `service/`, which talks to the master. That
//! hands each order to `core/`, which does no I/O, and carries out the effects on the engine and on
//! `disk/`. `succession/` passes a donor to another process.

mod adoption;
mod backing;
mod config;
mod core;
mod disk;
mod donor;
mod error;
mod grant;
mod leaving;
mod memory;
pub mod mooncake;
mod mounts;
mod packed;
mod service;
mod succession;

use std::hash::{BuildHasher, RandomState};

pub use config::{Backing, Config, DiskConfig, FAILOVER_TIME};
pub use donor::Donor;
pub use error::Error;
pub use leaving::Departure;
pub use mounts::{MountId, Mounts};
pub use succession::{Replacement, Successor, SuccessorListener, TakeOverError};

pub use self::core::manifest::DonorUsage;

/// The private parsers, for the targets in `testing/fuzz`.
#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    pub use crate::{disk::fuzzing::*, succession::fuzzing::*};
}

/// The donor's decisions without its I/O, for the project's simulation. Not a stable interface.
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation {
    pub use crate::core::{BadOrders, Core, DiskContents, Effects, PendingSpill};
}

fn random_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
