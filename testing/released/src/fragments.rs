//! The blocks of the docs that are no whole programs, each amid what it takes for granted.

// The blocks cannot be changed to please a lint.
#![allow(unused_variables, clippy::all)]

use memory_cuda::Cuda;
use store_client::Client;
use store_donor::Donor;
use store_master::Master;
use transfer_engine::{Access, Buffer, Engine, EngineConfig, Request};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[tokio::main]
pub(crate) async fn run(name: &str) -> Result {
    match name {
        "docs/engine-1.rs" => write_and_notify().await,
        "docs/gpu-1.rs" => write_from_a_gpu().await,
        "docs/metrics-1.rs" => serve_metrics(),
        "docs/store-1.rs" => put_and_get().await,
        "docs/store-2.rs" => read_ranges().await,
        _ => Err(format!("{name} has no preamble").into()),
    }
}

async fn write_and_notify() -> Result {
    let (target, pool) = target_at("10.0.0.2:12001").await?;
    let remote_addr = pool.addr();
    include!(concat!(env!("OUT_DIR"), "/docs/engine-1.rs"));
    assert_eq!(target.next_notify().await?.message, "done");
    Ok(())
}

async fn write_from_a_gpu() -> Result {
    let (target, pool) = target_at("127.0.0.1:0").await?;
    let remote_addr = pool.addr();
    let engine = Engine::start(EngineConfig::default()).await?;
    let peer = engine.open(target.name()).await?;
    let mut outcomes = include!(concat!(env!("OUT_DIR"), "/docs/gpu-1.rs"));
    outcomes.remove(0).into_result()?;
    Ok(())
}

fn serve_metrics() -> Result {
    let exporter = include!(concat!(env!("OUT_DIR"), "/docs/metrics-1.rs"));
    std::net::TcpStream::connect("127.0.0.1:9100")?;
    Ok(())
}

async fn put_and_get() -> Result {
    let engine = Engine::start(EngineConfig::default()).await?;
    include!(concat!(env!("OUT_DIR"), "/docs/store-1.rs"));
    Ok(())
}

async fn read_ranges() -> Result {
    const LAYER: usize = 4096;
    let engine = Engine::start(EngineConfig::default()).await?;
    let master = Master::start("127.0.0.1:0", Default::default()).await?;
    let (address, room) = (master.address().to_string(), 1 << 20);
    let donor = Donor::start(engine.clone(), &address, store_donor::Config::new(room)).await?;
    let client = Client::connect(engine.clone(), &address, Default::default()).await?;

    let keys = ["page-0"];
    let mut page = engine.allocate(8 * LAYER, Access::Local).await?;
    page.copy_in(7 * LAYER, &[7; LAYER])?;
    client.put(keys[0], page).await.result?;

    let layer_0 = engine.allocate(LAYER, Access::Local).await?;
    let layer_7 = engine.allocate(LAYER, Access::Local).await?;
    let outcome = include!(concat!(env!("OUT_DIR"), "/docs/store-2.rs")).remove(0);
    outcome.result?;
    assert_eq!(outcome.buffers[1].to_vec()?, [7; LAYER]);
    Ok(())
}

/// An engine that offers 1 MiB.
async fn target_at(address: &str) -> Result<(Engine, Buffer)> {
    let mut config = EngineConfig::default();
    config.listen = address.parse()?;
    let target = Engine::start(config).await?;
    let pool = target.allocate(1 << 20, Access::ReadWrite).await?;
    Ok((target, pool))
}
