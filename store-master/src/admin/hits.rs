//! The master's hit rate, causes of misses and capacity curve, as the page and every command word them.

use bytesize::ByteSize;

use crate::{Blocks, Estimate, Miss};

pub(super) const NO_ESTIMATE: &str = "no estimate yet";

/// Such as `61.2%`.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// Such as `61.2% of 5000 blocks`.
pub fn hit_rate(blocks: Blocks) -> String {
    match (blocks.hit_rate(), blocks.needed()) {
        (None, _) => "-".to_owned(),
        (Some(rate), 1) => format!("{} of 1 block", percent(rate)),
        (Some(rate), needed) => format!("{} of {needed} blocks", percent(rate)),
    }
}

pub(super) fn cause(cause: Miss) -> &'static str {
    match cause {
        Miss::NeverStored => "never stored",
        Miss::Evicted => "evicted",
        Miss::Lost => "lost with a donor",
        Miss::Removed => "removed",
        Miss::BehindMiss => "behind a miss",
    }
}

/// The share of all needed blocks that missed for `cause`, so that these and the hit rate add up.
pub(super) fn share_missed(blocks: Blocks, cause: Miss) -> f64 {
    blocks.missed(cause) as f64 / blocks.needed().max(1) as f64
}

/// Such as `30.0% never stored, 8.8% evicted`, without the causes that have no block.
pub fn misses(blocks: Blocks) -> String {
    let causes = Miss::ALL.into_iter().filter(|&it| blocks.missed(it) > 0);
    let describe = |it| format!("{} {}", percent(share_missed(blocks, it)), cause(it));
    list(causes.map(describe), "-")
}

/// Such as `0.5x`.
pub(super) fn multiple(estimate: &Estimate) -> String {
    format!("{}x", f64::from(estimate.percent_of_capacity) / 100.0)
}

/// Such as `40.0% at 1.0 GiB, 55.0% at 2.0 GiB`.
pub fn curve(curve: &[Estimate]) -> String {
    let describe = |it: &Estimate| {
        let (rate, capacity) = (percent(it.hit_rate()), ByteSize(it.capacity_bytes));
        format!("{rate} at {capacity}")
    };
    list(curve.iter().map(describe), NO_ESTIMATE)
}

fn list(items: impl Iterator<Item = String>, if_empty: &str) -> String {
    let list = items.reduce(|list, item| list + ", " + &item);
    list.unwrap_or_else(|| if_empty.to_owned())
}
