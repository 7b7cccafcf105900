//! One-sided reads and writes over TCP, in Mooncake's frames.
//!
//! A link keeps a few lasting connections to its peer and stripes large batches over them. Each
//! connection is pipelined: one vectored call carries many frames, to and from their final place in
//! memory. The target checks every range, and acknowledges a write once its last byte has landed.
//! A socket moves only host bytes: others pass through the [copy layer](transport_core::copy).
//!
//! ```
#![doc = include_str!("../examples/tcp_read.rs")]
//! ```

mod config;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod greeting;
mod initiator;
mod socket;
#[allow(unsafe_code)]
mod splice;
mod target;
mod transport;
#[allow(unsafe_code)]
mod vectored;
mod wire;

pub use config::TcpConfig;
pub use te_net::{TrustedNetworks, auth::Secret};
pub use transport::TcpTransport;
pub use transport_core;
