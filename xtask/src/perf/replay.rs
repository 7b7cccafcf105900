//! The store under a trace: its speed, and its hits by capacity.

use anyhow::Result;
use serde::Deserialize;

use super::Plan;
use super::engine::Latency;
use super::figures::{KIB, MIB, Plot, Section, Table, digits, size};
use super::service::report_of;

/// Block size, concurrency, and a limit on the requests that keeps large blocks to a few gigabytes.
const SPEEDS: [(u64, u32, Option<u32>); 4] = [
    (4 * KIB, 1, None),
    (4 * KIB, 16, None),
    (64 * KIB, 16, Some(2000)),
    (MIB, 16, Some(200)),
];

/// In blocks.
const ROOMS: [u64; 5] = [2000, 5000, 10_000, 20_000, 50_000];

#[derive(Deserialize)]
struct Replay {
    transport: String,
    requests: u64,
    hit_rate: f64,
    lru_hit_rate: f64,
    seconds: f64,
    get_gb_per_second: f64,
    put_gb_per_second: f64,
    get_latency_us: Latency,
}

pub(super) fn measure_speed(plan: &Plan) -> Result<Section> {
    let mut rows = Vec::new();
    for (block, concurrency, requests) in SPEEDS {
        let limit = requests.map_or(String::new(), |it| format!("--requests={it}"));
        let flags =
            format!("--block-size={block} --capacity=2GiB --concurrency={concurrency} {limit}");
        let run = replay(plan, &flags)?;
        rows.push([
            run.transport,
            size(block),
            concurrency.to_string(),
            run.requests.to_string(),
            percent(run.hit_rate),
            digits(run.seconds),
            digits(run.get_gb_per_second),
            digits(run.put_gb_per_second),
            digits(run.get_latency_us.p50),
            digits(run.get_latency_us.p99),
        ]);
    }
    let headings = [
        "transport",
        "block",
        "concurrency",
        "requests",
        "hit rate",
        "seconds",
        "get GB/s",
        "put GB/s",
        "get p50 us",
        "get p99 us",
    ];
    let method = format!(
        "Replays of {}, with 2 GiB of capacity. Every byte is checked.",
        trace(plan)
    );
    let mut section = Section::new("Store under a trace", method);
    section.tables.push(Table::new(headings, rows));
    Ok(section)
}

pub(super) fn measure_hits(plan: &Plan) -> Result<Section> {
    let run = |room| {
        replay(
            plan,
            &format!("--block-size=4KiB --capacity={}", room * 4 * KIB),
        )
    };
    let runs = ROOMS.into_iter().map(run).collect::<Result<Vec<_>>>()?;

    let method = format!(
        "Replays of {} through the store, one request at a time. LRU, Mooncake's policy, is simulated.",
        trace(plan)
    );
    let mut section = Section::new("Hits by capacity", method);
    let row = |(room, run): (u64, &Replay)| {
        [
            room.to_string(),
            percent(run.hit_rate),
            percent(run.lru_hit_rate),
        ]
    };
    let rows = ROOMS.into_iter().zip(&runs).map(row);
    section
        .tables
        .push(Table::new(["room in blocks", "kvferry", "LRU"], rows));
    let ticks = ROOMS.map(|room| room.to_string());
    let mut plot = Plot::new(
        "Hit rate by capacity",
        "room in blocks",
        "% of blocks",
        ticks,
    );
    plot.add("kvferry", runs.iter().map(|run| 100.0 * run.hit_rate));
    plot.add("LRU", runs.iter().map(|run| 100.0 * run.lru_hit_rate));
    section.plots.push(plot);
    Ok(section)
}

fn replay(plan: &Plan, flags: &str) -> Result<Replay> {
    let mut replay = plan.programs.kvferry(&format!("replay --json {flags}"));
    report_of(
        replay
            .args(["--protocol", &plan.protocol])
            .args(&plan.trace),
    )
}

fn trace(plan: &Plan) -> String {
    let name = plan.trace.as_ref().and_then(|path| path.file_name());
    name.map_or("a generated trace".into(), |it| it.display().to_string())
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
