//! What `cargo xtask perf gpu` reports.

use std::time::{Duration, Instant};

use store_client::RemoveOptions;
use transport_core::copy::Piece;

use crate::{
    Place::*,
    ipc::{start_decode, transfer},
    paged::{Cache, Shape, Store},
    *,
};

const PINNED_LEN: usize = 1 << 30;
const ROUNDS: usize = 5;
/// Enough for the background to pin what a round has touched.
const PINNING_PAUSE: Duration = Duration::from_secs(1);

/// Prints a line for each kind of work: its name, and the GB/s of each round for it and for one
/// pinned copy. The first round of each, which finds nothing pinned, has a line of its own.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "a measurement; run `cargo xtask perf gpu`"]
async fn speed() {
    let (pinned, forced) = (PinnedCopy::new(), RemoveOptions::default().force(true));
    for shape in [Shape::LONG_PIECES, Shape::SHORT_PIECES] {
        let store = Store::start(shape.len() * 5 / 4, true).await;
        let engine = store.client.engine();
        let (_decode, name) = start_decode("", shape.len(), "");
        let decode = engine.open(&name).await.unwrap();
        let (mut ours, mut theirs) = ([const { Vec::new() }; 3], [const { Vec::new() }; 2]);
        for round in 0..=ROUNDS as u64 {
            let seed = 1000 * round;
            let mut source = store.cache(Gpu(0), shape, Some(seed)).await;
            let mut target = store.cache(Gpu(0), shape, None).await;
            let mut echo = store.cache(Gpu(0), shape, None).await;
            let put = store.put("key", &mut source).await;
            let get = store.get("key", &mut target).await;
            let (_, write) = transfer(&decode, Operation::Write, &mut source).await;
            transfer(&decode, Operation::Read, &mut echo).await;
            for (rates, time) in ours.iter_mut().zip([get, put, write]) {
                rates.push(rate(shape.len(), time));
            }
            theirs
                .iter_mut()
                .zip(pinned.rates())
                .for_each(|(rates, rate)| rates.push(rate));

            for cache in [source, target, echo] {
                unregister(engine, &cache).await;
                cache.assert_holds(seed);
            }
            store.client.remove_all(&forced).await.unwrap();
            tokio::time::sleep(PINNING_PAUSE).await;
        }

        let pieces = format!(
            "{} x {} x {} KiB",
            shape.keys,
            shape.layers,
            shape.piece_len >> 10
        );
        let against = [&theirs[0], &theirs[1], &theirs[0]];
        for ((work, ours), theirs) in ["get", "put", "GPU to GPU"].iter().zip(&ours).zip(against) {
            for (when, rounds) in [("first ", 0..1), ("", 1..ROUNDS + 1)] {
                let (ours, theirs) = (&ours[rounds.clone()], &theirs[rounds]);
                println!(
                    r#"{{"work": "{when}{work} {pieces}", "kvferry": {ours:.2?}, "pinned": {theirs:.2?}}}"#
                );
            }
        }
    }
}

async fn unregister(engine: &Engine, cache: &Cache) {
    let tensors: Vec<_> = cache.blocks[0]
        .iter()
        .map(|it| it.region().clone())
        .collect();
    engine.unregister(&tensors).await.unwrap();
}

fn rate(len: usize, time: Duration) -> f64 {
    len as f64 / 1e9 / time.as_secs_f64()
}

/// One call of the driver, between pinned memory and the GPU.
struct PinnedCopy {
    host: u64,
    tensor: Buffer,
}

impl PinnedCopy {
    fn new() -> Self {
        let tensor = Gpu(0).allocate(PINNED_LEN, Access::Local);
        let device = tensor.region().queue().unwrap().device();
        let host = device
            .allocate_pinned(PINNED_LEN)
            .unwrap()
            .as_ptr()
            .expose_provenance() as u64;
        let copy = Self { host, tensor };
        copy.rates();
        copy
    }

    /// To the GPU, and from it.
    fn rates(&self) -> [f64; 2] {
        let device = self.tensor.region().queue().unwrap().device();
        [
            (self.host, self.tensor.addr()),
            (self.tensor.addr(), self.host),
        ]
        .map(|(from, to)| {
            let (len, started) = (PINNED_LEN as u64, Instant::now());
            // SAFETY: both allocations are this long, and nothing else knows of them.
            unsafe { device.copy(&[Piece { from, to, len }], OtherEnd::Pinned) }.unwrap();
            rate(PINNED_LEN, started.elapsed())
        })
    }
}
