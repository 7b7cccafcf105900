//! Transfers between two processes, against Mooncake's and against bare sockets.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::cpu::cores_during;
use super::figures::{Comparison, Figure, KIB, MIB, Plot, Section, Table, digits, size};
use super::programs::Mooncake;
use super::service::{Service, report_of};
use super::{Plan, sockets};
use crate::command::CommandExt;

/// Each with its goal against Mooncake.
const BLOCKS: [(u64, Option<f64>); 5] = [
    (4 * KIB, Some(25.0)),
    (16 * KIB, None),
    (64 * KIB, Some(4.0)),
    (256 * KIB, None),
    (MIB, Some(2.2)),
];
const OPERATIONS: [&str; 2] = ["read", "write"];
const THREADS: u64 = 2;
const BATCH: u64 = 128;
const ROUND: Duration = Duration::from_secs(2);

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
    runs: Vec<Bench>,
    ours: Figure,
    theirs: Figure,
    bare: Figure,
}

pub(super) fn measure(plan: &Plan) -> Result<Section> {
    let flags = format!(
        "--protocol={} --threads={THREADS} --batch_size={BATCH} --buffer_size={}",
        plan.protocol,
        THREADS * BATCH * MIB
    );
    let ours = Target::ours(plan, &flags, "")?;
    let mooncake = plan.programs.mooncake.as_ref();
    let theirs = mooncake
        .map(|it| Target::theirs(plan, it, &flags, ""))
        .transpose()?;

    let mut rows = Vec::new();
    for (block, goal) in BLOCKS {
        for operation in OPERATIONS {
            let work = format!("--operation={operation} --duration={}", ROUND.as_secs());
            let mut row = Row {
                block,
                operation,
                goal,
                ..Row::default()
            };
            for _ in 0..plan.rounds {
                let (bench, cores) = cores_during(|| ours.run_ours(plan, block, &work))?;
                row.ours.add_throughput(bench.gb_per_second, cores);
                row.runs.push(bench);
                if block == MIB {
                    let (rate, cores) = cores_during(|| sockets::stream(THREADS, BATCH, ROUND))?;
                    row.bare.add_throughput(rate, cores);
                }
                if let Some((mooncake, target)) = mooncake.zip(theirs.as_ref()) {
                    let (rate, cores) =
                        cores_during(|| target.run_theirs(mooncake, block, BATCH, &work))?;
                    row.theirs.add_throughput(rate, cores);
                }
            }
            row.runs
                .sort_by(|a, b| a.gb_per_second.total_cmp(&b.gb_per_second));
            rows.push(row);
        }
    }
    Ok(section(&rows, mooncake.is_some()))
}

fn section(rows: &[Row], has_mooncake: bool) -> Section {
    let method = format!(
        "Two processes on this host, {THREADS} threads, batches of {BATCH}, rounds of {ROUND:?}. Latency is of a batch."
    );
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
    for row in rows {
        let work = format!("{} {}", row.operation, size(row.block));
        let compare = |against, goal| Comparison::new((&work, "GB/s"), &row.ours, against, goal);
        section
            .comparisons
            .extend(has_mooncake.then(|| compare(("Mooncake", &row.theirs), row.goal)));
        section
            .comparisons
            .extend((row.block == MIB).then(|| compare(("bare sockets", &row.bare), Some(0.9))));
    }

    let ticks = || BLOCKS.map(|(block, _)| size(block));
    let mut throughput = Plot::new("Throughput by block size", "block", "GB/s", ticks());
    let mut latency = Plot::new("Mean latency of a batch", "block", "ms", ticks());
    latency.is_logarithmic = true;
    for (side, name) in ["kvferry", "Mooncake"][..=usize::from(has_mooncake)]
        .iter()
        .enumerate()
    {
        for operation in OPERATIONS {
            let rows = rows.iter().filter(|row| row.operation == operation);
            let rate = |row: &Row| [&row.ours, &row.theirs][side].median();
            // Each thread always has one batch in flight.
            let millis = |row: &Row| (THREADS * BATCH * row.block) as f64 / rate(row) / 1e6;
            throughput.add(format!("{name} {operation}"), rows.clone().map(rate));
            latency.add(format!("{name} {operation}"), rows.map(millis));
        }
    }
    section.plots = vec![throughput, latency];
    section
}

impl Row {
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
