use std::{fmt, time::Duration};

use serde::{Serialize, Serializer};
use store_client::{Blocks, Estimate};
use store_master::admin::hits;
use transfer_engine::MemoryLocation;

use super::{args::Args, calls::Calls, player::ReplayStats};
use crate::{latency::Percentiles, status::json, units};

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
        let mut view = json::blocks(self.blocks);
        view["capacity_curve"] = json::curve(&self.capacity_curve);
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
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (hit, total, master) = (self.hit_blocks, self.total_blocks, &self.master);
        let [rate, lru] = [self.hit_rate, self.lru_hit_rate].map(hits::percent);
        let (all, get, put) = (
            self.gb_per_second,
            self.get_gb_per_second,
            self.put_gb_per_second,
        );
        let [gets, puts] = [&self.get_transport, &self.put_transport]
            .map(|names| if names.is_empty() { "none" } else { names });
        writeln!(f, "memory       {}", self.memory)?;
        writeln!(f, "transport    get {gets}, put {puts}")?;
        writeln!(f, "requests     {} in {:.2} s", self.requests, self.seconds)?;
        writeln!(
            f,
            "hit blocks   {hit} of {total} ({rate}), every byte checked"
        )?;
        writeln!(f, "under LRU    {lru}, simulated")?;
        writeln!(f, "master says  {}", hits::hit_rate(master.blocks))?;
        writeln!(f, "its misses   {}", hits::misses(master.blocks))?;
        writeln!(f, "its curve    {}", hits::curve(&master.capacity_curve))?;
        writeln!(f, "throughput   {all:.2} GB/s (get {get:.2}, put {put:.2})")?;
        writeln!(f, "get latency  {}", self.get_latency_us)?;
        writeln!(f, "put latency  {}", self.put_latency_us)?;
        if self.refused_blocks > 0 {
            writeln!(f, "no room for  {} blocks", self.refused_blocks)?;
        }
        Ok(())
    }
}
