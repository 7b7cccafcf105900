//! The calls that a master serves.

use metrics::Unit;
use parking_lot::Mutex;

use crate::metric::{Counter, Metric, declare};

/// What a master has served since it last [published](Self::publish). Counting takes no lock.
#[derive(Debug, Default)]
pub struct MasterCounters {
    /// In the order of [`MasterCall`].
    singles: [[u64; 2]; KINDS],
    batches: [[u64; 5]; BATCHED_KINDS],
    sizes: Sizes,
    get_keys: u64,
    memory_hits: u64,
    memory_hit_bytes: u64,
    disk_hits: u64,
    disk_hit_bytes: u64,
    evictions_made: u64,
    allocations_failed: u64,
    repaired_copies: u64,
    repaired_bytes: u64,
    spilled_bytes: u64,
    loaded_bytes: u64,
    disk_failures: u64,
}

/// What a master is asked. Those with a batch form come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MasterCall {
    /// To reserve space.
    PutStart,
    /// To publish what was written.
    PutEnd,
    /// To give up a reservation.
    PutRevoke,
    /// Where objects lie.
    Lookup,
    /// Whether keys have values.
    Exists,
    /// To remove objects by key.
    Remove,
    /// To remove every object.
    RemoveAll,
    /// To take a donor's memory.
    Join,
    /// To give it back.
    Leave,
    /// To note that the caller is alive.
    Heartbeat,
}

const KINDS: usize = MasterCall::Heartbeat as usize + 1;
const BATCHED_KINDS: usize = MasterCall::Exists as usize + 1;

macro_rules! counter {
    ($($name:literal)+, $help:literal) => {
        Metric::new(concat!("master_", $($name),+, "_total"), Unit::Count, [], $help)
    };
}

macro_rules! singles {
    ($($call:literal)+) => {
        [$([
            counter!($call "_requests", "Requests of this kind, outside batches."),
            counter!($call "_failures", "Requests of this kind that failed, outside batches."),
        ]),+]
    };
}

macro_rules! batches {
    ($($call:literal)+) => {
        [$([
            counter!("batch_" $call "_requests", "Batches of this kind."),
            counter!("batch_" $call "_failures", "Batches of this kind in which all keys failed."),
            counter!("batch_" $call "_partial_successes", "Batches in which only some keys failed."),
            counter!("batch_" $call "_items", "Keys in batches of this kind."),
            counter!("batch_" $call "_failed_items", "Keys that failed in batches of this kind."),
        ]),+]
    };
}

static SINGLES: [[Metric<Counter>; 2]; KINDS] = singles!(
    "put_start" "put_end" "put_revoke" "get_replica_list" "exist_key"
    "remove" "remove_all" "mount_segment" "unmount_segment" "ping"
);
static BATCHES: [[Metric<Counter>; 5]; BATCHED_KINDS] =
    batches!("put_start" "put_end" "put_revoke" "get_replica_list" "exist_key");

declare! {
    /// Keys that gets asked for.
    GET_KEYS: Counter of Count = "total_get_nums_";
    /// Keys that gets found.
    GET_HITS: Counter of Count = "valid_get_nums_";
    /// Keys that gets found in memory.
    MEMORY_HITS: Counter of Count = "mem_cache_hit_nums_";
    /// Bytes that gets found in memory.
    MEMORY_HIT_BYTES: Counter of Bytes = "mem_cache_hit_bytes_total";
    /// Keys that gets found only on a disk.
    DISK_HITS: Counter of Count = "file_cache_hit_nums_";
    /// Bytes that gets found only on a disk.
    DISK_HIT_BYTES: Counter of Bytes = "file_cache_hit_bytes_total";

    /// Values that found too little free space.
    EVICTIONS_TRIED: Counter of Count = "master_attempted_evictions_total";
    /// Values for which eviction made room.
    EVICTIONS_MADE: Counter of Count = "master_successful_evictions_total";
    /// Values refused for lack of space.
    ALLOCATIONS_FAILED: Counter of Count = "master_put_start_alloc_failures_total";

    /// Copies made to replace lost ones or those of a leaving donor.
    REPAIRED_COPIES: Counter of Count = "master_repaired_copies_total";
    /// Bytes of the copies made to replace others.
    REPAIRED_BYTES: Counter of Bytes = "master_repaired_bytes_total";

    /// Bytes that donors were ordered to write to their disks.
    SPILLED_BYTES: Counter of Bytes = "master_disk_spilled_bytes_total";
    /// Bytes that donors have brought back from their disks.
    LOADED_BYTES: Counter of Bytes = "master_disk_loaded_bytes_total";
    /// Copies that could not be written to a disk, or read back whole.
    DISK_FAILURES: Counter of Count = "master_disk_failures_total";
}

/// From 4 KiB to 64 MiB.
const SIZE_BOUNDS: [u64; 7] = [
    1 << 12,
    1 << 16,
    1 << 18,
    1 << 20,
    1 << 22,
    1 << 24,
    1 << 26,
];

/// Kept away from the recorder, whose buckets are for latencies.
static SIZES: Mutex<Option<Sizes>> = Mutex::new(None);

#[derive(Clone, Copy, Debug, Default)]
struct Sizes {
    /// The values up to each bound and above the one before, and then the larger ones.
    counts: [u64; SIZE_BOUNDS.len() + 1],
    sum: u64,
}

impl MasterCounters {
    /// Counts a call about `keys` keys, of which `failed` did. One of several keys counts as a
    /// batch if its kind has that form, and otherwise as a request for each key.
    pub fn count(&mut self, call: MasterCall, keys: u64, failed: u64) {
        match self.batches.get_mut(call as usize) {
            Some(batches) if keys > 1 => {
                let (all, some) = (failed == keys, (1..keys).contains(&failed));
                add(batches, [1, all.into(), some.into(), keys, failed]);
            }
            _ => add(&mut self.singles[call as usize], [keys, failed]),
        }
    }

    /// Counts a get of `keys` keys, given the length of each value that it found in either place.
    pub fn count_get(
        &mut self,
        keys: usize,
        in_memory: impl ExactSizeIterator<Item = u64>,
        on_disk: impl ExactSizeIterator<Item = u64>,
    ) {
        self.get_keys += keys as u64;
        self.memory_hits += in_memory.len() as u64;
        self.memory_hit_bytes += in_memory.sum::<u64>();
        self.disk_hits += on_disk.len() as u64;
        self.disk_hit_bytes += on_disk.sum::<u64>();
    }

    /// Counts a value of `len` bytes that was stored.
    pub fn count_value(&mut self, len: u64) {
        self.sizes.counts[SIZE_BOUNDS.partition_point(|&bound| bound < len)] += 1;
        self.sizes.sum = self.sizes.sum.wrapping_add(len);
    }

    /// Counts values that found too little free space: eviction `made` room, or they were `refused`.
    pub fn count_shortages(&mut self, made: u64, refused: u64) {
        self.evictions_made += made;
        self.allocations_failed += refused;
    }

    /// Counts a copy of `len` bytes that one donor fetched from another.
    pub fn count_repair(&mut self, len: u64) {
        self.repaired_copies += 1;
        self.repaired_bytes += len;
    }

    /// Counts bytes that are to go to a disk.
    pub fn count_spills(&mut self, bytes: u64) {
        self.spilled_bytes += bytes;
    }

    /// Counts a copy of `len` bytes that came back from a disk.
    pub fn count_load(&mut self, len: u64) {
        self.loaded_bytes += len;
    }

    /// Counts copies that were lost on their way to a disk or back.
    pub fn count_disk_failures(&mut self, copies: u64) {
        self.disk_failures += copies;
    }

    /// Adds it all to the process's metrics.
    pub fn publish(self) {
        let metrics = SINGLES.iter().flatten().chain(BATCHES.iter().flatten());
        let (singles, batches) = (self.singles.as_flattened(), self.batches.as_flattened());
        for (metric, &count) in metrics.zip(singles.iter().chain(batches)) {
            metric.with([]).add(count);
        }
        GET_KEYS.with([]).add(self.get_keys);
        GET_HITS.with([]).add(self.memory_hits + self.disk_hits);
        MEMORY_HITS.with([]).add(self.memory_hits);
        MEMORY_HIT_BYTES.with([]).add(self.memory_hit_bytes);
        DISK_HITS.with([]).add(self.disk_hits);
        DISK_HIT_BYTES.with([]).add(self.disk_hit_bytes);
        let (made, refused) = (self.evictions_made, self.allocations_failed);
        EVICTIONS_TRIED.with([]).add(made + refused);
        EVICTIONS_MADE.with([]).add(made);
        ALLOCATIONS_FAILED.with([]).add(refused);
        REPAIRED_COPIES.with([]).add(self.repaired_copies);
        REPAIRED_BYTES.with([]).add(self.repaired_bytes);
        SPILLED_BYTES.with([]).add(self.spilled_bytes);
        LOADED_BYTES.with([]).add(self.loaded_bytes);
        DISK_FAILURES.with([]).add(self.disk_failures);

        let mut sizes = SIZES.lock();
        let sizes = sizes.get_or_insert_default();
        add(&mut sizes.counts, self.sizes.counts);
        sizes.sum = sizes.sum.wrapping_add(self.sizes.sum);
    }
}

fn add<const N: usize>(totals: &mut [u64; N], amounts: [u64; N]) {
    for (total, amount) in totals.iter_mut().zip(amounts) {
        *total += amount;
    }
}

#[cfg(feature = "exporter")]
pub(super) fn render_value_sizes(page: &mut String) {
    const NAME: &str = "master_value_size_bytes";
    let Some(Sizes { counts, sum }) = *SIZES.lock() else {
        return;
    };
    *page += &format!("# HELP {NAME} Lengths of the values stored.\n# TYPE {NAME} histogram\n");
    let bounds = SIZE_BOUNDS.iter().map(u64::to_string);
    let mut total = 0;
    for (bound, count) in bounds.chain(["+Inf".into()]).zip(counts) {
        total += count;
        *page += &format!("{NAME}_bucket{{le=\"{bound}\"}} {total}\n");
    }
    *page += &format!("{NAME}_sum {sum}\n{NAME}_count {total}\n");
}
