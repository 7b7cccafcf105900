//! What every kvferry transport has in common: memory, requests, results and the [`Transport`]
//! trait.
//!
//! A node offers [`Region`]s of its memory and lists them in a [`SegmentDescriptor`]. A peer opens
//! a [`Link`] to it and submits batches of [`Request`]s. Each request takes its [`Buffer`]s, and the
//! [`TransferFuture`] gives them back in an [`Outcome`], on failure too. So safe code cannot
//! free or reuse memory that a NIC still holds.
//!
//! Most programs use these types through the `transfer-engine` crate. To write a transport, see
//! [`provider`].

mod address;
#[allow(unsafe_code)]
mod buffer;
#[allow(unsafe_code)]
mod buffers;
#[cfg(feature = "conformance")]
pub mod conformance;
pub mod copy;
mod descriptor;
#[allow(unsafe_code)]
mod device;
mod error;
mod faults;
#[allow(unsafe_code)]
mod file;
mod future;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod identity;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod numa;
mod operation;
mod pages;
mod protocol;
pub mod provider;
mod region;
mod request;
#[allow(unsafe_code)]
mod shared;
mod status;
mod topology;
mod transport;

pub use address::PeerAddress;
pub use buffer::{Buffer, pool::BufferPool};
pub use buffers::Buffers;
pub use descriptor::{BufferDescriptor, DeviceDescriptor, SegmentDescriptor};
pub use device::{Device, DeviceMemory, DmaBuf, IpcHandle, OtherEnd};
pub use error::{Error, Result};
pub use faults::{Faults, InjectedFault};
pub use file::FileRange;
pub use future::TransferFuture;
pub use identity::{Fence, Identity, Incarnation, LinkToken};
pub use memory::Memory;
pub use numa::eligible_numa_nodes;
pub use operation::{Access, Operation};
pub use pages::{HugePageSize, PageForecast};
pub use protocol::Protocol;
pub use region::{Region, RegionId};
pub use request::{Outcome, Request, Span};
pub use status::{PathState, PathStatus, RailStatus};
pub use topology::{LinkLayer, MemoryLocation, NicPort, PriorityMatrix, Topology};
pub use transport::{Handshake, Link, Remote, Transport};
