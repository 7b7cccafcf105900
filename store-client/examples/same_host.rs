//! Puts and gets objects through a node on this host, in turns with `memcpy` over as much memory,
//! and prints the GB/s of each round as JSON.
//!
//! `cargo run --release -p store-client --example same_host MASTER`

use std::collections::BTreeMap;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use store_client::{Buffers, Client, PutOptions, RemoveOptions, Source, Stored};
use transfer_engine::{Access, Buffer, Engine, EngineConfig, Protocol};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Several times a CPU's cache.
const POOL_BYTES: usize = 320 << 20;
const WHOLE: Shape = Shape {
    pieces: 1,
    piece_bytes: 1280 << 10,
};
/// As vLLM has it: each piece in the tensor of another layer.
const PAGED: Shape = Shape {
    pieces: 80,
    piece_bytes: 8 << 10,
};
/// As many as the same-host transport copies one batch with.
const MOST_THREADS: usize = 8;
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(400);

#[derive(Clone, Copy)]
struct Shape {
    pieces: usize,
    piece_bytes: usize,
}

/// Objects of one shape, and as much room to get them into.
struct Pool {
    keys: Vec<String>,
    values: Vec<Buffers>,
    targets: Vec<Buffers>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let master = std::env::args().nth(1).ok_or("name the master")?;
    let engine = Engine::start(EngineConfig::default()).await?;
    let client = Client::connect(engine.clone(), &master, Default::default()).await?;
    let mut whole = Pool::new(&engine, WHOLE).await?;
    let mut paged = Pool::new(&engine, PAGED).await?;
    paged.put(&client, 512).await?;
    whole.put(&client, 128).await?;

    let threads = thread::available_parallelism()?.get().min(MOST_THREADS);
    let mut rates = BTreeMap::<_, Vec<_>>::new();
    for _ in 0..ROUNDS {
        for (work, rate) in [
            ("put 128 x 1.25 MiB", whole.time_puts(&client, 128).await?),
            ("get 128 x 1.25 MiB", whole.time_gets(&client, 128).await?),
            ("get 16 x 1.25 MiB", whole.time_gets(&client, 16).await?),
            ("get 1 x 1.25 MiB", whole.time_gets(&client, 1).await?),
            ("get 512 x 80 x 8 KiB", paged.time_gets(&client, 512).await?),
            ("memcpy on one", whole.time_memcpy(1)),
            ("memcpy on all", whole.time_memcpy(threads)),
        ] {
            rates.entry(work).or_default().push(rate);
        }
    }
    println!(r#"{{"threads": {threads}, "rates": {rates:?}}}"#);
    Ok(())
}

impl Pool {
    async fn new(engine: &Engine, shape: Shape) -> Result<Self> {
        let mut values = shape.allocate(engine).await?;
        let mut random = fastrand::Rng::with_seed(1);
        pieces(&mut values).for_each(|piece| random.fill(piece));
        let key = |at| format!("same-host/{}/{at}", shape.pieces);
        Ok(Self {
            keys: (0..values.len()).map(key).collect(),
            targets: shape.allocate(engine).await?,
            values,
        })
    }

    /// Puts every key over and over. Removing them in between is not timed.
    async fn time_puts(&mut self, client: &Client, batch: usize) -> Result<f64> {
        let (mut elapsed, mut passes) = (Duration::ZERO, 0);
        while elapsed < ROUND {
            let forced = RemoveOptions::default().force(true);
            for removed in client.batch_remove(&self.keys, &forced).await {
                removed?;
            }
            let started = Instant::now();
            self.put(client, batch).await?;
            (elapsed, passes) = (elapsed + started.elapsed(), passes + 1);
        }
        Ok(gb_per_second(passes * POOL_BYTES, elapsed))
    }

    /// With one call of `batch` keys in flight.
    async fn put(&mut self, client: &Client, batch: usize) -> Result<()> {
        for keys in self.keys.chunks(batch) {
            let values: Vec<_> = self.values.drain(..batch).collect();
            for outcome in client.batch_put(keys, values, &PutOptions::default()).await {
                match outcome.result? {
                    Stored::Written {
                        protocol: Protocol::Local,
                        ..
                    } => {}
                    other => return Err(format!("a put was not local: {other:?}").into()),
                }
                self.values.push(outcome.buffers);
            }
        }
        Ok(())
    }

    /// Gets every key over and over, with one call of `batch` keys in flight.
    async fn time_gets(&mut self, client: &Client, batch: usize) -> Result<f64> {
        pieces(&mut self.targets).for_each(|piece| piece.fill(0));
        let (started, mut passes) = (Instant::now(), 0);
        while started.elapsed() < ROUND {
            for keys in self.keys.chunks(batch) {
                let into: Vec<_> = self.targets.drain(..batch).collect();
                for outcome in client.batch_get(keys, into).await {
                    let source = outcome.result?.source;
                    if source != Source::Transport(Protocol::Local) {
                        return Err(format!("a get came over {source}, not shared memory").into());
                    }
                    self.targets.push(outcome.buffers);
                }
            }
            passes += 1;
        }
        let rate = gb_per_second(passes * POOL_BYTES, started.elapsed());
        match pieces(&mut self.values).eq(pieces(&mut self.targets)) {
            true => Ok(rate),
            false => Err("a get gave wrong bytes".into()),
        }
    }

    /// Each thread copies its share of the objects over and over.
    fn time_memcpy(&mut self, threads: usize) -> f64 {
        let copy = |values: &mut [Buffers], targets: &mut [Buffers]| {
            let (started, mut bytes) = (Instant::now(), 0);
            while started.elapsed() < ROUND {
                for (value, target) in pieces(values).zip(pieces(targets)) {
                    black_box(target).copy_from_slice(value);
                    bytes += value.len();
                }
            }
            gb_per_second(bytes, started.elapsed())
        };
        let share = self.values.len().div_ceil(threads);
        thread::scope(|scope| {
            let shares = (self.values.chunks_mut(share)).zip(self.targets.chunks_mut(share));
            let threads: Vec<_> = shares
                .map(|(values, targets)| scope.spawn(move || copy(values, targets)))
                .collect();
            threads.into_iter().flat_map(|thread| thread.join()).sum()
        })
    }
}

impl Shape {
    /// Where objects have several pieces, neighbouring objects are not neighbours in memory.
    async fn allocate(self, engine: &Engine) -> Result<Vec<Buffers>> {
        let layer_bytes = POOL_BYTES / self.pieces;
        let objects = 0..layer_bytes / self.piece_bytes;
        let mut objects: Vec<Vec<Buffer>> = objects.map(|_| Vec::new()).collect();
        for _ in 0..self.pieces {
            let layer = engine.allocate(layer_bytes, Access::Local).await?;
            let pieces = objects.iter_mut().zip(layer.into_chunks(self.piece_bytes));
            pieces.for_each(|(object, piece)| object.push(piece));
        }
        if self.pieces > 1 {
            fastrand::Rng::with_seed(2).shuffle(&mut objects);
        }
        Ok(objects.into_iter().map(Buffers::from).collect())
    }
}

fn pieces(objects: &mut [Buffers]) -> impl Iterator<Item = &mut [u8]> {
    let buffers = objects.iter_mut().flat_map(|object| object.iter_mut());
    buffers.map(|buffer| buffer.bytes_mut().expect("no peer has access to it"))
}

fn gb_per_second(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / 1e9 / time.as_secs_f64()
}
