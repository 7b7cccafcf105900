//! The master's hit rate, and what it would be in a store of another size.

use crate::dynamic::declare_dynamic;
use crate::metric::declare;

declare! {
    /// Blocks that were served instead of computed again.
    SERVED: Counter of Count = "master_blocks_served_total";
    /// Blocks that were computed instead of served.
    MISSED: Counter of Count = "master_blocks_missed_total" by "cause";
}
declare_dynamic! {
    /// The hit rate of the last hour in a store of this share of the present size.
    ESTIMATED_HIT_RATIO: gauge = "master_estimated_hit_ratio" by "capacity_percent";
    /// The memory and disks that such a store would have.
    ESTIMATED_CAPACITY: gauge = "master_estimated_capacity_bytes" by "capacity_percent";
}

/// Blocks that requests needed.
#[derive(Clone, Debug)]
pub struct BlockCounts {
    /// Those that were served.
    pub served: u64,
    /// The others, by the name of their cause.
    pub missed: Vec<(&'static str, u64)>,
}

/// Records the blocks that the master has counted since the last call.
pub fn record_blocks(blocks: &BlockCounts) {
    SERVED.with([]).add(blocks.served);
    for &(cause, count) in &blocks.missed {
        MISSED.with([cause]).add(count);
    }
}

/// Records each point of the capacity curve: its percentage of the present capacity, its capacity
/// in bytes and its hit rate. The series of other points go away.
pub fn record_capacity_curve(points: &[(u32, u64, f64)]) {
    ESTIMATED_CAPACITY.set((points.iter()).map(|&(percent, bytes, _)| ([percent], bytes as f64)));
    ESTIMATED_HIT_RATIO.set(points.iter().map(|&(percent, _, rate)| ([percent], rate)));
}

#[cfg(feature = "exporter")]
pub(super) fn render(page: &mut String) {
    ESTIMATED_HIT_RATIO.render(page);
    ESTIMATED_CAPACITY.render(page);
}
