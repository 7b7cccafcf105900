//! Transfers between two processes, against Mooncake's, NIXL's and bare sockets.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::cpu::cores_during;
use super::figures::{Comparison, Figure, KIB, MIB, Plot, Section, Table, digits, size};
use super::nixl::Nixl;
use super::programs::Mooncake;
use super::service::{Service, report_of};
use super::{Plan, sockets};
use crate::command::CommandExt;

/// Each with its goal against Mooncake.
const BLOCKS: [(u64, Option<f64>); 6] = [
    (4 * KIB, Some(25.0)),
    (16 * KIB, None),
    (20 * KIB, Some(9.0)),
    (64 * KIB, Some(5.0)),
    (256 * KIB, None),
    (MIB, Some(2.2)),
];
const GOAL_AGAINST_NIXL: f64 = 1.0;
const GOAL_AGAINST_SOCKETS: f64 = 0.9;
/// For reads, against those of any smaller block.
const GOAL_AGAINST_SMALLER: f64 = 0.8;
const OPERATIONS: [&str; 2] = ["read", "write"];
pub(super) const THREADS: u64 = 2;
pub(super) const BATCH: u64 = 128;
pub(super) const TARGET_BYTES: u64 = THREADS * BATCH * MIB;
/// Mooncake's bench takes whole seconds.
pub(super) const ROUND: Duration = Duration::from_secs(1);

/// A bench's target, and the flags of its initiators.
pub(super) struct Target {
    service: Service,
    flags: String,
}

#[derive(Deserialize)]
pub(super) struct Bench {
    transport: String,
    pub(super) gb_per_second: f64,
    requests_per_second: f64,
    latency_us: Latency,
}

#[derive(Deserialize)]
pub(super) struct Latency {
    pub(super) p50: f64,
    pub(super) p99: f64,
}

#[derive(Default)]
struct Row {
    block: u64,
    operation: &'static str,
    goal: Option<f64>,
    /// The slowest first.
    runs: Vec<Bench>,
    ours: Figure,
    mooncake: Figure,
    nixl: Figure,
    bare: Figure,
}

pub(super) fn measure(plan: &Plan) -> Result<Section> {
    let flags = format!(
        "--protocol={} --threads={THREADS} --batch_size={BATCH} --buffer_size={TARGET_BYTES}",
        plan.protocol
    );
    let ours = Target::ours(plan, &flags, "")?;
    let mooncake = plan.programs.mooncake.as_ref();
    let theirs = mooncake
        .map(|it| Target::theirs(plan, it, &flags, ""))
        .transpose()?;

    let mut rows = Vec::new();
    for operation in OPERATIONS {
        for (block, goal) in BLOCKS {
            let check = format!("--operation={operation} --duration=1ms --verify");
            ours.run_ours(plan, block, &check)?;
            rows.push(Row {
                block,
                operation,
                goal,
                ..Row::default()
            });
        }
    }
    // A row's rounds are far apart, so that a slow spell of the machine does not pass for a dip.
    for _ in 0..plan.rounds {
        for row in &mut rows {
            let (block, operation) = (row.block, row.operation);
            let work = format!("--operation={operation} --duration={}", ROUND.as_secs());
            let (bench, cores) = cores_during(|| ours.run_ours(plan, block, &work))?;
            row.add(bench, cores);
            if block == MIB {
                let (rate, cores) = cores_during(|| sockets::stream(THREADS, BATCH, ROUND))?;
                row.bare.add_throughput(rate, cores);
            }
            if let Some(nixl) = &plan.programs.nixl {
                let (rate, cores) = nixl.run(operation, block)?;
                row.nixl.add_throughput(rate, cores);
            }
            if let Some((mooncake, target)) = mooncake.zip(theirs.as_ref()) {
                let (rate, cores) =
                    cores_during(|| target.run_theirs(mooncake, block, BATCH, &work))?;
                row.mooncake.add_throughput(rate, cores);
            }
        }
    }
    Ok(section(&rows))
}

fn section(rows: &[Row]) -> Section {
    let mut method = format!(
        "Two processes on this host, {THREADS} threads, batches of {BATCH}, rounds of {ROUND:?}. \
         No two blocks of a batch are neighbours, so none can be merged. kvferry's bytes are \
         checked first. Latency is of a batch. The last row is the worst of any read against a \
         smaller one."
    );
    if !rows[0].nixl.is_empty() {
        method = format!("{method} {}", Nixl::method());
    }
    let mut section = Section::new("Engine", method);
    let headings = [
        "transport",
        "operation",
        "block",
        "GB/s",
        "requests/s",
        "p50 us",
        "p99 us",
    ];
    section
        .tables
        .push(Table::new(headings, rows.iter().map(Row::cells)));
    let comparisons = rows.iter().flat_map(Row::comparisons);
    section.comparisons = comparisons.chain(worst_drop(rows)).collect();
    section.plots = plots(rows);
    section
}

/// The reads that do worst against those of a smaller block.
fn worst_drop(rows: &[Row]) -> Option<Comparison> {
    let reads = || rows.iter().filter(|row| row.operation == "read");
    let pairs = reads().flat_map(|large| reads().map(move |small| (large, small)));
    let ratio = |(large, small): &(&Row, &Row)| large.ours.median() / small.ours.median();
    let (large, small) = pairs
        .filter(|(large, small)| large.block > small.block)
        .min_by(|a, b| ratio(a).total_cmp(&ratio(b)))?;
    Some(large.compare(&small.work(), &small.ours, Some(GOAL_AGAINST_SMALLER)))
}

fn plots(rows: &[Row]) -> Vec<Plot> {
    let ticks = || BLOCKS.map(|(block, _)| size(block));
    let mut throughput = Plot::new("Throughput by block size", "block", "GB/s", ticks());
    let mut latency = Plot::new("Mean latency of a batch", "block", "ms", ticks());
    latency.is_logarithmic = true;
    for (side, name) in ["kvferry", "Mooncake", "NIXL"].into_iter().enumerate() {
        let rate = |row: &Row| [&row.ours, &row.mooncake, &row.nixl][side].median();
        // Each thread always has one batch in flight.
        let millis = |row: &Row| (THREADS * BATCH * row.block) as f64 / rate(row) / 1e6;
        if rate(&rows[0]) == 0.0 {
            continue;
        }
        for operation in OPERATIONS {
            let rows = rows.iter().filter(|row| row.operation == operation);
            throughput.add(format!("{name} {operation}"), rows.clone().map(rate));
            latency.add(format!("{name} {operation}"), rows.map(millis));
        }
    }
    vec![throughput, latency]
}

impl Row {
    fn add(&mut self, bench: Bench, busy_cores: f64) {
        self.ours.add_throughput(bench.gb_per_second, busy_cores);
        self.runs.push(bench);
        self.runs
            .sort_by(|a, b| a.gb_per_second.total_cmp(&b.gb_per_second));
    }

    fn work(&self) -> String {
        format!("{} {}", self.operation, size(self.block))
    }

    fn comparisons(&self) -> impl Iterator<Item = Comparison> {
        let others = [
            ("Mooncake", &self.mooncake, self.goal),
            ("NIXL", &self.nixl, Some(GOAL_AGAINST_NIXL)),
            ("bare sockets", &self.bare, Some(GOAL_AGAINST_SOCKETS)),
        ];
        let measured = others.into_iter().filter(|(_, it, _)| !it.is_empty());
        measured.map(|(name, figure, goal)| self.compare(name, figure, goal))
    }

    fn compare(&self, name: &str, theirs: &Figure, goal: Option<f64>) -> Comparison {
        Comparison::new((&self.work(), "GB/s"), &self.ours, (name, theirs), goal)
    }

    fn cells(&self) -> [String; 7] {
        let run = &self.runs[self.runs.len() / 2];
        [
            run.transport.clone(),
            self.operation.into(),
            size(self.block),
            digits(run.gb_per_second),
            digits(run.requests_per_second),
            digits(run.latency_us.p50),
            digits(run.latency_us.p99),
        ]
    }
}

impl Target {
    const DISCOVERY: &str = "--metadata_server=P2PHANDSHAKE --local_server_name=127.0.0.1";

    /// `own_flags` are for the target alone, and override `flags`.
    pub(super) fn ours(plan: &Plan, flags: &str, own_flags: &str) -> Result<Self> {
        let words = format!(
            "bench --mode=target {} {flags} {own_flags}",
            Self::DISCOVERY
        );
        Self::start(plan.programs.kvferry(&words), flags)
    }

    pub(super) fn theirs(
        plan: &Plan,
        mooncake: &Mooncake,
        flags: &str,
        own_flags: &str,
    ) -> Result<Self> {
        let words = format!("--mode=target {} {flags} {own_flags}", Self::DISCOVERY);
        let mut target = Self::start(mooncake.program("transfer_engine_bench", &words)?, flags)?;
        // It announces its port before it has any memory.
        let probe = format!(
            "bench {} --block_size=1 --batch_size=1 --duration=1ms",
            target.flags
        );
        target
            .service
            .wait_for(|_| plan.programs.kvferry(&probe).read().ok())?;
        Ok(target)
    }

    fn start(command: Command, flags: &str) -> Result<Self> {
        let (service, address) = Service::listening(command)?;
        let flags = format!("{} {flags} --segment_id={address}", Self::DISCOVERY);
        Ok(Self { service, flags })
    }

    pub(super) fn run_ours(&self, plan: &Plan, block: u64, work: &str) -> Result<Bench> {
        let words = format!("bench --json {} --block_size={block} {work}", self.flags);
        report_of(&mut plan.programs.kvferry(&words))
    }

    /// In GB/s, from its count of batches, since it prints too few digits of its own rate.
    pub(super) fn run_theirs(
        &self,
        mooncake: &Mooncake,
        block: u64,
        batch: u64,
        work: &str,
    ) -> Result<f64> {
        let words = format!("{} --block_size={block} {work}", self.flags);
        let output = mooncake
            .program("transfer_engine_bench", &words)?
            .output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "Mooncake's bench failed:\n{log}");
        let number = |label| {
            log.split_once(label)?
                .1
                .split_once(',')?
                .0
                .parse::<f64>()
                .ok()
        };
        let result = number("Test completed: duration ").zip(number("batch count "));
        let (seconds, batches) =
            result.with_context(|| format!("Mooncake gave no result:\n{log}"))?;
        Ok(batches * (batch * block) as f64 / seconds / 1e9)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_drop_is_of_reads_and_may_span_several_sizes() {
        let row = |(operation, kib, rate): (_, u64, f64)| Row {
            block: kib * KIB,
            operation,
            ours: Figure::from_iter([rate]),
            ..Row::default()
        };
        let rows = [
            ("read", 4, 2.0),
            ("read", 16, 8.0),
            ("read", 20, 7.0),
            ("read", 64, 6.0),
            ("write", 256, 1.0),
        ];
        let mut section = Section::default();
        section.comparisons.extend(worst_drop(&rows.map(row)));
        assert_eq!(
            section.all_tables().next().unwrap().rows[0].join(" "),
            "read 64 KiB GB/s 6.00 read 16 KiB 8.00 0.750x 0.8x: MISSED"
        );
    }
}
