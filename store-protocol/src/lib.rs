//! The messages of the KV cache store, and the connection that carries them.
//!
//! Programs use `store-client`, `store-donor` and `store-master` instead of this crate. Only
//! [`Tenant`], [`Report`] and their parts are passed on to them. Both ends of a connection must speak
//! the same [`VERSION`].
//!
//! A connection starts with the cluster secret's handshake, if there is one, and eight magic bytes
//! from each side. After that both send frames: a big-endian `u32` length and a protobuf message,
//! [`ToMaster`] one way and [`FromMaster`] the other. The first are [`Hello`] and its answer. Calls
//! carry an id and are answered in any order.

#![forbid(unsafe_code)]

mod calls;
mod connection;
mod envelope;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod handshake;
mod hello;
mod keys;
mod leader;
pub mod limits;
mod located;
mod missed_keys;
mod mooncake;
mod objects;
mod orders;
mod ping;
mod prepare;
mod replicas;
mod report;
mod roster;
mod tenant;

pub use calls::{
    CallRef, Exists, Heartbeat, Inheritance, Located, Lookup, PutEnd, PutParams, PutStart, Remove,
    Statuses, Sweep, Swept, Usage, UsageQuery,
};
pub use connection::{ConnectionError, Receiver, Sender};
pub use envelope::{Call, FromMaster, Reason, Refusal, Reply, ToMaster};
pub use handshake::{accept, dial, refuse};
pub use hello::{ClientInfo, DiskGrant, Hello, VERSION, Welcome};
pub use keys::Keys;
pub use leader::{Superseded, dial_leader};
pub use located::Objects;
pub use missed_keys::MissedKeys;
pub use objects::{Extent, Id, Object, PinAndGroup, Pinning, Placement, Site, Status};
pub use orders::{
    Ack, Commit, DiskOffer, Fetch, Fetched, Join, Joined, Leave, Left, Load, ManifestPage, Orders,
    Spill, Synced, TenantKey, WithdrawDisk,
};
pub use ping::{Ping, Pong, Readiness};
pub use prepare::{Prepare, SEAL};
pub use replicas::{ClearReplicas, StartTask, TaskQuery, TaskReport, TaskState};
pub use report::{
    Blocks, ClientReport, DonorReport, Estimate, Miss, Report, ReportQuery, TenantReport, Traffic,
};
pub use roster::{Amendment, DonorIdentity, Member, Missed, Roster, SweepMark, View, fingerprint};
pub use tenant::{InvalidTenant, Tenant};

use std::time::Duration;

/// A duration as messages carry it, in microseconds.
pub fn micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)
}
