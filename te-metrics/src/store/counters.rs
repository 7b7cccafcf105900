//! The calls that a master serves.

use metrics::Unit;
use parking_lot::Mutex;

use crate::metric::{Counter, Metric};

/// What a master has served since it last [published](Self::publish). Counting takes no lock.
#[derive(Debug, Default)]
pub struct MasterCounters {
    /// In the order of [`MasterCall`].
    singles: [[u64; 2]; KINDS],
    batches: [[u64; 5]; BATCHED_KINDS],
    sizes: Sizes,
    /// In the order of [`GETS`].
    gets: [u64; 6],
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

static GETS: [Metric<Counter>; 6] = [
    Metric::new(
        "total_get_nums_",
        Unit::Count,
        [],
        "Keys that gets asked for.",
    ),
    Metric::new("valid_get_nums_", Unit::Count, [], "Keys that gets found."),
    Metric::new(
        "mem_cache_hit_nums_",
        Unit::Count,
        [],
        "Keys that gets found in memory.",
    ),
    Metric::new(
        "mem_cache_hit_bytes_total",
        Unit::Bytes,
        [],
        "Bytes that gets found in memory.",
    ),
    Metric::new(
        "file_cache_hit_nums_",
        Unit::Count,
        [],
        "Keys that gets found only on a disk.",
    ),
    Metric::new(
        "file_cache_hit_bytes_total",
        Unit::Bytes,
        [],
        "Bytes that gets found only on a disk.",
    ),
];

static EVICTIONS_TRIED: Metric<Counter> = counter!(
    "attempted_evictions",
    "Values that found too little free space."
);
static EVICTIONS_MADE: Metric<Counter> = counter!(
    "successful_evictions",
    "Values for which eviction made room."
);
static ALLOCATIONS_FAILED: Metric<Counter> = counter!(
    "put_start_alloc_failures",
    "Values refused for lack of space."
);

static REPAIRED_COPIES: Metric<Counter> = counter!(
    "repaired_copies",
    "Copies made to replace lost ones or those of a leaving donor."
);
static REPAIRED_BYTES: Metric<Counter> = Metric::new(
    "master_repaired_bytes_total",
    Unit::Bytes,
    [],
    "Bytes of the copies made to replace others.",
);

static SPILLED_BYTES: Metric<Counter> = Metric::new(
    "master_disk_spilled_bytes_total",
    Unit::Bytes,
    [],
    "Bytes that donors were ordered to write to their disks.",
);
static LOADED_BYTES: Metric<Counter> = Metric::new(
    "master_disk_loaded_bytes_total",
    Unit::Bytes,
    [],
    "Bytes that donors have brought back from their disks.",
);
static DISK_FAILURES: Metric<Counter> = counter!(
    "disk_failures",
    "Copies that could not be written to a disk, or read back whole."
);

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
        let (warm, cold) = (in_memory.len() as u64, on_disk.len() as u64);
        let counts = [
            keys as u64,
            warm + cold,
            warm,
            in_memory.sum(),
            cold,
            on_disk.sum(),
        ];
        add(&mut self.gets, counts);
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
        for (metric, count) in GETS.iter().zip(self.gets) {
            metric.with([]).add(count);
        }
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
