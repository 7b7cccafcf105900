//! Puts some pages, then gets them with one to eight batches in flight, and prints the gets per
//! second of each round as JSON.
//!
//! `cargo run --release -p store-client --example prefetch [PAGES PAGE_BYTES [MASTER [PROTOCOL]]]`
//!
//! Without a master, a whole store runs in this process.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use store_client::{AsyncGetContext, Client, PutOptions};
use store_donor::Donor;
use store_master::Master;
use transfer_engine::{Access, Buffer, Engine, EngineConfig};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const REQUESTS: usize = 16;
const DEPTHS: [usize; 4] = [1, 2, 4, 8];
const ROUND: Duration = Duration::from_millis(250);

#[tokio::main]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let pages: usize = args.next().map_or(Ok(16), |it| it.parse())?;
    let page_bytes: usize = args.next().map_or(Ok(64 << 10), |it| it.parse())?;
    let (master, protocol) = (args.next(), args.next());
    let mut config = EngineConfig::default();
    config.protocols = protocol.as_deref().unwrap_or("auto").parse()?;
    let engine = Engine::start(config).await?;

    let mut own_store = None;
    let master = match master {
        Some(address) => address,
        None => {
            let master = Master::start("127.0.0.1:0", Default::default()).await?;
            let address = master.address().to_string();
            let room = store_donor::Config::new(2 * REQUESTS * pages * page_bytes);
            own_store = Some((Donor::start(engine.clone(), &address, room).await?, master));
            address
        }
    };
    let client = Client::connect(engine.clone(), &master, Default::default()).await?;

    let pool = engine.allocate(DEPTHS[3] * pages * page_bytes, Access::Local);
    let mut free: Vec<_> = pool.await?.into_chunks(page_bytes).collect();
    let keys_of = |request| (0..pages).map(move |at| format!("{page_bytes}/{request}/{at}"));
    let requests: Vec<Vec<_>> = (0..REQUESTS).map(|it| keys_of(it).collect()).collect();
    for keys in &requests {
        let mut values = free.split_off(free.len() - pages);
        for (key, value) in keys.iter().zip(&mut values) {
            value.copy_in(0, key.as_bytes())?;
        }
        for outcome in client.batch_put(keys, values, &PutOptions::default()).await {
            outcome.result?;
            free.extend(outcome.buffers);
        }
    }

    // In alternating rounds, so that a busy moment favours none.
    let mut rates = BTreeMap::<_, Vec<_>>::new();
    for depth in DEPTHS.repeat(3) {
        let rate = prefetch(&client, depth, &requests, &mut free).await?;
        rates
            .entry(depth.to_string())
            .or_default()
            .push(rate.round());
    }
    let transport = client.get(&requests[0][0], free).await.result?.source;
    println!(r#"{{"transport": "{transport}", "gets_per_second": {rates:?}}}"#);

    if let Some((donor, _master)) = own_store {
        donor.shutdown().await;
    }
    Ok(())
}

/// Keeps `depth` gets in flight for one round, and returns how many ended each second.
async fn prefetch(
    client: &Client,
    depth: usize,
    requests: &[Vec<String>],
    free: &mut Vec<Buffer>,
) -> Result<f64> {
    let context = AsyncGetContext::new(client, depth);
    let (started, mut gets, mut asked) = (Instant::now(), 0, HashMap::new());
    let mut requests = (requests.iter().cycle()).take_while(|_| started.elapsed() < ROUND);
    loop {
        for keys in requests.by_ref().take(depth - context.in_flight()) {
            let targets = free.drain(free.len() - keys.len()..);
            asked.insert(context.submit(keys, targets)?, keys);
        }
        let Ok(completed) = context.wait_any(None).await else {
            return Ok(f64::from(gets) / started.elapsed().as_secs_f64());
        };
        let keys = asked.remove(&completed.token).ok_or("an unknown token")?;
        for (key, outcome) in keys.iter().zip(completed.outcomes) {
            outcome.result?;
            let page = outcome.buffers[0].bytes().unwrap_or_default();
            assert!(page.starts_with(key.as_bytes()), "wrong bytes for {key}");
            free.extend(outcome.buffers);
        }
        gets += 1;
    }
}
