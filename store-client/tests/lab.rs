//! The store over real verbs.

use std::time::Duration;

use store_client::{Client, Error, PutOptions, Source, Stored};
use store_donor::Donor;
use store_master::Master;
use te_testkit::{PATIENCE, assert_pattern, lab, pattern};
use transfer_engine::{Access, Buffer, Engine, EngineConfig, Protocol};

const LEN: usize = 100_000;
const OBJECTS: usize = 4;

async fn engine_on(mut devices: Vec<String>) -> Engine {
    let mut config = EngineConfig::default();
    devices.truncate(1);
    (config.protocols, config.rdma.devices) = (Protocol::Rdma.into(), devices);
    config.timeout = PATIENCE;
    Engine::start(config).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn objects_are_put_evicted_and_read_over_rdma() {
    let mut config = store_master::Config::default();
    (config.lease, config.donor_timeout) = (Duration::ZERO, PATIENCE);
    let master = Master::start("127.0.0.1:0", config).await.unwrap();
    let address = master.address().to_string();
    let room = store_donor::Config::new(OBJECTS * LEN + LEN / 2);
    let donor = Donor::start(engine_on(lab::side_b()).await, &address, room)
        .await
        .unwrap();
    let engine = engine_on(lab::side_a()).await;
    let client = Client::connect(engine.clone(), &address, Default::default())
        .await
        .unwrap();
    let allocate = async || -> Vec<Buffer> {
        let memory = engine.allocate(OBJECTS * LEN, Access::Local).await.unwrap();
        memory.into_chunks(LEN).collect()
    };

    for first in [0, OBJECTS as u64] {
        let seeds = (first..).take(OBJECTS);
        let keys: Vec<_> = seeds.clone().map(u64::to_be_bytes).collect();
        let mut values = allocate().await;
        for (value, seed) in values.iter_mut().zip(seeds.clone()) {
            pattern(seed, 0, value.bytes_mut().unwrap());
        }
        for put in client
            .batch_put(&keys, values, &PutOptions::default())
            .await
        {
            let stored = put.result.unwrap();
            assert!(matches!(
                stored,
                Stored::Written {
                    protocol: Protocol::Rdma,
                    ..
                }
            ));
        }
        for (get, seed) in client
            .batch_get(&keys, allocate().await)
            .await
            .into_iter()
            .zip(seeds)
        {
            assert_eq!(
                get.result.unwrap().source,
                Source::Transport(Protocol::Rdma)
            );
            assert_pattern(seed, 0, get.buffers[0].bytes().unwrap());
        }
    }
    let evicted = client.get(0_u64.to_be_bytes(), allocate().await).await;
    assert!(matches!(evicted.result, Err(Error::NotFound)));
    donor.shutdown().await;
}
