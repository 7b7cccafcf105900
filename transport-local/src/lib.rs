//! Reads and writes between the processes of one host, whose bytes cross no socket.
//!
//! **A read takes one copy.** The target hands a peer the sealed file behind a
//! [shared](transport_core::Memory::share) region, over a Unix socket, and the peer maps it
//! read-only. After that a read costs the target nothing.
//!
//! **A write takes two.** The writer fills a stage of its own, and the target copies from it. So
//! the target can refuse, and its memory stays sealed. Between two GPUs the stage is on a GPU too,
//! and serves reads as well.
//!
//! Any other batch fails as unsupported, so a caller with other transports first asks
//! [`Link::takes`](transport_core::Link::takes).
//!
//! ```
#![doc = include_str!("../examples/local_read.rs")]
//! ```

mod config;
mod errors;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod initiator;
mod lease;
mod slow_drop;
mod target;
mod transport;
mod wire;

pub use config::LocalConfig;
pub use te_net::auth::Secret;
pub use transport::LocalTransport;
pub use transport_core;
