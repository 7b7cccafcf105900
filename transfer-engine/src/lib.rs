//! A node that reads and writes other nodes' registered memory, over RDMA, TCP or, on one
//! host, shared memory.
//!
//! An [`Engine`] registers memory, opens [`Peer`]s by name, and submits batches of [`Request`]s to
//! them. It speaks Mooncake's wire protocols.
//!
//! ```
#![doc = include_str!("../examples/push_pages.rs")]
//! ```
//!
//! | Cargo feature | Default | Adds |
//! |---|---|---|
//! | `redis`, `http` | yes | Discovery through `redis://` and `http://` |
//! | `etcd` | no, as it needs `protoc` | Discovery through `etcd://` |
//! | `tls` | no, as it needs a C compiler | `rediss://`, and `https://` members of etcd |
//! | `rdma` | no, as it needs libibverbs | The RDMA transport |

#![forbid(unsafe_code)]

mod address;
mod config;
mod engine;
mod error;
mod lead_runtime;
mod mooncake;
mod node;
mod notify;
mod peer;
mod peer_port;
mod ports;
mod protocols;
mod resolver;
mod transfer;

pub use address::address_to_publish;
pub use config::EngineConfig;
pub use engine::Engine;
pub use error::{Error, Result};
pub use lead_runtime::{LeadRuntime, Unattended};
pub use metadata;
pub use mooncake::local_topology;
pub use notify::Notify;
pub use peer::Peer;
#[cfg(feature = "fuzzing")]
pub use peer_port::fuzzing;
pub use protocols::Protocols;
pub use te_net::{Admission, TrustedNetworks, auth::Secret};
pub use transfer::{Transfer, TransferTable};
pub use transport_core::{
    Access, Buffer, Buffers, Error as TransferError, Faults, FileRange, HugePageSize, Incarnation,
    InjectedFault, LinkToken, Memory, MemoryLocation, Operation, Outcome, PageForecast, PathState,
    PathStatus, PeerAddress, PriorityMatrix, Protocol, RailStatus, Region, Request,
    SegmentDescriptor, Span, TransferFuture,
};
#[cfg(feature = "rdma")]
pub use transport_rdma::{
    GidStatus, GpuRegistration, Pkey, PortStatus, RdmaConfig, RegistrationMode,
};
