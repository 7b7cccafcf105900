use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use clap::{ValueEnum, builder::PossibleValue};
use serde::Serialize;
use transfer_engine::{Operation, RailStatus};

use super::{Args, submitter::ThreadStats};
use crate::{
    latency::{Latencies, Percentiles},
    units,
};

#[derive(Debug, Serialize)]
pub(super) struct Report {
    transport: String,
    operation: &'static str,
    block_size: usize,
    batch_size: u32,
    threads: u16,
    seconds: f64,
    batches: u64,
    gb_per_second: f64,
    requests_per_second: f64,
    /// Of a batch.
    latency_us: Percentiles,
    verified: bool,
    /// By the initiator's buffer: `cuda:0`, `cpu:1`.
    buffers: Vec<Breakdown>,
    /// By the initiator's RDMA device.
    nics: Vec<Breakdown>,
}

#[derive(Debug, Serialize)]
struct Breakdown {
    name: String,
    gb_per_second: f64,
    /// Of the whole run's bytes.
    share: f64,
}

impl Report {
    pub(super) fn new(
        args: &Args,
        all_stats: &[ThreadStats],
        elapsed: Duration,
        rails_before: &[RailStatus],
        rails: &[RailStatus],
    ) -> Self {
        let (mut latencies, mut protocols) = (Latencies::default(), BTreeSet::new());
        let mut batches_by_buffer = BTreeMap::<_, u64>::new();
        for stats in all_stats {
            latencies.merge(&stats.latencies);
            protocols.extend(&stats.protocols);
            *batches_by_buffer.entry(stats.location).or_default() += stats.batches;
        }
        let (seconds, batches) = (elapsed.as_secs_f64(), batches_by_buffer.values().sum());
        let bytes_of =
            |batches: u64| batches as f64 * f64::from(args.batch_size) * args.block_size as f64;
        let part = |name, bytes| Breakdown {
            name,
            gb_per_second: bytes / seconds / 1e9,
            share: bytes / bytes_of(batches),
        };
        let of_buffer = |(location, &batches)| part(format!("{location}"), bytes_of(batches));
        let of_rail = |(rail, before): (&RailStatus, &RailStatus)| {
            part(rail.nic.clone(), (rail.bytes - before.bytes) as f64)
        };
        Self {
            transport: units::transports(&protocols),
            operation: Operation::from(args.operation).as_str(),
            block_size: args.block_size,
            batch_size: args.batch_size,
            threads: args.threads,
            seconds,
            batches,
            gb_per_second: bytes_of(batches) / seconds / 1e9,
            requests_per_second: batches as f64 * f64::from(args.batch_size) / seconds,
            latency_us: latencies.percentiles(),
            verified: args.verify,
            buffers: batches_by_buffer.iter().map(of_buffer).collect(),
            nics: rails.iter().zip(rails_before).map(of_rail).collect(),
        }
    }

    pub(super) fn print(&self, args: &Args) -> Result<()> {
        let Self {
            transport,
            operation,
            seconds,
            batches,
            ..
        } = self;
        let (unit, precision) = (args.report_unit, args.report_precision.into());
        let rate = |gb_per_second: f64| {
            format!(
                "{:.precision$} {}/s",
                gb_per_second * 1e9 / unit.bytes,
                unit.name
            )
        };
        let throughput = rate(self.gb_per_second);
        // Scripts written for Mooncake look for this line, on standard error.
        eprintln!(
            "Test completed: duration {seconds:.2}, batch count {batches}, throughput {throughput}"
        );

        let mut out = io::stdout().lock();
        if args.json {
            return Ok(writeln!(out, "{}", serde_json::to_string(self)?)?);
        }
        writeln!(out, "transport      {transport}")?;
        writeln!(
            out,
            "throughput     {throughput}, {:.0} {operation}s/s",
            self.requests_per_second
        )?;
        for Breakdown {
            name,
            gb_per_second,
            share,
        } in self.buffers.iter().chain(&self.nics)
        {
            writeln!(
                out,
                "  {name:<12} {} ({:.0}%)",
                rate(*gb_per_second),
                100.0 * share
            )?;
        }
        writeln!(out, "batch latency  {}", self.latency_us)?;
        if self.verified {
            writeln!(out, "verified       every byte")?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Unit {
    name: &'static str,
    bytes: f64,
}

const UNITS: [Unit; 9] = [
    Unit::new("GB", 1e9),
    Unit::new("MB", 1e6),
    Unit::new("KB", 1e3),
    Unit::new("GiB", (1 << 30) as f64),
    Unit::new("MiB", (1 << 20) as f64),
    Unit::new("KiB", (1 << 10) as f64),
    Unit::new("Gb", 1e9 / 8.0),
    Unit::new("Mb", 1e6 / 8.0),
    Unit::new("Kb", 1e3 / 8.0),
];

impl Unit {
    const fn new(name: &'static str, bytes: f64) -> Self {
        Self { name, bytes }
    }
}

impl ValueEnum for Unit {
    fn value_variants<'a>() -> &'a [Self] {
        &UNITS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(self.name.into())
    }
}
