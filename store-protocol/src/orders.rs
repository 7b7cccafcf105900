//! What passes between the master and a donor.

use bytes::Bytes;

use crate::{Amendment, DonorIdentity, Extent, Id, PinAndGroup, Prepare, Site};

/// Offers memory. The master sends [`Orders`] from then on, and [`Joined`] once its index and the
/// donor's manifest agree.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Join {
    /// A random number that the donor keeps when it reconnects, and with a disk when it restarts.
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
    /// The highest epoch that it has obeyed or that its engine is fenced up to, or zero.
    #[prost(fixed64, tag = "5")]
    pub seen_epoch: u64,
    /// How long readers may still trust guards that were granted before this join.
    #[prost(uint64, tag = "6")]
    pub guarded_micros: u64,
    /// The name of its segment, which is its engine's. If empty, the address serves.
    #[prost(string, tag = "7")]
    pub name: String,
    /// Counts the donor's joins, so that one that was delayed cannot undo a later one.
    #[prost(uint64, tag = "8")]
    pub attempt: u64,
    /// The disk space that it lends.
    #[prost(uint64, tag = "9")]
    pub disk_bytes: u64,
    /// Counts the starts of a donor that has a disk.
    #[prost(uint64, tag = "10")]
    pub start_count: u64,
    /// The latest revision of the roster that it knows of. After a restart that is only the epoch
    /// of the latest version on its disk.
    #[prost(message, required, tag = "13")]
    pub revision: Id,
    /// That revision, whole, if it is one of its witnesses.
    #[prost(message, optional, boxed, tag = "14")]
    pub roster: Option<Box<Amendment>>,
    /// Whether a master may take its word that there is no later revision. Not once it has asked to
    /// leave, or [has been without a master](crate::limits::TESTIMONY_LIFETIME) for too long.
    #[prost(bool, tag = "15")]
    pub may_testify: bool,
    /// Whether its manifest lists anything.
    #[prost(bool, tag = "16")]
    pub has_copies: bool,
    /// Whether that comes from a closed disk of format 1, which no master has accepted since.
    #[prost(bool, tag = "21")]
    pub is_migrated: bool,
    /// The id that it gave up along with a failed disk, or zero.
    #[prost(fixed64, tag = "22")]
    pub former_donor: u64,
    /// The incarnation of the engine whose memory, manifest and promises it has taken over, or zero.
    /// The donor then goes on in another process, with the same start count.
    #[prost(fixed64, tag = "17")]
    pub predecessor: u64,
    /// The memory in which writers seal [prepared](Prepare) puts, a byte for each. It may be empty.
    #[prost(message, required, tag = "23")]
    pub seals: Extent,
}

impl Join {
    /// The process that sent it.
    pub fn identity(&self) -> DonorIdentity {
        DonorIdentity {
            donor: self.donor,
            start_count: self.start_count,
            address: self.address.clone(),
            incarnation: self.incarnation,
        }
    }
}

/// Says that the donor's memory is part of the store.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Joined {
    /// The revision of the roster that lists it.
    #[prost(message, required, tag = "1")]
    pub revision: Id,
}

/// Takes the donor's copies out of the index. Answered with [`Left`], until which orders go on.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Leave {
    /// How long the master may first spend on saving the donor's sole copies, on other donors or
    /// on its own disk.
    #[prost(uint64, tag = "1")]
    pub hand_over_micros: u64,
    /// Whether its copies stay readable for all of that time, even if they are saved sooner.
    #[prost(bool, tag = "33")]
    pub lingers: bool,
}

/// Hides the copies on the donor's disk, and has no more written there until it leaves. They are
/// forgotten as usual. Answered with no [`Statuses`](crate::Statuses).
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct WithdrawDisk {}

/// Says that nothing more will be placed on the donor or read from it.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Left {
    /// Every token that may still write to its memory is below this one.
    #[prost(message, required, tag = "1")]
    pub fence_below: Id,
    /// The objects whose only copy was in its memory, and was not saved.
    #[prost(uint64, tag = "2")]
    pub lost_objects: u64,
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
    /// Fence every token below this one, and then settle the puts that earlier connections have
    /// prepared: keep those that are sealed or in `confirms`, drop the rest, and clear every seal.
    #[prost(message, optional, tag = "3")]
    pub fence_below: Option<Id>,
    /// Fence these tokens.
    #[prost(message, repeated, tag = "4")]
    pub fences: Vec<Id>,
    /// Keep these puts until they are confirmed, or their seals cleared.
    #[prost(message, repeated, tag = "16")]
    pub prepares: Vec<Prepare>,
    /// Add the copies that were prepared under these seals to the manifest.
    #[prost(uint32, repeated, tag = "17")]
    pub confirms: Vec<u32>,
    /// Clear these seals, which no writer can reach any more, and drop what is still prepared there.
    #[prost(uint32, repeated, tag = "18")]
    pub clears: Vec<u32>,
    /// Empty the manifest, which may list objects that were removed or replaced.
    #[prost(bool, tag = "7")]
    pub wipe: bool,
    /// Add these copies to the manifest.
    #[prost(message, repeated, tag = "5")]
    pub commits: Vec<Commit>,
    /// Add these copies too, and take their bytes out of memory before the [`Ack`].
    #[prost(message, repeated, tag = "10")]
    pub spills: Vec<Spill>,
    /// Take these placements out of the manifest.
    #[prost(message, repeated, tag = "6")]
    pub forgets: Vec<Id>,
    /// Start to make these copies. The [`Ack`] does not wait for them.
    #[prost(message, repeated, tag = "8")]
    pub fetches: Vec<Fetch>,
    /// Start to read these copies from the disk. The [`Ack`] does not wait for them.
    #[prost(message, repeated, tag = "11")]
    pub loads: Vec<Load>,
    /// Name this among the [`Fetched::landed`] once every spill so far is on the disk, or was
    /// reported as unwritten. The [`Ack`] does not wait for that.
    #[prost(message, optional, tag = "15")]
    pub flush: Option<Id>,
    /// Keep this round of the roster, as one of its witnesses.
    #[prost(message, optional, boxed, tag = "12")]
    pub amendment: Option<Box<Amendment>>,
    /// Make the forgets so far durable on the disk, and then send [`Synced`].
    #[prost(bool, tag = "13")]
    pub sync: bool,
    /// Put the manifest's next page into the [`Ack`].
    #[prost(bool, tag = "9")]
    pub report: bool,
}

/// Has a donor read an object from another donor into its own memory. Answered with [`Fetched`].
///
/// Only the donor writes there, so no token is involved. Instead, a donor that loses its master
/// ends all its fetches before it joins again.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Fetch {
    /// Names the new copy.
    #[prost(message, required, tag = "1")]
    pub placement: Id,
    /// The object's length in bytes.
    #[prost(uint64, tag = "2")]
    pub len: u64,
    /// The donor that has it.
    #[prost(message, required, tag = "3")]
    pub source: Site,
    /// Where it lies there.
    #[prost(message, repeated, tag = "4")]
    pub from: Vec<Extent>,
    /// Where it is to lie here.
    #[prost(message, repeated, tag = "5")]
    pub into: Vec<Extent>,
}

/// Has a donor write a copy in its memory to its disk. Only a failure is reported, in [`Fetched`].
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Spill {
    /// The copy in memory.
    #[prost(message, required, tag = "1")]
    pub source: Id,
    /// The copy to make.
    #[prost(message, required, tag = "2")]
    pub copy: Commit,
}

/// A [`Fetch`] from the donor's own disk.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Load {
    /// Names the new copy.
    #[prost(message, required, tag = "1")]
    pub placement: Id,
    /// The object's length in bytes.
    #[prost(uint64, tag = "2")]
    pub len: u64,
    /// The copy on disk.
    #[prost(message, required, tag = "3")]
    pub source: Id,
    /// Where it lies there.
    #[prost(message, repeated, tag = "4")]
    pub from: Vec<Extent>,
    /// Where it is to lie in memory.
    #[prost(message, repeated, tag = "5")]
    pub into: Vec<Extent>,
}

/// Says that some [`Fetch`]es or [`Load`]s have ended, and touch their memory no more. Never answered.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Fetched {
    /// The placements whose bytes have landed.
    #[prost(message, repeated, tag = "1")]
    pub landed: Vec<Id>,
    /// The others.
    #[prost(message, repeated, tag = "2")]
    pub failed: Vec<Id>,
    /// The copies of [`Spill`]s that did not reach the disk.
    #[prost(message, repeated, tag = "3")]
    pub unwritten: Vec<Commit>,
}

/// A copy whose bytes have landed, with all that an index needs to know of it.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Commit {
    /// Names the copy.
    #[prost(message, required, tag = "1")]
    pub placement: Id,
    /// The object's key, if it is the default tenant's.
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
    /// How many copies the object should have.
    #[prost(uint32, tag = "6")]
    pub replicas: u32,
    /// Absent for an object with neither pin nor group.
    #[prost(message, optional, boxed, tag = "7")]
    pub pin_and_group: Option<Box<PinAndGroup>>,
    /// Whether the extents are the disk's.
    #[prost(bool, tag = "8")]
    pub is_on_disk: bool,
    /// The key of any other tenant. Boxed, since most commits have none.
    #[prost(message, optional, boxed, tag = "9")]
    pub tenant_key: Option<Box<TenantKey>>,
}

/// A key, and whose it is.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct TenantKey {
    /// The tenant's name.
    #[prost(string, tag = "1")]
    pub tenant: String,
    /// The key.
    #[prost(bytes = "vec", tag = "2")]
    pub key: Vec<u8>,
}

impl Commit {
    /// The name of the object's tenant, which is empty for the default one, and its key.
    pub fn name(&self) -> (&str, &[u8]) {
        match &self.tenant_key {
            Some(it) => (&it.tenant, &it.key),
            None => ("", &self.key),
        }
    }

    /// The bytes of its tenant's name, its key and its group's id.
    pub fn name_bytes(&self) -> usize {
        let (tenant, key) = self.name();
        let group = self.pin_and_group.as_ref().map_or(0, |it| it.group.len());
        tenant.len() + key.len() + group
    }
}

/// A part of a donor's manifest. The pages of one connection go through it once, oldest copy first.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct ManifestPage {
    /// The copies.
    #[prost(message, repeated, tag = "1")]
    pub copies: Vec<Commit>,
    /// Whether the manifest has no more.
    #[prost(bool, tag = "2")]
    pub is_last: bool,
}

/// Says that [`Orders`] were carried out, and promises that the donor lets no other master reuse
/// its space for one guard's length.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Ack {
    /// Echoes [`Orders::sequence`].
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    /// Echoes [`Orders::sent_at_micros`].
    #[prost(uint64, tag = "2")]
    pub sent_at_micros: u64,
    /// What [`Orders::report`] asked for.
    #[prost(message, optional, tag = "3")]
    pub page: Option<ManifestPage>,
    /// The round of [`Orders::amendment`], or zero.
    #[prost(uint64, tag = "4")]
    pub round: u64,
    /// What it lends of a disk from now on.
    #[prost(message, optional, tag = "5")]
    pub disk: Option<DiskOffer>,
}

/// The size of a disk, which may change with the room on its file system.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct DiskOffer {
    /// No new copy is to lie past this. The donor gives up the rest once no copy lies there.
    #[prost(uint64, tag = "1")]
    pub bytes: u64,
    /// The most copies that it takes.
    #[prost(uint64, optional, tag = "2")]
    pub objects: Option<u64>,
}

/// Says that no crash brings back what a donor's disk was ordered to forget. Never answered.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Synced {
    /// The last [`Orders`] that this holds for, whose [`Ack`] has been sent.
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
}
