//! The master's hit rate, causes of misses and capacity curve, as every command words them.

use bytesize::ByteSize;
use serde_json::{Map, Value, json};
use store_client::{Blocks, Estimate, Miss};

pub(crate) const NO_ESTIMATE: &str = "no estimate yet";

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// Such as `61.2% of 5000 blocks`.
pub(crate) fn hit_rate(blocks: Blocks) -> String {
    match (blocks.hit_rate(), blocks.needed()) {
        (None, _) => "-".to_owned(),
        (Some(rate), 1) => format!("{} of 1 block", percent(rate)),
        (Some(rate), needed) => format!("{} of {needed} blocks", percent(rate)),
    }
}

pub(crate) fn cause(cause: Miss) -> &'static str {
    match cause {
        Miss::NeverStored => "never stored",
        Miss::Evicted => "evicted",
        Miss::Lost => "lost with a donor",
        Miss::Removed => "removed",
        Miss::BehindMiss => "behind a miss",
    }
}

/// The share of all needed blocks that missed for `cause`, so that these and the hit rate add up.
pub(crate) fn share_missed(blocks: Blocks, cause: Miss) -> f64 {
    blocks.missed(cause) as f64 / blocks.needed().max(1) as f64
}

/// Such as `30.0% never stored, 8.8% evicted`, without the causes that have no block.
pub(crate) fn misses(blocks: Blocks) -> String {
    let causes = Miss::ALL.into_iter().filter(|&it| blocks.missed(it) > 0);
    let describe = |it| format!("{} {}", percent(share_missed(blocks, it)), cause(it));
    list(causes.map(describe), "-")
}

/// Such as `0.5x`.
pub(crate) fn multiple(estimate: &Estimate) -> String {
    format!("{}x", f64::from(estimate.percent_of_capacity) / 100.0)
}

/// Such as `40.0% at 1.0 GiB, 55.0% at 2.0 GiB`.
pub(crate) fn curve(curve: &[Estimate]) -> String {
    let describe = |it: &Estimate| {
        let (rate, capacity) = (percent(it.hit_rate()), ByteSize(it.capacity_bytes));
        format!("{rate} at {capacity}")
    };
    list(curve.iter().map(describe), NO_ESTIMATE)
}

pub(crate) fn blocks_json(blocks: Blocks) -> Value {
    let missed = Miss::ALL.map(|cause| (cause.as_str().to_owned(), blocks.missed(cause).into()));
    json!({
        "needed": blocks.needed(),
        "served": blocks.served,
        "hit_rate": blocks.hit_rate(),
        "missed": Map::from_iter(missed),
    })
}

pub(crate) fn curve_json(curve: &[Estimate]) -> Value {
    let describe = |estimate: &Estimate| {
        json!({
            "percent_of_capacity": estimate.percent_of_capacity,
            "capacity_bytes": estimate.capacity_bytes,
            "hit_rate": estimate.hit_rate(),
        })
    };
    curve.iter().map(describe).collect()
}

fn list(items: impl Iterator<Item = String>, if_empty: &str) -> String {
    let list = items.reduce(|list, item| list + ", " + &item);
    list.unwrap_or_else(|| if_empty.to_owned())
}
