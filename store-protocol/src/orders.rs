//! What passes between the master and a donor.

use bytes::Bytes;

use crate::{Extent, Id};

/// Offers memory. The master sends [`Orders`] from then on, and [`Joined`] once the first are done.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Join {
    /// A random number that the donor keeps when it reconnects.
    #[prost(fixed64, tag = "1")]
    pub donor: u64,
    /// The `host:port` of its engine's peer port.
    #[prost(string, tag = "2")]
    pub address: String,
    /// Its engine's incarnation.
    #[prost(fixed64, tag = "3")]
    pub incarnation: u64,
    /// The memory that it lends.
    #[prost(message, required, tag = "4")]
    pub memory: Extent,
    /// The highest epoch that it has obeyed, or zero.
    #[prost(fixed64, tag = "5")]
    pub seen_epoch: u64,
    /// How long readers may still trust guards that were granted before this join.
    #[prost(uint64, tag = "6")]
    pub guarded_micros: u64,
    /// The name of its segment, which is its engine's. If empty, the address serves.
    #[prost(string, tag = "7")]
    pub name: String,
}

/// Says that the donor's memory is part of the store.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Joined {}

/// Takes the donor's copies out of the index. Answered with [`Left`].
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Leave {}

/// Says that nothing more will be placed on the donor or read from it.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Left {
    /// Every token that may still write to its memory is below this one.
    #[prost(message, required, tag = "1")]
    pub fence_below: Id,
}

/// One step of a donor's ordered stream, carried out in the order of its fields.
///
/// With nothing to do it is a heartbeat. Always answered with an [`Ack`].
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Orders {
    /// Counts from one on each connection.
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    /// The master's clock, to be echoed.
    #[prost(uint64, tag = "2")]
    pub sent_at_micros: u64,
    /// Fence every token below this one.
    #[prost(message, optional, tag = "3")]
    pub fence_below: Option<Id>,
    /// Fence these tokens.
    #[prost(message, repeated, tag = "4")]
    pub fences: Vec<Id>,
    /// Add these copies to the manifest.
    #[prost(message, repeated, tag = "5")]
    pub commits: Vec<Commit>,
    /// Take these placements out of the manifest.
    #[prost(message, repeated, tag = "6")]
    pub forgets: Vec<Id>,
}

/// A copy whose bytes have landed, with all that an index needs to know of it.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Commit {
    /// Names the copy.
    #[prost(message, required, tag = "1")]
    pub placement: Id,
    /// The object's key.
    #[prost(bytes = "bytes", tag = "2")]
    pub key: Bytes,
    /// The object's version.
    #[prost(message, required, tag = "3")]
    pub version: Id,
    /// The object's length in bytes.
    #[prost(uint64, tag = "4")]
    pub len: u64,
    /// Where the copy lies.
    #[prost(message, repeated, tag = "5")]
    pub extents: Vec<Extent>,
}

/// Says that [`Orders`] were carried out, and promises that the donor lets no other master reuse
/// its space for one guard's length.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Ack {
    /// Echoes [`Orders::sequence`].
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    /// Echoes [`Orders::sent_at_micros`].
    #[prost(uint64, tag = "2")]
    pub sent_at_micros: u64,
}
