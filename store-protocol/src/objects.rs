//! What an object is and where it lies.

use smallvec::SmallVec;

/// A name that is never given twice: a version, a placement, or a writer's link token.
///
/// Ids order by age, across masters too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Message)]
pub struct Id {
    /// The epoch of the master that issued it.
    #[prost(fixed64, tag = "1")]
    pub epoch: u64,
    /// Its number within that epoch.
    #[prost(uint64, tag = "2")]
    pub serial: u64,
}

/// What the master says about one key of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Status {
    /// What a number that is no status reads as. Never sent.
    Unknown = 0,
    /// Found, reserved, stored or removed, according to the call.
    Done = 1,
    /// No finished put has this key.
    NotFound = 2,
    /// The key has a value already, which stays.
    Exists = 3,
    /// The key was not stored this time. End the put, and start another for it.
    Again = 4,
    /// No donor can make room, because it is too small or its objects are leased or pinned.
    NoSpace = 5,
    /// A lease keeps the object from an unforced remove.
    Leased = 6,
    /// The key is empty or too long.
    InvalidKey = 7,
    /// The value has no bytes.
    EmptyValue = 8,
    /// The master holds as many objects as it may.
    IndexFull = 9,
    /// The key's group has as many members as it may.
    GroupFull = 10,
    /// The value is on its way into memory, from a disk or from an upsert. Ask again, with
    /// [`AwaitLookup`](crate::Call::AwaitLookup).
    Loading = 11,
    /// The tenant has no quota, or none of its own objects can make room within it.
    OverQuota = 12,
    /// The value was not stored, since all that could give way to it is likely to be used sooner.
    Declined = 13,
}

impl Status {
    /// Reads a status as it came over the wire.
    pub fn from_wire(status: i32) -> Self {
        Self::try_from(status).unwrap_or(Self::Unknown)
    }
}

/// One key's part of a [`Located`](crate::Located).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    /// The other fields are set only if this is [`Status::Done`].
    pub status: Status,
    /// Names these bytes under this key.
    pub version: Id,
    /// The value's length in bytes.
    pub len: u64,
    /// Its copies, each on another donor.
    pub placements: SmallVec<[Placement; 1]>,
}

impl From<Status> for Object {
    fn from(status: Status) -> Self {
        Self {
            status,
            version: Id::default(),
            len: 0,
            placements: SmallVec::new(),
        }
    }
}

/// An object's pin and group.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct PinAndGroup {
    /// Its pin.
    #[prost(enumeration = "Pinning", tag = "1")]
    pub pinning: i32,
    /// What is left of a soft pin.
    #[prost(uint64, tag = "2")]
    pub soft_pin_micros: u64,
    /// Its group's id, or empty.
    #[prost(bytes = "vec", tag = "3")]
    pub group: Vec<u8>,
}

/// The pin that a put asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Pinning {
    /// That of the value that it replaces, if any.
    Inherited = 0,
    /// None.
    Unpinned = 1,
    /// Evicted last, for a time.
    Soft = 2,
    /// Never evicted.
    Hard = 3,
}

/// One copy of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Names this copy in this place.
    pub id: Id,
    /// Its donor, as a position in [`Located::sites`](crate::Located::sites).
    pub site: u32,
    /// The value fills these in order. The last bytes may be padding. There are none for a copy on
    /// disk, which only [`Stat`](crate::Call::Stat) names.
    pub extents: SmallVec<[Extent; 1]>,
}

/// A range of a donor's memory, or of its disk.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Extent {
    /// Its first address.
    #[prost(uint64, tag = "1")]
    pub addr: u64,
    /// Its length in bytes.
    #[prost(uint64, tag = "2")]
    pub len: u64,
}

/// A donor, as a client needs to know it.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Site {
    /// The id that the donor joined with.
    #[prost(fixed64, tag = "1")]
    pub donor: u64,
    /// The `host:port` of its engine's peer port.
    #[prost(string, tag = "2")]
    pub address: String,
    /// The incarnation of the lending engine. The addresses mean nothing to any other.
    #[prost(fixed64, tag = "3")]
    pub incarnation: u64,
    /// How long, from when the client sent its call, the placements here keep their bytes.
    ///
    /// Zero means that the donor has not answered the master lately, so nothing is promised.
    #[prost(uint64, tag = "4")]
    pub guard_micros: u64,
    /// The name of its segment.
    #[prost(string, tag = "5")]
    pub name: String,
}
