//! What a master tells operators of its store.

use std::time::Duration;

/// Asks for a [`Report`].
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct ReportQuery {}

/// A store at one moment. Its counts start when the master begins to lead.
#[derive(Clone, PartialEq, Eq, prost::Message)]
#[non_exhaustive]
pub struct Report {
    /// The master's release.
    #[prost(string, tag = "1")]
    pub version: String,
    /// The keys that have a value or an unfinished put.
    #[prost(uint64, tag = "2")]
    pub keys: u64,
    /// The objects that were evicted.
    #[prost(uint64, tag = "3")]
    pub evictions: u64,
    /// All that the master has served.
    #[prost(message, required, tag = "4")]
    pub total: Traffic,
    /// What it has served in about the last ten seconds.
    #[prost(message, required, tag = "5")]
    pub recent: Traffic,
    /// The donors whose copies can be read, in the order of their names.
    #[prost(message, repeated, tag = "6")]
    pub donors: Vec<DonorReport>,
    /// The engines that have a client or a donor connected, in the order of their names.
    #[prost(message, repeated, tag = "7")]
    pub clients: Vec<ClientReport>,
    /// The tenants that have had an object or a block counted, or have a quota, by name.
    #[prost(message, repeated, tag = "8")]
    pub tenants: Vec<TenantReport>,
    /// What it has served in the last hour, in stretches of half a minute, oldest first. The last
    /// one is still going on.
    #[prost(message, repeated, tag = "9")]
    pub history: Vec<Traffic>,
    /// The hit rate of that hour at half, once, twice and four times the capacity. Empty until
    /// the master has seen enough.
    #[prost(message, repeated, tag = "10")]
    pub capacity_curve: Vec<Estimate>,
}

impl Report {
    /// The memory that the donors lend.
    pub fn capacity_bytes(&self) -> u64 {
        self.sum(|donor| donor.capacity_bytes)
    }

    /// The part of it that is not free.
    pub fn used_bytes(&self) -> u64 {
        self.sum(|donor| donor.used_bytes)
    }

    /// The disk space that the donors lend.
    pub fn disk_capacity_bytes(&self) -> u64 {
        self.sum(|donor| donor.disk_capacity_bytes)
    }

    /// The part of it that is not free.
    pub fn disk_used_bytes(&self) -> u64 {
        self.sum(|donor| donor.disk_used_bytes)
    }

    fn sum(&self, bytes: impl Fn(&DonorReport) -> u64) -> u64 {
        self.donors.iter().map(bytes).fold(0, u64::saturating_add)
    }
}

/// What a master has served over a stretch of time.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
#[non_exhaustive]
pub struct Traffic {
    /// The length of the stretch.
    #[prost(uint64, tag = "1")]
    pub micros: u64,
    /// Keys that an exists, a probe or a leading run asked about.
    #[prost(uint64, tag = "2")]
    pub exists_keys: u64,
    /// Those that it found.
    #[prost(uint64, tag = "3")]
    pub exists_hits: u64,
    /// Keys that a get asked for.
    #[prost(uint64, tag = "4")]
    pub get_keys: u64,
    /// Those that it found.
    #[prost(uint64, tag = "5")]
    pub get_hits: u64,
    /// The lengths of their values. The master sees no transfer, so a value counts in full even if
    /// only a range of it is read, or a hot cache has it.
    #[prost(uint64, tag = "6")]
    pub get_bytes: u64,
    /// The lengths of the values stored, however many copies each has.
    #[prost(uint64, tag = "7")]
    pub put_bytes: u64,
    /// The blocks that were served, and those that were computed again.
    #[prost(message, required, tag = "8")]
    pub blocks: Blocks,
}

impl Traffic {
    /// The length of the stretch.
    pub fn duration(&self) -> Duration {
        Duration::from_micros(self.micros)
    }

    /// The share of [`exists_keys`](Self::exists_keys) that were found, if there were any.
    pub fn exists_hit_rate(&self) -> Option<f64> {
        (self.exists_keys > 0).then(|| self.exists_hits as f64 / self.exists_keys as f64)
    }

    /// The share of [`get_keys`](Self::get_keys) that were found, if there were any.
    pub fn get_hit_rate(&self) -> Option<f64> {
        (self.get_keys > 0).then(|| self.get_hits as f64 / self.get_keys as f64)
    }

    /// The mean rate of [`get_bytes`](Self::get_bytes).
    pub fn get_bytes_per_second(&self) -> f64 {
        self.per_second(self.get_bytes)
    }

    /// The mean rate of [`put_bytes`](Self::put_bytes).
    pub fn put_bytes_per_second(&self) -> f64 {
        self.per_second(self.put_bytes)
    }

    /// What was served between two totals of one master.
    pub fn since(mut self, earlier: &Self) -> Self {
        for (count, before) in [
            (&mut self.micros, earlier.micros),
            (&mut self.exists_keys, earlier.exists_keys),
            (&mut self.exists_hits, earlier.exists_hits),
            (&mut self.get_keys, earlier.get_keys),
            (&mut self.get_hits, earlier.get_hits),
            (&mut self.get_bytes, earlier.get_bytes),
            (&mut self.put_bytes, earlier.put_bytes),
        ] {
            *count = count.wrapping_sub(before);
        }
        self.blocks = self.blocks.since(&earlier.blocks);
        self
    }

    fn per_second(&self, count: u64) -> f64 {
        count as f64 * 1e6 / self.micros.max(1) as f64
    }
}

/// What became of the blocks that requests needed: the true hit rate, and why the rest missed.
///
/// Unlike the counts of exists and gets, these do not depend on how often a framework asks.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
#[non_exhaustive]
pub struct Blocks {
    /// Those that were got. The ranks of one server that get the same keys count once.
    #[prost(uint64, tag = "1")]
    pub served: u64,
    #[prost(uint64, tag = "2")]
    never_stored: u64,
    #[prost(uint64, tag = "3")]
    evicted: u64,
    #[prost(uint64, tag = "4")]
    lost: u64,
    #[prost(uint64, tag = "5")]
    removed: u64,
    #[prost(uint64, tag = "6")]
    behind_miss: u64,
}

/// Why a block was computed instead of served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The master does not remember having had it.
    NeverStored,
    /// It gave way to others.
    Evicted,
    /// Its donor is gone or absent, or its disk failed.
    Lost,
    /// A client removed it.
    Removed,
    /// It was there, but a block before it in its prompt was not.
    BehindMiss,
}

impl Miss {
    /// Every cause.
    pub const ALL: [Self; 5] = [
        Self::NeverStored,
        Self::Evicted,
        Self::Lost,
        Self::Removed,
        Self::BehindMiss,
    ];

    /// Its name in metrics and in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NeverStored => "never_stored",
            Self::Evicted => "evicted",
            Self::Lost => "lost",
            Self::Removed => "removed",
            Self::BehindMiss => "behind_miss",
        }
    }
}

impl Blocks {
    /// Those that missed for `cause`.
    pub fn missed(mut self, cause: Miss) -> u64 {
        *self.count_of(cause)
    }

    /// Counts `blocks` more that missed for `cause`.
    pub fn add_missed(&mut self, cause: Miss, blocks: u64) {
        *self.count_of(cause) += blocks;
    }

    /// Those that were served and those that missed.
    pub fn needed(self) -> u64 {
        let missed = Miss::ALL.into_iter().map(|cause| self.missed(cause));
        missed.fold(self.served, u64::saturating_add)
    }

    /// The share of those that were served, if any were needed.
    pub fn hit_rate(self) -> Option<f64> {
        (self.needed() > 0).then(|| self.served as f64 / self.needed() as f64)
    }

    /// What was counted between two totals of one master.
    pub fn since(mut self, earlier: &Self) -> Self {
        self.served = self.served.wrapping_sub(earlier.served);
        for cause in Miss::ALL {
            *self.count_of(cause) = self.missed(cause).wrapping_sub(earlier.missed(cause));
        }
        self
    }

    fn count_of(&mut self, cause: Miss) -> &mut u64 {
        match cause {
            Miss::NeverStored => &mut self.never_stored,
            Miss::Evicted => &mut self.evicted,
            Miss::Lost => &mut self.lost,
            Miss::Removed => &mut self.removed,
            Miss::BehindMiss => &mut self.behind_miss,
        }
    }
}

/// The hit rate that the same calls would have had in a store of another size.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
#[non_exhaustive]
pub struct Estimate {
    /// That size as a share of the present one: 50, 100, 200 or 400.
    #[prost(uint32, tag = "1")]
    pub percent_of_capacity: u32,
    /// The same in bytes, of memory and disks together.
    #[prost(uint64, tag = "2")]
    pub capacity_bytes: u64,
    /// The blocks that would have been served.
    #[prost(uint64, tag = "3")]
    pub served: u64,
    /// The blocks that were needed.
    #[prost(uint64, tag = "4")]
    pub needed: u64,
}

impl Estimate {
    /// The share of the blocks that would have been served.
    pub fn hit_rate(&self) -> f64 {
        self.served as f64 / self.needed.max(1) as f64
    }
}

/// One tenant in a [`Report`].
#[derive(Clone, PartialEq, Eq, prost::Message)]
#[non_exhaustive]
pub struct TenantReport {
    /// Its name.
    #[prost(string, tag = "1")]
    pub name: String,
    /// Its keys that have a value or an unfinished put.
    #[prost(uint64, tag = "2")]
    pub keys: u64,
    /// The lengths of its copies in memory, unfinished ones too.
    #[prost(uint64, tag = "3")]
    pub charged_bytes: u64,
    /// Its quota, if the master has quotas and it has one.
    #[prost(uint64, optional, tag = "4")]
    pub requested_quota_bytes: Option<u64>,
    /// That quota, scaled down with all others while they add up to more than the memory.
    #[prost(uint64, tag = "5")]
    pub effective_quota_bytes: u64,
    /// The keys whose puts were refused for its quota, or for want of one.
    #[prost(uint64, tag = "6")]
    pub refused_keys: u64,
    /// The lengths of its objects that left memory to keep it within its quota.
    #[prost(uint64, tag = "7")]
    pub quota_evicted_bytes: u64,
    /// Its part of the master's total.
    #[prost(message, required, tag = "8")]
    pub blocks: Blocks,
}

/// One donor in a [`Report`].
#[derive(Clone, PartialEq, Eq, prost::Message)]
#[non_exhaustive]
pub struct DonorReport {
    /// The name of its segment.
    #[prost(string, tag = "1")]
    pub name: String,
    /// The `host:port` of its engine's peer port.
    #[prost(string, tag = "2")]
    pub address: String,
    /// The memory that it lends.
    #[prost(uint64, tag = "3")]
    pub capacity_bytes: u64,
    /// The part of it that is not free.
    #[prost(uint64, tag = "4")]
    pub used_bytes: u64,
    /// The disk space that it lends.
    #[prost(uint64, tag = "5")]
    pub disk_capacity_bytes: u64,
    /// The part of it that is not free.
    #[prost(uint64, tag = "6")]
    pub disk_used_bytes: u64,
}

/// One engine in a [`Report`], however many connections it has.
#[derive(Clone, PartialEq, Eq, prost::Message)]
#[non_exhaustive]
pub struct ClientReport {
    /// Its name.
    #[prost(string, tag = "1")]
    pub name: String,
    /// Its RDMA queue pairs, draining ones included.
    #[prost(uint32, tag = "2")]
    pub queue_pairs: u32,
    /// The `host:port` at which its process serves `/metrics`, if it does.
    #[prost(string, optional, tag = "3")]
    pub metrics_address: Option<String>,
    /// Whether it lends memory.
    #[prost(bool, tag = "4")]
    pub is_donor: bool,
}
