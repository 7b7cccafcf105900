//! Upserts that need the space of the value that they replace.

use std::time::{Duration, Instant};

use store_client::{Buffers, Client, Error, Pin, PutOptions};
use te_testkit::{TIMEOUT, eventually_async, pattern};
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::*;
use crate::relay::Relay;
use crate::restarts::{RECOVERY_WAIT, first_master, spawn_master};

const PROMPT: Duration = Duration::from_secs(3);

/// Reads key 0 for ever, and insists on one of its two values.
async fn keep_reading(reader: Client, len: usize) {
    let mut target = Buffers::from(blank(&reader, len).await);
    loop {
        let get = reader.get(key(0), target).await;
        if !matches!(get.result, Err(Error::NotFound)) {
            let mut first = [0; 8];
            pattern(0, 0, &mut first);
            let is_old = get.buffers[0].bytes().unwrap().starts_with(&first);
            assert_found(&get, u64::from(!is_old), len);
        }
        target = get.buffers;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upsert_is_prompt_although_its_key_is_read_without_a_pause() {
    // A value that fills most of its donor, and one among others that are all leased.
    for (pages, others) in [(160, 1), (4, 252)] {
        let cluster = Cluster::start(leasing_config(), &[256]).await;
        let (client, len) = (&cluster.client, pages * PAGE);
        upsert(client, &key(0), 0, len).await;
        store(client, 1..=others, 1).await;
        check_pages(client, 1..others + 1).await;
        let mut readers = Vec::new();
        for _ in 0..4 {
            let reader = connect(&cluster.address, client_config()).await;
            readers.push(AbortOnDropHandle::new(tokio::spawn(keep_reading(
                reader, len,
            ))));
        }
        tokio::time::sleep(SHORT).await;

        let began = Instant::now();
        upsert(client, &key(0), 1, len).await;
        assert!(began.elapsed() < PROMPT, "{:?}", began.elapsed());
        assert_found(&client.get(key(0), blank(client, len).await).await, 1, len);
        check_pages(client, 1..others + 1).await;
        assert!(!readers.iter().any(|it| it.is_finished()));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_stalls_does_not_hold_an_upsert_up_and_gets_the_new_value() {
    let mut config = leasing_config();
    config.guard = SHORT;
    let cluster = Cluster::start(config, &[1]).await;
    let (relay, reader) = Relay::client(&cluster.address, client_config()).await;
    store(&cluster.client, [0], 1).await;

    let replace = async { upsert(&cluster.client, &key(0), 1, PAGE).await };
    assert_found(&relay.pause(get_page(&reader, 0), replace).await, 1, PAGE);
}

/// Replaces the hard-pinned value that fills a store, and runs `meanwhile` between the moment when
/// that has given up its space and the write.
async fn check_pin_outlasts(master: &str, meanwhile: impl Future<Output = ()>) {
    let client = &connect(master, client_config()).await;
    let (relay, writer) = Relay::client(master, client_config()).await;
    store_with(client, [0], 1, PutOptions::default().pin(Pin::Hard)).await;

    let name = key(0);
    let stall = async {
        while *client.batch_probe(&[&name]).await[0].as_ref().unwrap() {
            relay.step().await;
        }
        meanwhile.await;
    };
    relay.pause(upsert(&writer, &name, 1, PAGE), stall).await;

    let rival = client.put(key(2), value(client, 2, PAGE).await).await;
    assert_fails!(rival.result, Error::NoSpace);
    assert_found(&get_page(client, 0).await, 1, PAGE);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pin_outlasts_a_writer_that_stalls_past_its_reservation() {
    let mut config = master_config();
    config.reservation = 5 * SHORT;
    let cluster = Cluster::start(config, &[1]).await;
    let is_revoked = async || cluster.client.usage().await.unwrap().objects == 0;
    let stall = eventually_async(TIMEOUT, is_revoked);
    check_pin_outlasts(&cluster.address, stall).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pin_outlasts_a_master_that_is_killed_during_the_upsert() {
    let (mut master, address, _port) = first_master();
    let _donor = lend(engine().await, &address, PAGE).await;
    let restart = async {
        master.kill();
        master = spawn_master(&address, RECOVERY_WAIT);
    };
    check_pin_outlasts(&address, restart).await;
}
