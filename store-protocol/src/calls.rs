//! What clients ask of the master, and its answers.

use crate::{Id, Keys, Objects, PinAndGroup, Pinning, Site, Status};

/// Asks which keys have a value, and leases those. Answered with [`Statuses`].
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Exists {
    /// The keys, in the order of their prefix.
    #[prost(message, required, tag = "1")]
    pub keys: Keys,
}

/// Asks where objects lie, and leases and guards them. Answered with [`Located`].
///
/// The guard is a [`CallRef`] under this call's id.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Lookup {
    /// The keys, in the order of their prefix.
    #[prost(message, required, tag = "1")]
    pub keys: Keys,
    /// Whether it reads again, or a further range of, what the caller has looked up before. That
    /// is no further hit.
    #[prost(bool, tag = "2")]
    pub is_repeat: bool,
}

impl Lookup {
    /// The first lookup of `keys`.
    pub fn of(keys: Keys) -> Self {
        Self {
            keys,
            is_repeat: false,
        }
    }
}

/// Reserves space for new objects. Answered with [`Located`].
///
/// The answer waits until some key has space or none is worth waiting for. A put that waits holds
/// nothing, so two cannot wait for each other. The reservation is a [`CallRef`] under this call's id.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct PutStart {
    /// The keys, in the order of their prefix.
    #[prost(message, required, tag = "1")]
    pub keys: Keys,
    /// The length of each key's value.
    #[prost(uint64, repeated, tag = "2")]
    pub lens: Vec<u64>,
    /// The copies wanted of each. Fewer are made if there are not that many donors with room.
    #[prost(uint32, tag = "3")]
    pub replicas: u32,
    /// Donors that the writer failed to reach, to be used only if no other will do.
    #[prost(fixed64, repeated, tag = "4")]
    pub avoid: Vec<u64>,
    /// Absent for a plain put.
    #[prost(message, optional, boxed, tag = "5")]
    pub params: Option<Box<PutParams>>,
}

/// What a put asks beyond its copies.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct PutParams {
    /// Whether a key that has a value gets the new one, leased or not.
    #[prost(bool, tag = "1")]
    pub replace: bool,
    /// How to keep the objects from eviction.
    #[prost(enumeration = "Pinning", tag = "2")]
    pub pinning: i32,
    /// The length of a soft pin, if not the master's.
    #[prost(uint64, optional, tag = "3")]
    pub soft_pin_micros: Option<u64>,
    /// The segments to use, best first.
    #[prost(string, repeated, tag = "4")]
    pub prefer: Vec<String>,
    /// Each key's group, or an empty id for none. If absent, a replaced value's group is kept.
    #[prost(message, optional, tag = "5")]
    pub groups: Option<Keys>,
    /// What [`Located::inherited`] has told the writer of an upsert, in the order of the keys. It
    /// counts for those that have lost their value since.
    #[prost(message, repeated, tag = "7")]
    pub inherited: Vec<Inheritance>,
}

/// The pin and group of one key of a batch, such as an upsert takes from the value that it replaces.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Inheritance {
    /// The key's position in the call.
    #[prost(uint32, tag = "1")]
    pub at: u32,
    /// For an upsert, those of that value, as far as it names no others.
    #[prost(message, required, tag = "2")]
    pub pin_and_group: PinAndGroup,
}

/// Reports a put's writes. Answered, once the donors have committed, with the [`Statuses`] of all
/// the keys of its [`PutStart`].
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct PutEnd {
    /// The id of the [`PutStart`] call.
    #[prost(uint64, tag = "1")]
    pub put: u64,
    /// The placements whose bytes are not known to have landed.
    #[prost(message, repeated, tag = "2")]
    pub failed: Vec<Id>,
}

/// Names a read guard or a reservation, to renew or release it. Never answered.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct CallRef {
    /// The id of the [`Lookup`] or [`PutStart`] call that took it.
    #[prost(uint64, tag = "1")]
    pub call: u64,
}

/// Removes objects. Answered with [`Statuses`] once their donors have forgotten them.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Remove {
    /// The keys.
    #[prost(message, required, tag = "1")]
    pub keys: Keys,
    /// Whether to remove leased objects too.
    #[prost(bool, tag = "2")]
    pub force: bool,
}

/// Visits one stretch of the index, short enough to hold up no other call. Answered with [`Swept`].
///
/// A walk from zero to the end meets once each object that is there all the while.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Sweep {
    /// Zero, or the previous answer's [`Swept::next`].
    #[prost(uint32, tag = "1")]
    pub from: u32,
    /// Whether to remove the objects, as [`Remove`] does, instead of listing their keys.
    #[prost(bool, tag = "2")]
    pub remove: bool,
    /// Whether to remove leased objects too.
    #[prost(bool, tag = "3")]
    pub force: bool,
    /// Whether the caller goes on to remove some of the keys listed. Those of absent donors are then
    /// listed too, and a donor whose keys the master does not have loses all that match `pattern`.
    #[prost(bool, tag = "4")]
    pub prepares_removal: bool,
    /// The regular expression by which it picks them, if there is one.
    #[prost(string, tag = "5")]
    pub pattern: String,
}

/// What a [`Sweep`] met.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Swept {
    /// The keys, if it was to list them.
    #[prost(message, required, tag = "1")]
    pub keys: Keys,
    /// How many objects it removed.
    #[prost(uint64, tag = "2")]
    pub removed: u64,
    /// Where the next stretch starts, unless this was the last.
    #[prost(uint32, optional, tag = "3")]
    pub next: Option<u32>,
}

/// Asks for the store's [`Usage`].
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct UsageQuery {}

/// Says that a client or a donor is alive, and what its engine holds. Never answered.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Heartbeat {
    /// The engine's incarnation, which is the same on all the connections that share it.
    #[prost(fixed64, tag = "1")]
    pub incarnation: u64,
    /// The engine's name.
    #[prost(string, tag = "2")]
    pub name: String,
    /// Its RDMA queue pairs, draining ones included.
    #[prost(uint32, tag = "3")]
    pub queue_pairs: u32,
    /// The `host:port` at which its process serves `/metrics`, if it does.
    #[prost(string, optional, tag = "4")]
    pub metrics_address: Option<String>,
}

impl Heartbeat {
    /// The heartbeat of an engine.
    pub fn new(incarnation: u64, name: &str, queue_pairs: usize) -> Self {
        Self {
            incarnation,
            name: name.into(),
            queue_pairs: queue_pairs.try_into().unwrap_or(u32::MAX),
            metrics_address: None,
        }
    }

    /// Says where the engine's process serves metrics.
    pub fn with_metrics_at(self, metrics_address: Option<String>) -> Self {
        Self {
            metrics_address,
            ..self
        }
    }
}

/// One status for each key of a call.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Statuses {
    /// In the order of the keys.
    #[prost(enumeration = "Status", repeated, tag = "1")]
    pub statuses: Vec<i32>,
}

impl FromIterator<Status> for Statuses {
    fn from_iter<I: IntoIterator<Item = Status>>(statuses: I) -> Self {
        Self {
            statuses: statuses.into_iter().map(i32::from).collect(),
        }
    }
}

/// Where to read or write each key of a call.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Located {
    /// In the order of the keys.
    #[prost(message, required, tag = "1")]
    pub objects: Objects,
    /// The donors that the placements refer to.
    #[prost(message, repeated, tag = "2")]
    pub sites: Vec<Site>,
    /// For a put, the link token to write under.
    #[prost(message, optional, tag = "3")]
    pub token: Option<Id>,
    /// What an upsert inherits and has not [named](PutParams::inherited) yet. If there is any,
    /// nothing was reserved.
    #[prost(message, repeated, tag = "4")]
    pub inherited: Vec<Inheritance>,
    /// For a put that is [prepared](crate::Prepare), the address of its seal at each site.
    #[prost(fixed64, repeated, tag = "5")]
    pub seals: Vec<u64>,
}

/// How large and how full the store is.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Usage {
    /// Donors that have joined.
    #[prost(uint64, tag = "1")]
    pub donors: u64,
    /// The memory that they lend.
    #[prost(uint64, tag = "2")]
    pub capacity_bytes: u64,
    /// The part of it that is not free.
    #[prost(uint64, tag = "3")]
    pub used_bytes: u64,
    /// Keys that have a value or an unfinished put.
    #[prost(uint64, tag = "4")]
    pub objects: u64,
    /// Objects that this master has evicted.
    #[prost(uint64, tag = "5")]
    pub evictions: u64,
    /// The disk space that the donors lend.
    #[prost(uint64, tag = "6")]
    pub disk_capacity_bytes: u64,
    /// The part of it that is not free.
    #[prost(uint64, tag = "7")]
    pub disk_used_bytes: u64,
}
