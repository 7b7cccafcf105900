//! The store over real verbs.

#[expect(dead_code, reason = "the other tests use more of it")]
#[path = "store/relay.rs"]
mod relay;

use std::time::Duration;

use relay::Relay;
use store_client::{Client, Error, Found, Outcome, PutOptions, Source, Stored};
use store_donor::Donor;
use store_master::Master;
use te_testkit::{Process, TIMEOUT, assert_pattern, eventually, eventually_async, lab, pattern};
use tokio::task::block_in_place;
use transfer_engine::{Access, Buffer, Engine, EngineConfig, Protocol};

const LEN: usize = 100_000;
const OBJECTS: usize = 4;

async fn engine_on(mut devices: Vec<String>) -> Engine {
    let mut config = EngineConfig::default();
    devices.truncate(1);
    (config.protocols, config.rdma.devices) = (Protocol::Rdma.into(), devices);
    config.timeout = TIMEOUT;
    Engine::start(config).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn objects_are_put_evicted_and_read_over_rdma() {
    let mut config = store_master::Config::default();
    (config.lease, config.donor_timeout) = (Duration::ZERO, TIMEOUT);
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
    config.donor_timeout = TIMEOUT;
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
        eventually(TIMEOUT, || {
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

/// A master with no lease unless `tune` gives it one, and its address.
async fn master(tune: impl FnOnce(&mut store_master::Config)) -> (Master, String) {
    let mut config = store_master::Config::default();
    (config.lease, config.donor_timeout) = (Duration::ZERO, TIMEOUT);
    tune(&mut config);
    let master = Master::start("127.0.0.1:0", config).await.unwrap();
    let address = master.address().to_string();
    (master, address)
}

/// A donor with room for one object.
async fn donor(devices: Vec<String>, master: &str) -> Donor {
    let mut room = store_donor::Config::new(LEN + LEN / 2);
    room.join_timeout = TIMEOUT;
    Donor::start(engine_on(devices).await, master, room)
        .await
        .unwrap()
}

async fn client(master: &str) -> Client {
    let mut config = store_client::Config::default();
    config.timeout = TIMEOUT;
    Client::connect(engine_on(lab::side_a()).await, master, config)
        .await
        .unwrap()
}

async fn put(client: &Client, seed: u64, replicas: u32) -> Result<Stored, Error> {
    let mut value = client.engine().allocate(LEN, Access::Local).await.unwrap();
    pattern(seed, 0, value.bytes_mut().unwrap());
    let (keys, options) = (
        [seed.to_be_bytes()],
        PutOptions::default().replicas(replicas),
    );
    client
        .batch_put(&keys, [value], &options)
        .await
        .remove(0)
        .result
}

async fn get(client: &Client, seed: u64) -> Outcome<Found> {
    let target = client.engine().allocate(LEN, Access::Local).await.unwrap();
    client.get(seed.to_be_bytes(), target).await
}

async fn check(client: &Client, seed: u64) {
    let get = get(client, seed).await;
    assert_eq!(
        get.result.unwrap().source,
        Source::Transport(Protocol::Rdma)
    );
    assert_pattern(seed, 0, get.buffers[0].bytes().unwrap());
}

// Carries out each `put SEED` or `get SEED`. After a get it prints its buffer's first bytes too.
te_testkit::role!(caller);
fn caller(args: &[String]) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = client(&args[0]).await;
        for line in std::io::stdin().lines().map(Result::unwrap) {
            let (verb, seed) = line.split_once(' ').unwrap();
            let seed = seed.parse().unwrap();
            if verb == "put" {
                println!("{line}: {:?}", put(&client, seed, 1).await);
            } else {
                let get = get(&client, seed).await;
                let start = &get.buffers[0].bytes().unwrap()[..16];
                println!("{line}: {:?} {start:?}", get.result);
            }
        }
    });
}

/// A client's process that has made the call `first`, and is frozen before it has seen the master's
/// answer to `second`.
async fn frozen_caller(master: &str, first: &str, second: &str) -> Process {
    let (relay, relayed) = Relay::start(master).await;
    let mut process = Process::role(caller, [relayed]);
    process.send_line(first);
    let outcome = block_in_place(|| process.wait_for_line(first));
    assert!(
        outcome.contains(": Ok(") && outcome.contains("Rdma"),
        "{outcome}"
    );
    relay.shut();
    process.send_line(second);
    relay.holding().await;
    process.freeze();
    relay.open();
    process
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_reader_that_pauses_after_its_lookup_never_gets_what_refilled_its_space() {
    let (_master, address) = master(|_| {}).await;
    let _donor = donor(lab::side_b(), &address).await;
    let other = client(&address).await;
    put(&other, 1, 1).await.unwrap();
    let mut reader = frozen_caller(&address, "get 1", "get 1").await;
    put(&other, 2, 1).await.unwrap();

    reader.thaw();
    // The read does take place, and only the check after it keeps these bytes from counting.
    let mut refill = [0; 16];
    pattern(2, 0, &mut refill);
    let outcome = block_in_place(|| reader.wait_for_line("get 1"));
    assert_eq!(outcome, format!("get 1: Err(NotFound) {refill:?}"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_writer_that_stalls_past_its_reservation_damages_nothing() {
    let (_master, address) = master(|config| {
        (config.reservation, config.lease) = (Duration::from_secs(2), 10 * TIMEOUT);
    })
    .await;
    let _donor = donor(lab::side_b(), &address).await;
    let other = client(&address).await;
    // The first put leaves the writer with queue pairs under its token.
    let mut writer = frozen_caller(&address, "put 1", "put 2").await;
    put(&other, 3, 1).await.unwrap();
    check(&other, 3).await;

    writer.thaw();
    let outcome = block_in_place(|| writer.wait_for_line("put 2"));
    assert_eq!(outcome, "put 2: Err(NoSpace)");
    check(&other, 3).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_lost_copy_is_rebuilt_over_rdma() {
    let (master, address) = master(|config| config.donor_timeout = Duration::from_secs(5)).await;
    let mut first = Process::role(lend, [&address]);
    block_in_place(|| first.wait_for_line("joined"));
    let second = donor(lab::side_b(), &address).await;
    let client = client(&address).await;
    put(&client, 1, 2).await.unwrap();
    let third = donor(lab::side_a(), &address).await;

    first.kill();
    check(&client, 1).await;
    eventually_async(TIMEOUT, async || third.usage().copies == 1).await;
    assert_eq!(master.stat(1_u64.to_be_bytes()).unwrap().segments.len(), 2);
    assert_eq!(second.shutdown().await.lost_objects, Some(0));
    check(&client, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_get_and_a_put_outlast_a_pause_of_five_seconds() {
    let master = Master::start("127.0.0.1:0", Default::default());
    let master = master.await.unwrap();
    let address = master.address().to_string();
    let room = store_donor::Config::new(3 * LEN);
    let donor = Donor::start(engine_on(lab::side_b()).await, &address, room);
    let _donor = donor.await.unwrap();
    let client = Client::connect(engine_on(lab::side_a()).await, &address, Default::default());
    let client = client.await.unwrap();
    put(&client, 1, 1).await.unwrap();
    check(&client, 1).await;

    let pause = block_in_place(lab::PulledCable::in_guest);
    let wait_out = async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        let is_held_up = master.stat(2_u64.to_be_bytes()).is_none();
        drop(pause);
        assert_eq!(is_held_up, lab::is_guest());
    };
    let ((), stored, ()) = tokio::join!(check(&client, 1), put(&client, 2, 1), wait_out);
    assert!(matches!(stored.unwrap(), Stored::Written { .. }));
    check(&client, 2).await;
}

te_testkit::role!(lend);
fn lend(args: &[String]) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _donor = runtime.block_on(donor(lab::side_b(), &args[0]));
    println!("joined");
    std::io::stdin().lines().count();
}

// One engine that both lends and puts a copy on every node, and then is idle.
te_testkit::role!(lend_and_put);
fn lend_and_put(args: &[String]) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let engine = engine_on(lab::side_a()).await;
        let mut room = store_donor::Config::new(LEN);
        room.join_timeout = TIMEOUT;
        let _donor = Donor::start(engine.clone(), &args[0], room).await.unwrap();
        let mut config = store_client::Config::default();
        config.timeout = TIMEOUT;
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
