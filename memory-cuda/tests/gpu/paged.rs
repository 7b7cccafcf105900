//! A store, and a cache that is laid out as vLLM's is: a tensor for each layer, and a key for each
//! block across them all.

use std::{io, time::Duration, time::Instant};

use store_client::{Client, PutOptions, Source};
use store_donor::Donor;
use store_master::Master;
use te_testkit::{Port, Process};

use crate::*;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) keys: usize,
    pub(crate) layers: usize,
    pub(crate) piece_len: usize,
}

impl Shape {
    /// 8,192 tokens of a model of 8B on one GPU.
    pub(crate) const LONG_PIECES: Self = Self {
        keys: 512,
        layers: 32,
        piece_len: 64 << 10,
    };
    /// The same, for one rank of eight of a model of 70B.
    pub(crate) const SHORT_PIECES: Self = Self {
        keys: 512,
        layers: 80,
        piece_len: 8 << 10,
    };

    pub(crate) fn len(self) -> usize {
        self.keys * self.layers * self.piece_len
    }
}

pub(crate) struct Cache {
    pub(crate) shape: Shape,
    /// Each key's pieces. Neighbouring keys are not neighbours in a tensor.
    pub(crate) blocks: Vec<Buffers>,
}

impl Cache {
    /// With no `seed` it holds zeroes.
    pub(crate) async fn new(
        engine: &Engine,
        place: Place,
        shape: Shape,
        seed: Option<u64>,
    ) -> Self {
        let mut blocks: Vec<Vec<_>> = (0..shape.keys).map(|_| Vec::new()).collect();
        let len = shape.keys * shape.piece_len;
        for layer in 0..shape.layers as u64 {
            let tensor = match seed {
                Some(seed) => place.filled(engine, seed + layer, len, Access::Local).await,
                None => place.blank(engine, len, Access::Local).await,
            };
            let pieces = tensor.into_chunks(shape.piece_len);
            blocks
                .iter_mut()
                .zip(pieces)
                .for_each(|(block, piece)| block.push(piece));
        }
        let mut blocks: Vec<_> = blocks.into_iter().map(Buffers::from).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut blocks);
        Self { shape, blocks }
    }

    /// Checks every byte.
    pub(crate) fn assert_holds(self, seed: u64) {
        let mut blocks = self.blocks;
        blocks.sort_by_key(|block| block[0].addr());
        let mut blocks: Vec<_> = blocks.into_iter().map(Buffers::into_iter).collect();
        for layer in 0..self.shape.layers as u64 {
            let pieces = blocks.iter_mut().filter_map(Iterator::next);
            let tensor =
                pieces.reduce(|mut whole, piece| whole.join(piece).map(|()| whole).unwrap());
            assert_filled(&tensor.unwrap(), seed + layer);
        }
    }
}

/// A client, and the master and donor that it uses.
pub(crate) struct Store {
    pub(crate) client: Client,
    /// The donor's process, or the donor itself if it shares the client's engine.
    pub(crate) donor: Result<Process, Donor>,
    _master: Master,
}

impl Store {
    pub(crate) async fn start(capacity: usize, is_donor_apart: bool) -> Self {
        let address = Port::reserve().address().to_string();
        let mut config = store_master::Config::default();
        (config.donor_timeout, config.guard) = (TIMEOUT, TIMEOUT);
        let _master = Master::start(&address, config).await.unwrap();
        let engine = engine_with("local,tcp").await;
        let donor = if is_donor_apart {
            let mut process = Process::role(donor, [&address, &capacity.to_string()]);
            process.wait_for_line("lending");
            Ok(process)
        } else {
            Err(lend(engine.clone(), &address, capacity).await)
        };
        let mut config = store_client::Config::default();
        config.timeout = TIMEOUT;
        let client = Client::connect(engine, &address, config).await.unwrap();
        Self {
            client,
            donor,
            _master,
        }
    }

    pub(crate) async fn cache(&self, place: Place, shape: Shape, seed: Option<u64>) -> Cache {
        Cache::new(self.client.engine(), place, shape, seed).await
    }

    /// Puts every block in one call, which must cross no socket, and returns how long that took.
    pub(crate) async fn put(&self, prefix: &str, cache: &mut Cache) -> Duration {
        let (keys, blocks) = (keys(prefix, cache), std::mem::take(&mut cache.blocks));
        let started = Instant::now();
        let outcomes = self
            .client
            .batch_put(&keys, blocks, &PutOptions::default())
            .await;
        let elapsed = started.elapsed();
        for outcome in outcomes {
            let store_client::Stored::Written { protocol, .. } = outcome.result.unwrap() else {
                panic!("the key was there already");
            };
            assert_eq!(protocol, Protocol::Local);
            cache.blocks.push(outcome.buffers);
        }
        elapsed
    }

    /// Like [`put`](Self::put).
    pub(crate) async fn get(&self, prefix: &str, cache: &mut Cache) -> Duration {
        let (keys, blocks) = (keys(prefix, cache), std::mem::take(&mut cache.blocks));
        let started = Instant::now();
        let outcomes = self.client.batch_get(&keys, blocks).await;
        let elapsed = started.elapsed();
        for outcome in outcomes {
            assert_eq!(
                outcome.result.unwrap().source,
                Source::Transport(Protocol::Local)
            );
            cache.blocks.push(outcome.buffers);
        }
        elapsed
    }
}

fn keys(prefix: &str, cache: &Cache) -> Vec<String> {
    (0..cache.shape.keys)
        .map(|key| format!("{prefix}/{key}"))
        .collect()
}

async fn lend(engine: Engine, master: &str, capacity: usize) -> Donor {
    let mut config = store_donor::Config::new(capacity);
    config.join_timeout = TIMEOUT;
    Donor::start(engine, master, config).await.unwrap()
}

te_testkit::role!(donor);
#[tokio::main]
async fn donor(args: &[String]) {
    let engine = engine_with("local,tcp").await;
    let _donor = lend(engine, &args[0], args[1].parse().unwrap()).await;
    println!("lending");
    io::stdin().lines().count();
}
