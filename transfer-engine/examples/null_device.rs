//! How many pages a second one thread can submit and collect, on an RDMA device that does nothing.
//!
//! `cargo run --release -p transfer-engine --features simulated --example null_device`

use std::alloc::System;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use transfer_engine::{Access, Buffer, Engine, EngineConfig, Operation, Peer, Protocol, Request};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PAGE: usize = 64 << 10;
const IN_FLIGHT: usize = 4;
const LENGTH: Duration = Duration::from_secs(1);

#[tokio::main]
async fn main() -> Result<()> {
    let mut config = EngineConfig::default();
    config.protocols = Protocol::Rdma.into();
    config.rdma.devices = vec![transport_rdma::simulated::NULL_DEVICE.into()];
    let (engine, target) = (
        Engine::start(config.clone()).await?,
        Engine::start(config).await?,
    );
    let pool = target.allocate(2048 * PAGE, Access::ReadOnly).await?;
    let peer = engine.open(target.name()).await?;

    let mut runs = Vec::new();
    for (pages, is_paged) in [(128, false), (1024, false), (1024, true)] {
        let memory = engine
            .allocate(IN_FLIGHT * pages * PAGE, Access::Local)
            .await?;
        let (local, remote) = (Vec::from_iter(0..pages as u32), scattered(pages));
        let batches = memory
            .into_chunks(pages * PAGE)
            .map(|batch| match is_paged {
                true => vec![batch],
                false => batch.into_chunks(PAGE).collect(),
            });
        let request = |(buffer, &page): (Buffer, &u32)| match is_paged {
            true => Request::paged(Operation::Read, buffer, pool.addr(), PAGE, &local, &remote),
            false => Request::read(buffer, pool.addr() + u64::from(page) * PAGE as u64),
        };
        let batch_of = |buffers: Vec<_>| buffers.into_iter().zip(&remote).map(request).collect();
        let (rate, allocations) = tokio::task::block_in_place(|| cycle(&peer, batches, batch_of))?;
        runs.push(json!({
            "shape": format!("{pages} {}", if is_paged { "pages in one request" } else { "requests" }),
            "pages_per_second": rate * pages as f64,
            "allocations_per_batch": allocations,
        }));
    }
    println!("{}", Value::Array(runs));
    Ok(())
}

/// No two are neighbours, so none are merged.
fn scattered(pages: usize) -> Vec<u32> {
    (0..pages as u32).map(|page| 2 * page).collect()
}

/// Keeps the batches in flight, and gives how many end each second and the allocations for each.
fn cycle(
    peer: &Peer,
    batches: impl Iterator<Item = Vec<Buffer>>,
    batch_of: impl Fn(Vec<Buffer>) -> Vec<Request>,
) -> Result<(f64, f64)> {
    let mut in_flight: VecDeque<_> = batches.map(|it| peer.submit(batch_of(it))).collect();
    let allocations = || ALLOCATOR.stats().allocations + ALLOCATOR.stats().reallocations;
    let (started, before, mut ended) = (Instant::now(), allocations(), 0.0);
    while started.elapsed() < LENGTH
        && let Some(oldest) = in_flight.pop_front()
    {
        let buffers = oldest
            .wait()
            .into_iter()
            .map(|outcome| outcome.into_result());
        in_flight.push_back(peer.submit(batch_of(buffers.collect::<std::result::Result<_, _>>()?)));
        ended += 1.0;
    }
    Ok((
        ended / started.elapsed().as_secs_f64(),
        (allocations() - before) as f64 / ended,
    ))
}
