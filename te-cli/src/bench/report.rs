use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use clap::{ValueEnum, builder::PossibleValue};
use serde::Serialize;
use transfer_engine::Operation;

use super::{Args, submitter::Tally};
use crate::{latency::Percentiles, units};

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
}

impl Report {
    pub(super) fn new(args: &Args, tally: &Tally, elapsed: Duration) -> Self {
        let seconds = elapsed.as_secs_f64();
        let requests_per_second = tally.batches as f64 * f64::from(args.batch_size) / seconds;
        Self {
            transport: units::transports(&tally.protocols),
            operation: Operation::from(args.operation).as_str(),
            block_size: args.block_size,
            batch_size: args.batch_size,
            threads: args.threads,
            seconds,
            batches: tally.batches,
            gb_per_second: requests_per_second * args.block_size as f64 / 1e9,
            requests_per_second,
            latency_us: tally.latencies.percentiles(),
            verified: args.verify,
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
        let throughput = format!(
            "{:.precision$} {}/s",
            self.gb_per_second * 1e9 / unit.bytes,
            unit.name
        );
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
