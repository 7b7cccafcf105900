use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use serde::{Serialize, Serializer};
use store_client::{Blocks, Estimate};
use transfer_engine::MemoryLocation;

use super::{Args, calls::Calls, player::ReplayStats};
use crate::{hits, latency::Percentiles, units};

/// Rates are over the whole run, which includes making and checking the bytes.
#[derive(Debug, Serialize)]
pub(super) struct Report {
    /// Where the blocks were put from and got into: `host`, or a GPU such as `cuda:0`.
    memory: String,
    /// Of gets and puts together.
    transport: String,
    get_transport: String,
    put_transport: String,
    calls: Calls,
    ranks: u8,
    block_size: usize,
    concurrency: u16,
    requests: u64,
    total_blocks: u64,
    hit_blocks: u64,
    hit_rate: f64,
    /// Simulated, one request at a time, for a store of the same size.
    lru_hit_rate: f64,
    master: MasterView,
    /// Puts that found no room, in whole blocks.
    refused_blocks: u64,
    seconds: f64,
    gb_per_second: f64,
    get_gb_per_second: f64,
    put_gb_per_second: f64,
    get_latency_us: Percentiles,
    put_latency_us: Percentiles,
}

/// What the master made of the run.
#[derive(Debug)]
pub(super) struct MasterView {
    blocks: Blocks,
    capacity_curve: Vec<Estimate>,
}

impl MasterView {
    pub(super) fn new(
        before: &store_client::Report,
        after: store_client::Report,
        run: Duration,
    ) -> Self {
        // A master that took over during the run began its counts at zero.
        let blocks = match after.total.duration() < run {
            true => after.total.blocks,
            false => after.total.blocks.since(&before.total.blocks),
        };
        Self {
            blocks,
            capacity_curve: after.capacity_curve,
        }
    }
}

impl Serialize for MasterView {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut view = hits::blocks_json(self.blocks);
        view["capacity_curve"] = hits::curve_json(&self.capacity_curve);
        view.serialize(serializer)
    }
}

impl Report {
    pub(super) fn new(
        args: &Args,
        stats: &ReplayStats,
        elapsed: Duration,
        lru_hit_rate: f64,
        master: MasterView,
    ) -> Self {
        let seconds = elapsed.as_secs_f64();
        let rate = |bytes: u64| bytes as f64 / seconds / 1e9;
        Self {
            memory: match args.gpu {
                Some(gpu) => MemoryLocation::Cuda(gpu).to_string(),
                None => "host".to_owned(),
            },
            transport: units::transports(&(&stats.get_protocols | &stats.put_protocols)),
            get_transport: units::transports(&stats.get_protocols),
            put_transport: units::transports(&stats.put_protocols),
            calls: args.calls,
            ranks: args.ranks,
            block_size: args.block_size,
            concurrency: args.concurrency,
            requests: stats.requests,
            total_blocks: stats.total_blocks,
            hit_blocks: stats.hit_blocks,
            hit_rate: stats.hit_blocks as f64 / stats.total_blocks as f64,
            lru_hit_rate,
            master,
            refused_blocks: stats.refused_bytes.div_ceil(args.block_size as u64),
            seconds,
            gb_per_second: rate(stats.read_bytes + stats.written_bytes),
            get_gb_per_second: rate(stats.read_bytes),
            put_gb_per_second: rate(stats.written_bytes),
            get_latency_us: stats.get_latencies.percentiles(),
            put_latency_us: stats.put_latencies.percentiles(),
        }
    }

    pub(super) fn print(&self, as_json: bool) -> Result<()> {
        let mut out = io::stdout().lock();
        if as_json {
            return Ok(writeln!(out, "{}", serde_json::to_string(self)?)?);
        }
        let Self {
            hit_blocks,
            total_blocks,
            refused_blocks,
            ..
        } = self;
        let (get, put) = (self.get_gb_per_second, self.put_gb_per_second);
        let [gets, puts] = [&self.get_transport, &self.put_transport]
            .map(|names| if names.is_empty() { "none" } else { names });
        writeln!(out, "memory       {}", self.memory)?;
        writeln!(out, "transport    get {gets}, put {puts}")?;
        writeln!(
            out,
            "requests     {} in {:.2} s",
            self.requests, self.seconds
        )?;
        writeln!(
            out,
            "hit blocks   {hit_blocks} of {total_blocks} ({:.1}%), every byte checked",
            100.0 * self.hit_rate
        )?;
        writeln!(
            out,
            "under LRU    {:.1}%, simulated",
            100.0 * self.lru_hit_rate
        )?;
        let MasterView {
            blocks,
            capacity_curve,
        } = &self.master;
        writeln!(out, "master says  {}", hits::hit_rate(*blocks))?;
        writeln!(out, "its misses   {}", hits::misses(*blocks))?;
        writeln!(out, "its curve    {}", hits::curve(capacity_curve))?;
        writeln!(
            out,
            "throughput   {:.2} GB/s (get {get:.2}, put {put:.2})",
            self.gb_per_second
        )?;
        writeln!(out, "get latency  {}", self.get_latency_us)?;
        writeln!(out, "put latency  {}", self.put_latency_us)?;
        if *refused_blocks > 0 {
            writeln!(out, "no room for  {refused_blocks} blocks")?;
        }
        Ok(())
    }
}
