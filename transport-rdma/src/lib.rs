//! One-sided RDMA reads and writes on reliable connections.
//!
//! [`RdmaTransport`] implements [`Transport`](transport_core::Transport) on InfiniBand and RoCE.
//! It uses every NIC it is given, probes each pair of a local and a remote NIC before trusting it
//! with data, and moves work off the pairs that fail. Its handshake is Mooncake's.
//!
//! Most programs use it through the `transfer-engine` crate. The `rdma_loopback` example uses it
//! alone.

mod acceptor;
mod cache;
mod config;
mod device;
mod drain;
mod endpoint;
mod failure;
mod gid;
mod lane;
mod link;
mod nic;
mod nic_set;
mod node;
mod pkey;
mod plan;
mod preferences;
mod registry;
mod silence;
#[cfg(feature = "simulated")]
#[doc(hidden)]
pub mod simulated;
mod survey;
mod transport;
mod watch;
mod wire;
mod worker;

#[cfg(test)]
mod tests;

pub use config::{GpuRegistration, RdmaConfig, RegistrationMode};
pub use gid::GidStatus;
pub use pkey::Pkey;
pub use survey::PortStatus;
pub use transport::RdmaTransport;
