//! The metrics of RDMA paths. They are summed over peers, so their number stays bounded.

use std::{collections::BTreeSet, fmt};

use parking_lot::Mutex;

use crate::metric::{Counter, Series, declare};

declare! {
    /// Paths from a local NIC to the NICs of open peers.
    PATHS: Gauge of Count = "te_rdma_paths" by "nic", "state", "reason";
    /// Times that a live path has failed.
    FAILURES: Counter of Count = "te_rdma_path_failures_total" by "nic", "reason";
    /// Bytes that the requests of this process have moved through a local NIC.
    BYTES: Counter of Bytes = "te_rdma_nic_bytes_total" by "nic";
    /// Connections that were closed to make room for others.
    EVICTIONS: Counter of Count = "te_rdma_endpoint_evictions_total" by "nic";
    /// Times that a device has had a fatal error or left the system.
    LOSSES: Counter of Count = "te_rdma_device_losses_total" by "nic";
    /// Above 0 from the loss of a device until it is open again, with its memory registered.
    LOST: Gauge of Count = "te_rdma_devices_lost" by "nic";
}

/// The metrics of one local NIC.
#[derive(Clone, Copy)]
pub struct NicMetrics {
    nic: &'static str,
    bytes: &'static Series<Counter, 1>,
}

impl NicMetrics {
    /// The metrics of this host's device `name`. Its series last as long as the process.
    pub fn new(name: &str) -> Self {
        static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
        let mut names = NAMES.lock();
        let known = names.get(name).copied();
        let nic = known.unwrap_or_else(|| name.to_owned().leak());
        names.insert(nic);
        // Prometheus sees no increase in a series that starts at 1.
        LOSSES.with([nic]);
        LOST.with([nic]);
        Self {
            nic,
            bytes: BYTES.with([nic]),
        }
    }

    /// Records bytes that have landed.
    pub fn record_bytes(&self, bytes: u64) {
        self.bytes.add(bytes);
    }

    /// Records that a live path has failed. `reason` becomes a label.
    pub fn record_failure(&self, reason: &'static str) {
        FAILURES.with([self.nic, reason]).add(1);
    }

    /// Records that a connection made room for another.
    pub fn record_eviction(&self) {
        EVICTIONS.with([self.nic]).add(1);
    }

    /// Records that the device is lost.
    pub fn count_loss(&self) -> LossGuard {
        LOSSES.with([self.nic]).add(1);
        LOST.with([self.nic]).add(1.0);
        LossGuard(self.nic)
    }

    /// Counts one path under the labels `state` and `reason`.
    pub fn count_path(&self, state: &'static str, reason: &'static str) -> PathGuard {
        let labels = [self.nic, state, reason];
        PATHS.with(labels).add(1.0);
        PathGuard(labels)
    }
}

impl fmt::Debug for NicMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NicMetrics({})", self.nic)
    }
}

/// Counts one path in one state for as long as it lives.
#[derive(Debug)]
#[must_use = "the path is counted only until this is dropped"]
pub struct PathGuard([&'static str; 3]);

impl Drop for PathGuard {
    fn drop(&mut self) {
        PATHS.with(self.0).add(-1.0);
    }
}

/// Counts one device as lost for as long as it lives.
#[derive(Debug)]
#[must_use = "the device is counted only until this is dropped"]
pub struct LossGuard(&'static str);

impl Drop for LossGuard {
    fn drop(&mut self) {
        LOST.with([self.0]).add(-1.0);
    }
}
