//! Gets objects of 1.25 MiB from a node on this host, in turns with `memcpy` over as much memory,
//! and prints the GB/s of each round as JSON.
//!
//! `cargo run --release -p store-client --example same_host MASTER`

use std::collections::BTreeMap;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use store_client::{Client, PutOptions, Source};
use transfer_engine::{Access, Buffer, Engine, EngineConfig, Protocol};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const OBJECT_BYTES: usize = 1280 << 10;
/// Together they are several times a CPU's cache.
const OBJECTS: usize = 256;
const BATCHES: [usize; 3] = [128, 16, 1];
/// As many as the same-host transport copies one batch with.
const MOST_THREADS: usize = 8;
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(400);

#[tokio::main]
async fn main() -> Result<()> {
    let master = std::env::args().nth(1).ok_or("name the master")?;
    let engine = Engine::start(EngineConfig::default()).await?;
    let client = Client::connect(engine.clone(), &master, Default::default()).await?;
    let pool = async || -> Result<Vec<_>> {
        let pool = engine.allocate(OBJECTS * OBJECT_BYTES, Access::Local);
        Ok(pool.await?.into_chunks(OBJECT_BYTES).collect())
    };
    let (mut values, mut targets) = (pool().await?, pool().await?);
    for (seed, value) in (0..).zip(&mut values) {
        fastrand::Rng::with_seed(seed).fill(bytes_of(value));
    }
    let keys: Vec<_> = (0..OBJECTS).map(|at| format!("same-host/{at}")).collect();
    let options = PutOptions::default();
    let stored = client.batch_put(&keys, values, &options).await;
    let mut values = Vec::new();
    for outcome in stored {
        outcome.result?;
        values.extend(outcome.buffers);
    }

    let threads = thread::available_parallelism()?.get().min(MOST_THREADS);
    let mut gets = BTreeMap::<_, Vec<_>>::new();
    let (mut on_one, mut on_all) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        for batch in BATCHES {
            targets.iter_mut().for_each(|it| bytes_of(it).fill(0));
            let rate = get(&client, &keys, batch, &mut targets).await?;
            gets.entry(batch.to_string()).or_default().push(rate);
            let mut pairs = values.iter().zip(&targets);
            if !pairs.all(|(value, target)| value.bytes() == target.bytes()) {
                return Err("a get gave wrong bytes".into());
            }
        }
        on_one.push(memcpy(&values, &mut targets, 1));
        on_all.push(memcpy(&values, &mut targets, threads));
    }
    println!(
        r#"{{"gets": {gets:?}, "threads": {threads}, "memcpy_on_one": {on_one:?}, "memcpy_on_all": {on_all:?}}}"#
    );
    Ok(())
}

/// Gets all `keys` over and over, with one call of `batch` keys in flight.
async fn get(
    client: &Client,
    keys: &[String],
    batch: usize,
    targets: &mut Vec<Buffer>,
) -> Result<f64> {
    let (started, mut objects) = (Instant::now(), 0);
    while started.elapsed() < ROUND {
        for keys in keys.chunks(batch) {
            let into: Vec<_> = targets.drain(..batch).collect();
            for outcome in client.batch_get(keys, into).await {
                let source = outcome.result?.source;
                if source != Source::Transport(Protocol::Local) {
                    return Err(format!("a get came over {source}, not shared memory").into());
                }
                targets.extend(outcome.buffers);
            }
        }
        objects += keys.len();
    }
    Ok(gb_per_second(objects, started))
}

/// Each thread copies its share of the objects over and over.
fn memcpy(values: &[Buffer], targets: &mut [Buffer], threads: usize) -> f64 {
    let copy = |values: &[Buffer], targets: &mut [Buffer]| {
        let (started, mut objects) = (Instant::now(), 0);
        while started.elapsed() < ROUND {
            for (value, target) in values.iter().zip(&mut *targets) {
                black_box(bytes_of(target)).copy_from_slice(value.bytes().unwrap_or_default());
            }
            objects += values.len();
        }
        gb_per_second(objects, started)
    };
    let share = OBJECTS.div_ceil(threads);
    thread::scope(|scope| {
        let shares = values.chunks(share).zip(targets.chunks_mut(share));
        let threads: Vec<_> = shares
            .map(|(values, targets)| scope.spawn(move || copy(values, targets)))
            .collect();
        threads.into_iter().flat_map(|thread| thread.join()).sum()
    })
}

fn gb_per_second(objects: usize, since: Instant) -> f64 {
    (objects * OBJECT_BYTES) as f64 / 1e9 / since.elapsed().as_secs_f64()
}

fn bytes_of(buffer: &mut Buffer) -> &mut [u8] {
    buffer.bytes_mut().expect("no peer has access to it")
}
