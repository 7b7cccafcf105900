//! The store's metrics. Those of the master have Mooncake's names where it has any, for existing dashboards.

mod counters;
mod hits;
mod tenants;

use std::time::Duration;

pub use self::counters::{MasterCall, MasterCounters};
pub use self::hits::{BlockCounts, record_blocks, record_capacity_curve};
pub use self::tenants::{TenantFigures, record_tenants};
use crate::dynamic::declare_dynamic;
use crate::metric::declare;

declare! {
    /// Keys that a get returned, from a donor or from the hot cache.
    HITS: Counter of Count = "store_hits_total";
    /// Keys that a get did not find.
    MISSES: Counter of Count = "store_misses_total";
    /// Keys that a get returned from the hot cache.
    HOT_CACHE_HITS: Counter of Count = "store_hot_cache_hits_total";
    /// Objects dropped from the hot cache to make room.
    HOT_CACHE_EVICTIONS: Counter of Count = "store_hot_cache_evictions_total";
    /// Store operations that have begun and not yet ended.
    IN_FLIGHT: Gauge of Count = "store_operations_in_flight";
    /// Bytes of the objects that were got or put.
    BYTES: Counter of Bytes = "store_bytes_total" by "operation";
    /// Time that a batch of gets or puts took.
    BATCHES: Histogram of Seconds = "store_batch_duration_seconds" by "operation";

    /// 1 while the master leads, and 0 while it is a standby.
    IS_LEADER: Gauge of Count = "master_is_leader";
    /// Keys in the master's index.
    KEYS: Gauge of Count = "master_key_count";
    /// Bytes of the donors' memory that are in use.
    ALLOCATED: Gauge of Bytes = "master_allocated_bytes";
    /// Bytes that the donors lend.
    CAPACITY: Gauge of Bytes = "master_total_capacity_bytes";
    /// Bytes of the donors' disks that are in use.
    DISK_ALLOCATED: Gauge of Bytes = "master_disk_allocated_bytes";
    /// Bytes of disk that the donors lend.
    DISK_CAPACITY: Gauge of Bytes = "master_disk_capacity_bytes";
    /// Mooncake's name for master_disk_allocated_bytes.
    FILES_ALLOCATED: Gauge of Bytes = "master_allocated_file_size_bytes";
    /// Mooncake's name for master_disk_capacity_bytes.
    FILES_CAPACITY: Gauge of Bytes = "master_total_file_capacity_bytes";
    /// Keys that have a soft pin.
    SOFT_PINNED: Gauge of Count = "master_soft_pin_key_count";
    /// Engines that have a client or a donor connected.
    CLIENTS: Gauge of Count = "master_active_clients";
    /// Keys evicted to make room.
    EVICTED_KEYS: Counter of Count = "master_evicted_key_count";
    /// Bytes evicted to make room.
    EVICTED_BYTES: Counter of Bytes = "master_evicted_size_bytes";

    /// RDMA queue pairs that all clients and donors hold.
    CLUSTER_QUEUE_PAIRS: Gauge of Count = "master_cluster_queue_pairs";
}
declare_dynamic! {
    /// RDMA queue pairs that one client or donor holds.
    CLIENT_QUEUE_PAIRS: gauge = "master_client_queue_pairs" by "client";
    /// Bytes of one segment that are in use.
    SEGMENT_ALLOCATED: gauge = "segment_allocated_bytes" by "segment";
    /// Bytes that one segment has.
    SEGMENT_CAPACITY: gauge = "segment_total_capacity_bytes" by "segment";
}

/// Records a finished batch of gets. `hot_cache_hits` are among the `hits`.
pub fn record_get(hits: u64, hot_cache_hits: u64, misses: u64, bytes: u64, latency: Duration) {
    HITS.with([]).add(hits);
    HOT_CACHE_HITS.with([]).add(hot_cache_hits);
    MISSES.with([]).add(misses);
    BYTES.with(["get"]).add(bytes);
    BATCHES.with(["get"]).record(latency);
}

/// Records a finished batch of puts.
pub fn record_put(bytes: u64, latency: Duration) {
    BYTES.with(["put"]).add(bytes);
    BATCHES.with(["put"]).record(latency);
}

/// Records that the hot cache dropped `objects` to make room.
pub fn record_hot_cache_evictions(objects: u64) {
    HOT_CACHE_EVICTIONS.with([]).add(objects);
}

/// Records that the master evicted `keys`, which held `bytes`.
pub fn record_evictions(keys: u64, bytes: u64) {
    EVICTED_KEYS.with([]).add(keys);
    EVICTED_BYTES.with([]).add(bytes);
}

/// Records whether the master leads now.
pub fn record_leadership(leads: bool) {
    IS_LEADER.with([]).set(leads.into());
}

/// Records how full the master's store is now.
pub fn record_usage(keys: u64, allocated_bytes: u64, capacity_bytes: u64) {
    KEYS.with([]).set(keys as f64);
    ALLOCATED.with([]).set(allocated_bytes as f64);
    CAPACITY.with([]).set(capacity_bytes as f64);
}

/// Records how full the donors' disks are now.
pub fn record_disk_usage(allocated_bytes: u64, capacity_bytes: u64) {
    DISK_ALLOCATED.with([]).set(allocated_bytes as f64);
    DISK_CAPACITY.with([]).set(capacity_bytes as f64);
    FILES_ALLOCATED.with([]).set(allocated_bytes as f64);
    FILES_CAPACITY.with([]).set(capacity_bytes as f64);
}

/// Records how many keys have a soft pin now.
pub fn record_soft_pins(keys: u64) {
    SOFT_PINNED.with([]).set(keys as f64);
}

/// Records the name, allocated bytes and capacity of every segment that the master has now, by
/// names that are distinct. The series of the others go away.
pub fn record_segments(segments: impl IntoIterator<Item = (String, u64, u64)>) {
    let segments = Vec::from_iter(segments);
    SEGMENT_ALLOCATED.set(
        segments
            .iter()
            .map(|(name, used, _)| ([name], *used as f64)),
    );
    SEGMENT_CAPACITY.set(segments.iter().map(|(name, _, all)| ([name], *all as f64)));
}

/// Records the queue pairs of every client that the master has now, by names that are distinct.
/// The series of the others go away.
pub fn record_queue_pairs(by_client: impl IntoIterator<Item = (String, u64)>) {
    let clients = Vec::from_iter(by_client);
    CLIENT_QUEUE_PAIRS.set(clients.iter().map(|(name, count)| ([name], *count as f64)));
    let total: u64 = clients.iter().map(|(_, count)| count).sum();
    CLUSTER_QUEUE_PAIRS.with([]).set(total as f64);
    CLIENTS.with([]).set(clients.len() as f64);
}

/// Adds to a page in Prometheus's text format what the recorder cannot keep: the series that come
/// and go, and the sizes of the values stored.
#[cfg(feature = "exporter")]
pub(crate) fn render_unrecorded_series(page: &mut String) {
    for metric in [&CLIENT_QUEUE_PAIRS, &SEGMENT_ALLOCATED, &SEGMENT_CAPACITY] {
        metric.render(page);
    }
    hits::render(page);
    tenants::render(page);
    counters::render_value_sizes(page);
}

/// Counts one operation as in flight for as long as it lives.
#[derive(Debug)]
#[must_use = "the operation is counted only until this is dropped"]
pub struct InFlight(());

impl InFlight {
    /// Counts an operation that begins now.
    pub fn begin() -> Self {
        IN_FLIGHT.with([]).add(1.0);
        Self(())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        IN_FLIGHT.with([]).add(-1.0);
    }
}
