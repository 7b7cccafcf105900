use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use serde::Serialize;
use transfer_engine::{Operation, RailStatus};

use super::{
    args::{Args, Unit},
    submitter::ThreadStats,
};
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
    #[serde(skip)]
    unit: Unit,
    #[serde(skip)]
    precision: usize,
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
            unit: args.report_unit,
            precision: args.report_precision.into(),
        }
    }

    /// What scripts written for Mooncake look for, on standard error.
    pub(super) fn mooncake_line(&self) -> String {
        let (seconds, batches, rate) = (self.seconds, self.batches, self.rate(self.gb_per_second));
        format!("Test completed: duration {seconds:.2}, batch count {batches}, throughput {rate}")
    }

    fn rate(&self, gb_per_second: f64) -> String {
        let rate = gb_per_second * 1e9 / self.unit.bytes;
        format!("{rate:.*} {}/s", self.precision, self.unit.name)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rate, requests) = (self.rate(self.gb_per_second), self.requests_per_second);
        writeln!(f, "transport      {}", self.transport)?;
        writeln!(
            f,
            "throughput     {rate}, {requests:.0} {}s/s",
            self.operation
        )?;
        for part in self.buffers.iter().chain(&self.nics) {
            let (rate, percent) = (self.rate(part.gb_per_second), 100.0 * part.share);
            writeln!(f, "  {:<12} {rate} ({percent:.0}%)", part.name)?;
        }
        writeln!(f, "batch latency  {}", self.latency_us)?;
        if self.verified {
            writeln!(f, "verified       every byte")?;
        }
        Ok(())
    }
}
