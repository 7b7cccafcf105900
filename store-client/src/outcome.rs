use std::fmt;

use transport_core::Protocol;

use crate::{Buffers, Error, Result};

/// How one key of a put or a get ended. Nothing touches its buffers any more.
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "it holds the key's result and its buffers"]
pub struct Outcome<T> {
    /// After a failed get, the bytes in the buffers mean nothing. Nor do those past the length of
    /// a value that replaced a longer one during the get.
    pub result: Result<T>,
    /// The buffers that were given for this key, in the same order.
    pub buffers: Buffers,
}

impl<T> Outcome<T> {
    /// The end of a batch whose runtime shut down, and took the buffers along.
    pub(crate) fn all_closed(keys: usize) -> Vec<Self> {
        let closed = |_| Self {
            result: Err(Error::Closed),
            buffers: Buffers::default(),
        };
        (0..keys).map(closed).collect()
    }
}

/// A successful get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found {
    /// The object's length. It fills this much of the buffers, from the start. For a ranged read,
    /// the length of the ranges together.
    pub len: usize,
    /// What served it.
    pub source: Source,
}

/// What served a get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Source {
    /// A donor, over this transport.
    Transport(Protocol),
    /// The client's hot cache.
    HotCache,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transport(protocol) => protocol.fmt(f),
            Self::HotCache => f.write_str("hot cache"),
        }
    }
}

/// A successful put.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stored {
    /// The value is now the key's.
    #[non_exhaustive]
    Written {
        /// The transport that carried the first copy.
        protocol: Protocol,
        /// How many copies were written.
        replicas: u32,
    },
    /// The key had a value already, which stays.
    Duplicate,
    /// The value was evicted as it arrived, and so was not written. That happens only to the tail
    /// of a long prompt which a lookup has just missed, and which is known to return later than all
    /// that would have to give way to it. It never happens to a tenant that gets without asking first.
    Evicted,
}

/// What the master knows of a value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// Its length in bytes.
    pub len: usize,
    /// The segment of each copy, which has the name of its donor's engine.
    pub segments: Vec<String>,
    /// Where those copies lie. The ones on disk are listed only if none is in memory.
    pub tier: Tier,
    /// The place of each of those copies, in the same order.
    pub replicas: Vec<Replica>,
}

/// The place of one copy. Nothing keeps it there, so only a get can read it safely.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replica {
    /// The `host:port` of its donor's engine.
    pub engine_address: String,
    /// The address of its first byte, if it is in memory. It may go on elsewhere.
    pub addr: Option<u64>,
}

/// Where a donor keeps a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// In the memory that it lends.
    Memory,
    /// On its disk, from which a get first has it loaded.
    Disk,
}
