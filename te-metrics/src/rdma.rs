//! The metrics of RDMA paths. They are summed over peers, so their number stays bounded.

use std::{collections::BTreeSet, fmt};

use metrics::Unit;
use parking_lot::Mutex;

use crate::metric::{Counter, Gauge, Metric, Series};

static PATHS: Metric<Gauge, 3> = Metric::new(
    "te_rdma_paths",
    Unit::Count,
    ["nic", "state", "reason"],
    "Paths from a local NIC to the NICs of open peers.",
);
static FAILURES: Metric<Counter, 2> = Metric::new(
    "te_rdma_path_failures_total",
    Unit::Count,
    ["nic", "reason"],
    "Times that a live path has failed.",
);
static BYTES: Metric<Counter, 1> = Metric::new(
    "te_rdma_nic_bytes_total",
    Unit::Bytes,
    ["nic"],
    "Bytes that the requests of this process have moved through a local NIC.",
);
static EVICTIONS: Metric<Counter, 1> = Metric::new(
    "te_rdma_endpoint_evictions_total",
    Unit::Count,
    ["nic"],
    "Connections that were closed to make room for others.",
);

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
