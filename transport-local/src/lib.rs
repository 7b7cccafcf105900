//! Reads between the processes of one host, with one copy.
//!
//! The target hands a peer the sealed file behind a [shared](transport_core::Memory::share) region,
//! over a Unix socket, and the peer maps it read-only. After that a read costs the target nothing.
//!
//! A mapping cannot be fenced, so this is only for batches that read shared memory into host memory,
//! on links with no token. All else is handed on to a [carrier](LocalConfig::carrier).
//!
//! ```
#![doc = include_str!("../examples/local_read.rs")]
//! ```

mod config;
#[cfg(fuzzing)]
pub mod fuzzing;
mod lease;
mod reader;
mod target;
mod tasks;
mod transport;
mod wire;

pub use config::LocalConfig;
pub use te_auth::Secret;
pub use transport::LocalTransport;
pub use transport_core;
