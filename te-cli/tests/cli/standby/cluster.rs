//! Masters and nodes in processes of their own, and a client that knows what each key must hold.

use std::{
    env,
    ops::Range,
    time::{Duration, Instant},
};

use store_client::{Client, PutOptions, RemoveOptions};
use te_testkit::{Process, TIMEOUT, assert_pattern, eventually_async, pattern};
use transfer_engine::{Access, Buffer, Engine, EngineConfig};

use crate::kvferry::serve;

const VALUE_BYTES: usize = 512;
const BATCH: usize = 1000;
const NODES: u64 = 2;

/// The number of keys of a timed run. Other runs share their machine, so their times mean nothing.
pub(super) fn timed_keys() -> Option<usize> {
    let keys = env::var("KVFERRY_RECOVERY_KEYS").ok()?;
    Some(keys.parse().expect("KVFERRY_RECOVERY_KEYS is a number"))
}

/// Two nodes and a client. Keys are numbers, of which the lowest have been removed.
pub(super) struct Store {
    pub(super) nodes: Vec<Process>,
    client: Client,
    removed: usize,
    /// The seed of each key's latest value.
    seeds: Vec<u64>,
    next_seed: u64,
}

impl Store {
    pub(super) async fn fill(master: &str, keys: usize, replicas: u32) -> Self {
        let capacity = (2 * keys * VALUE_BYTES).max(1 << 20);
        let node = format!("node --master {master} --capacity {capacity} --protocol tcp");
        let nodes = (0..NODES).map(|_| serve(&node).0).collect();
        let engine = Engine::start(EngineConfig::default()).await.unwrap();
        let client = Client::connect(engine, master, Default::default()).await;
        let mut store = Self {
            nodes,
            client: client.unwrap(),
            removed: 0,
            seeds: Vec::new(),
            next_seed: 0,
        };
        store.put(0..keys, replicas).await;
        store
    }

    /// Adds, removes and replaces a twentieth of the keys each.
    pub(super) async fn churn(&mut self) {
        let (end, count) = (self.seeds.len(), self.live().len() / 20);
        self.put(end..end + count, 1).await;
        self.remove(count).await;
        self.put(end - count..end, 1).await;
    }

    pub(super) async fn remove(&mut self, count: usize) {
        let force = RemoveOptions::default().force(true);
        for batch in batches(self.removed..self.removed + count) {
            for result in self.client.batch_remove(&names(batch), &force).await {
                result.unwrap();
            }
        }
        self.removed += count;
    }

    /// Reads every key, and checks that the removed ones are gone.
    pub(super) async fn recover(&self, from: &str, at: Instant, limit: Duration) {
        let mut retries = 0;
        for batch in batches(self.live()) {
            eventually_async(TIMEOUT, async || {
                let is_whole = self.read(batch.clone()).await;
                retries += usize::from(!is_whole);
                is_whole
            })
            .await;
        }
        let took = at.elapsed();
        assert_eq!(self.revenants().await, 0);
        if timed_keys().is_some() {
            let keys = self.live().len();
            println!("{from}: {keys} keys read after {took:.2?}, {retries} batches twice");
            assert!(took <= limit, "{from}: {took:?} is more than {limit:?}");
        }
    }

    /// How many removed keys have a value again, once every node has reported.
    pub(super) async fn revenants(&self) -> usize {
        eventually_async(TIMEOUT, async || {
            (self.client.usage().await).is_ok_and(|usage| usage.donors == NODES)
        })
        .await;
        let mut found = 0;
        for batch in batches(0..self.removed) {
            // Unlike an exists, this waits for the end of a rebuild.
            for stat in self.client.batch_stat(&names(batch)).await {
                match stat {
                    Ok(_) => found += 1,
                    Err(error) => {
                        assert!(matches!(error, store_client::Error::NotFound), "{error}")
                    }
                }
            }
        }
        found
    }

    pub(super) fn live(&self) -> Range<usize> {
        self.removed..self.seeds.len()
    }

    async fn put(&mut self, keys: Range<usize>, replicas: u32) {
        let options = PutOptions::default().replace(true).replicas(replicas);
        self.seeds.resize(self.seeds.len().max(keys.end), 0);
        for batch in batches(keys) {
            let mut values = self.buffers(batch.len()).await;
            for (seed, value) in self.seeds[batch.clone()].iter_mut().zip(&mut values) {
                self.next_seed += 1;
                *seed = self.next_seed;
                pattern(*seed, 0, value.bytes_mut().unwrap());
            }
            for put in self.client.batch_put(&names(batch), values, &options).await {
                put.result.unwrap();
            }
        }
    }

    /// Whether all of `keys` could be read. A key may be missing for a while, but never wrong.
    async fn read(&self, keys: Range<usize>) -> bool {
        let (names, targets) = (names(keys.clone()), self.buffers(keys.len()).await);
        let gets = self.client.batch_get(&names, targets).await;
        let found = gets.iter().zip(&self.seeds[keys]);
        for (get, seed) in found.filter(|(get, _)| get.result.is_ok()) {
            assert_pattern(*seed, 0, get.buffers[0].bytes().unwrap());
        }
        gets.iter().all(|get| get.result.is_ok())
    }

    async fn buffers(&self, count: usize) -> Vec<Buffer> {
        let engine = self.client.engine();
        let memory = engine.allocate(count * VALUE_BYTES, Access::Local).await;
        memory.unwrap().into_chunks(VALUE_BYTES).collect()
    }
}

fn batches(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = keys.end;
    keys.step_by(BATCH).map(move |at| at..end.min(at + BATCH))
}

fn names(keys: Range<usize>) -> Vec<String> {
    keys.map(|key| key.to_string()).collect()
}
