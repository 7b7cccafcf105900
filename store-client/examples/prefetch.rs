//! A whole store in one process: puts some pages, then gets them with several batches in flight.
//!
//! `cargo run -p store-client --example prefetch`

use store_client::{AsyncGetContext, Client, PutOptions};
use store_donor::Donor;
use store_master::Master;
use transfer_engine::{Access, Engine, EngineConfig};

const PAGE_BYTES: usize = 64 << 10;
const PAGES_PER_REQUEST: usize = 16;
const REQUESTS: usize = 8;
const IN_FLIGHT: usize = 4;

fn keys_of(request: usize) -> Vec<String> {
    let key = |page| format!("request-{request}/page-{page}");
    (0..PAGES_PER_REQUEST).map(key).collect()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::start(EngineConfig::default()).await?;
    let master = Master::start("127.0.0.1:0", Default::default()).await?;
    let address = master.address().to_string();
    let donor = Donor::start(engine.clone(), &address, store_donor::Config::new(64 << 20)).await?;
    let client = Client::connect(engine.clone(), &address, Default::default()).await?;

    let pool_bytes = IN_FLIGHT * PAGES_PER_REQUEST * PAGE_BYTES;
    let pool = engine.allocate(pool_bytes, Access::Local).await?;
    let mut free: Vec<_> = pool.into_chunks(PAGE_BYTES).collect();

    for request in 0..REQUESTS {
        let (keys, mut pages) = (
            keys_of(request),
            free.split_off(free.len() - PAGES_PER_REQUEST),
        );
        for (key, page) in keys.iter().zip(&mut pages) {
            page.copy_in(0, key.as_bytes())?;
        }
        for outcome in client.batch_put(&keys, pages, &PutOptions::default()).await {
            outcome.result?;
            free.extend(outcome.buffers);
        }
    }

    let context = AsyncGetContext::new(&client, IN_FLIGHT);
    let mut requests = 0..REQUESTS;
    loop {
        for request in requests.by_ref().take(IN_FLIGHT - context.in_flight()) {
            context.submit(&keys_of(request), free.drain(..PAGES_PER_REQUEST))?;
        }
        let Ok(completed) = context.wait_any(None).await else {
            break;
        };
        let first = completed.outcomes[0].result.clone()?;
        println!("{:?} arrived over {}", completed.token, first.source);
        for outcome in completed.outcomes {
            outcome.result?;
            free.extend(outcome.buffers);
        }
    }

    donor.shutdown().await;
    Ok(())
}
