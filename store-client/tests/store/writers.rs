//! Writers whose process is frozen or killed between its reservation and its write, or after its put.

use std::time::Duration;

use store_master::Master;
use te_testkit::{Port, Process, TIMEOUT, eventually_async};
use tokio::task::block_in_place;

use crate::cluster::*;
use crate::relay::Relay;
use crate::restarts::spawn_master;

// Puts the page of each seed that it is sent.
te_testkit::role!(writer);
fn writer(args: &[String]) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = connect(&args[0], client_config()).await;
        println!("connected");
        for line in std::io::stdin().lines() {
            let seed = line.unwrap().parse().unwrap();
            let put = client.put(key(seed), value(&client, seed, PAGE).await);
            println!("put {seed}: {:?}", put.await.result);
        }
    });
}

/// A store of one page, and a frozen writer that has connections to it and has reserved it for key 2.
async fn stalled_writer(config: store_master::Config) -> (Cluster, Process) {
    let cluster = Cluster::start(config, &[1]).await;
    let (relay, address) = Relay::start(&cluster.address).await;
    let mut writer = Process::role(writer, [address]);
    writer.send_line("1");
    block_in_place(|| writer.wait_for_line("put 1: Ok"));
    cluster.client.remove(key(1)).await.unwrap();

    relay.shut();
    writer.send_line("2");
    relay.holding().await;
    writer.freeze();
    relay.open();
    (cluster, writer)
}

async fn wait_until_empty(cluster: &Cluster) {
    let is_empty = async || {
        let usage = cluster.client.usage().await.unwrap();
        (usage.objects, usage.used_bytes) == (0, 0)
    };
    eventually_async(TIMEOUT, is_empty).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_writer_gives_its_space_back_and_damages_nothing_when_it_resumes() {
    let mut config = leasing_config();
    config.reservation = Duration::from_secs(1);
    let (cluster, mut writer) = stalled_writer(config).await;
    wait_until_empty(&cluster).await;
    store(&cluster.client, [3], 1).await;
    assert!(cluster.client.exists(key(3)).await.unwrap());

    writer.thaw();
    let outcome = block_in_place(|| writer.wait_for_line("put 2"));
    assert_eq!(outcome, "put 2: Err(NoSpace)");
    check_pages(&cluster.client, 3..4).await;
    assert!(!cluster.client.exists(key(2)).await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_writer_gives_its_space_back_without_waiting_for_a_timer() {
    let mut config = master_config();
    config.reservation = 10 * TIMEOUT;
    let (cluster, mut writer) = stalled_writer(config).await;
    assert_eq!(
        cluster.client.usage().await.unwrap().used_bytes,
        PAGE as u64
    );
    writer.kill();
    wait_until_empty(&cluster).await;
    store(&cluster.client, [2], 1).await;
}

// Gives up on no put and no donor while the test lasts.
te_testkit::role!(patient_master);
fn patient_master(args: &[String]) {
    let (runtime, mut config) = (
        tokio::runtime::Runtime::new().unwrap(),
        long_timeouts_config(),
    );
    (config.reservation, config.donor_timeout) = (10 * TIMEOUT, 10 * TIMEOUT);
    let _master = runtime.block_on(Master::start(&args[0], config)).unwrap();
    println!("serving");
    std::io::stdin().lines().count();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_put_ends_without_a_commit_and_outlives_master_and_writer_only_if_it_was_written() {
    let port = Port::reserve();
    let address = port.address().to_string();
    let mut master = Process::role(patient_master, [&address]);
    block_in_place(|| master.wait_for_line("serving"));
    let (orders, relayed) = Relay::start(&address).await;
    let donor = lend(engine().await, &relayed, 2 * PAGE).await;
    // A writer that has yet to hear where to write, although the donor has heard of its put.
    let start_put = async |seed: usize| {
        let (answers, relayed) = Relay::start(&address).await;
        let mut writer = Process::role(writer, [relayed]);
        block_in_place(|| writer.wait_for_line("connected"));
        answers.shut();
        writer.send_line(&seed.to_string());
        eventually_async(TIMEOUT, async || donor.usage().copies == seed).await;
        (answers, writer)
    };
    let (_answers, mut unwritten) = start_put(1).await;
    let (answers, mut written) = start_put(2).await;

    orders.shut();
    answers.open();
    block_in_place(|| written.wait_for_line("put 2: Ok(Written"));
    for process in [&mut master, &mut written, &mut unwritten] {
        process.kill();
    }
    orders.open();

    let _master = spawn_master(&address, Duration::ZERO);
    let client = connect(&address, client_config()).await;
    eventually_async(TIMEOUT, async || client.exists(key(2)).await.unwrap()).await;
    check_pages(&client, 2..3).await;
    assert!(!client.exists(key(1)).await.unwrap());
    assert_eq!(donor.usage().copies, 1);
}
