//! The store over real verbs.

use std::time::Duration;

use store_client::{Client, Error, PutOptions, Source, Stored};
use store_donor::Donor;
use store_master::Master;
use te_testkit::{PATIENCE, Process, assert_pattern, eventually, lab, pattern};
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

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn the_master_counts_the_queue_pairs_that_the_kernel_does() {
    let mut config = store_master::Config::default();
    config.donor_timeout = PATIENCE;
    let master = Master::start("127.0.0.1:0", config).await.unwrap();
    let address = master.address().to_string();
    let mut clients = [0; 3].map(|_| Process::role(lend_and_put, [&address]));
    let names = (clients.each_mut()).map(|it| it.wait_for_line("named ").replace("named ", ""));
    for client in &mut clients {
        client.send_line("all have joined");
        client.wait_for_line("stored");
    }

    let gauge = |series: &str| -> Option<usize> {
        let page = te_metrics::render().unwrap();
        (page.lines()).find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
    };
    let share = |name: &str| gauge(&format!("master_client_queue_pairs{{client=\"{name}\"}}"));
    let agreed_total = |clients: &[Process]| {
        let mut total = 0;
        eventually(PATIENCE, || {
            let held = clients.iter().map(|it| lab::queue_pairs_of(it.id()));
            let held: Vec<_> = held.collect();
            total = held.iter().sum();
            let mut shares = names.iter().zip(held);
            shares.all(|(name, held)| held > 0 && share(name) == Some(held))
                && gauge("master_cluster_queue_pairs") == Some(total)
        });
        total
    };
    let before = agreed_total(&clients);
    clients[2].kill();
    assert!(agreed_total(&clients[..2]) < before);
    assert_eq!(share(&names[2]), None);
}

// One engine that both lends and puts a copy on every node, and then is idle.
te_testkit::role!(lend_and_put);
fn lend_and_put(args: &[String]) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let engine = engine_on(lab::side_a()).await;
        let mut room = store_donor::Config::new(LEN);
        room.join_timeout = PATIENCE;
        let _donor = Donor::start(engine.clone(), &args[0], room).await.unwrap();
        let mut config = store_client::Config::default();
        config.timeout = PATIENCE;
        let client = Client::connect(engine.clone(), &args[0], config)
            .await
            .unwrap();
        println!("named {}", engine.name());
        for _ in std::io::stdin().lines() {
            let value = engine.allocate(64, Access::Local).await.unwrap();
            let everywhere = PutOptions::default().replicas(3);
            let mut puts = client
                .batch_put(&[engine.name()], [value], &everywhere)
                .await;
            puts.remove(0).result.unwrap();
            assert!(client.queue_pairs() > 0);
            println!("stored");
        }
    });
}
