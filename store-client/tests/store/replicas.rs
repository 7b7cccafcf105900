//! Donors that are killed, frozen or cut off, and the copies that they held.

use std::time::{Duration, Instant};

use store_client::{Error, PutOptions, Stored};
use te_testkit::{Process, TIMEOUT, eventually_async};

use crate::cluster::*;

const KEYS: u64 = 200;

/// Far above a guard's length, and far below the engine's deadline in these tests.
const PROMPTLY: Duration = Duration::from_secs(8);

async fn lose_one_donor_and_then_the_other(fail: fn(&mut Process)) {
    let mut config = master_config();
    config.donor_timeout = Duration::from_secs(3);
    let mut cluster = Cluster::start(config, &[]).await;
    let mut first = cluster.spawn_donor(4 * KEYS as usize).await;
    let mut second = cluster.spawn_donor(4 * KEYS as usize).await;
    let client = &cluster.client.clone();
    // Whichever copy readers try first, half of those are on each donor.
    for (half, segment) in (0..).zip(cluster.master.segments()) {
        let options = PutOptions::default().prefer([segment.name]);
        store_with(client, (half..KEYS).step_by(2), 2, options).await;
    }
    let (writer, newcomer) = (
        connect(&cluster.address, client_config()).await,
        connect(&cluster.address, client_config()).await,
    );
    check_pages(client, 0..KEYS).await;
    store(&writer, [2 * KEYS], 2).await;

    fail(&mut first);
    let failed_at = Instant::now();
    let one_by_one = async {
        for seed in 0..KEYS {
            assert_found(&get_page(&newcomer, seed).await, seed, PAGE);
        }
    };
    let puts = store(&writer, KEYS..KEYS + 20, 1);
    tokio::join!(check_pages(client, 0..KEYS), one_by_one, puts);
    assert!(failed_at.elapsed() < PROMPTLY, "{:?}", failed_at.elapsed());
    check_pages(client, KEYS..KEYS + 20).await;

    cluster.add_donor(2 * KEYS as usize).await;
    let is_whole = |key| {
        cluster
            .master
            .stat(key)
            .is_some_and(|it| it.segments.len() == 2)
    };
    let is_rebuilt = async || {
        cluster.donors[0].usage().copies > KEYS as usize && keys(0..KEYS).into_iter().all(is_whole)
    };
    eventually_async(TIMEOUT, is_rebuilt).await;
    second.kill();
    check_pages(client, 0..KEYS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_donor_costs_no_get_or_put_and_its_copies_are_rebuilt() {
    lose_one_donor_and_then_the_other(Process::kill).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_donor_costs_no_get_or_put_and_its_copies_are_rebuilt() {
    lose_one_donor_and_then_the_other(|donor| donor.freeze()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_donor_that_returns_brings_back_its_objects_but_none_removed_or_replaced() {
    let mut cluster = Cluster::start(master_config(), &[]).await;
    let away = cluster.spawn_donor(16).await;
    store(&cluster.client, 0..8, 1).await;
    cluster.add_donor(4).await;
    let client = &cluster.client;

    away.freeze();
    let frozen_at = Instant::now();
    assert_fails!(get_page(client, 0).await.result, Error::NotFound);
    assert!(frozen_at.elapsed() < PROMPTLY, "{:?}", frozen_at.elapsed());
    client.remove(key(0)).await.unwrap();
    upsert(client, &key(1), 101, PAGE).await;
    let put = client.put(key(2), value(client, 102, PAGE).await).await;
    put.result.unwrap();

    away.thaw();
    eventually_async(TIMEOUT, async || client.exists(key(7)).await.unwrap()).await;
    check_pages(client, 3..8).await;
    assert_fails!(get_page(client, 0).await.result, Error::NotFound);
    assert_found(&get_page(client, 1).await, 101, PAGE);
    assert_found(&get_page(client, 2).await, 102, PAGE);

    // Nor do the old values show once the new ones are gone.
    cluster.donors[0].hand_over(Duration::ZERO).await;
    for exists in client.batch_exists(&keys(0..3)).await {
        assert!(!exists.unwrap());
    }
    // It takes puts again.
    store(client, [9], 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_donor_that_returns_after_it_left_the_index_keeps_all_but_what_it_missed() {
    let mut config = master_config();
    config.donor_timeout = Duration::from_secs(2);
    let mut cluster = Cluster::start(config, &[]).await;
    let (away, client) = (cluster.spawn_donor(8).await, &cluster.client.clone());
    store(client, 0..8, 1).await;
    cluster.add_donor(1).await;

    away.freeze();
    eventually_async(TIMEOUT, async || client.usage().await.unwrap().objects == 0).await;
    assert_fails!(client.remove(key(0)).await, Error::NotFound);

    away.thaw();
    cluster.wait_for_donors(2).await;
    assert_fails!(get_page(client, 0).await.result, Error::NotFound);
    check_pages(client, 1..8).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_donor_hands_over_its_sole_copies_and_counts_those_that_have_nowhere_to_go() {
    let mut cluster = Cluster::start(master_config(), &[64]).await;
    store(&cluster.client, 0..32, 1).await;
    cluster.add_donor(64).await;

    let departure = cluster.donors[0].hand_over(TIMEOUT).await;
    assert_eq!(departure.lost_objects, Some(0));
    check_pages(&cluster.client, 0..32).await;
    let departure = cluster.donors[1].hand_over(SHORT).await;
    assert_eq!(departure.lost_objects, Some(32));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_that_its_writer_could_not_make_is_made_in_the_background() {
    let cluster = Cluster::start(master_config(), &[4]).await;
    let shut = lend_shut(&cluster.address, 4 * PAGE).await;
    let client = &cluster.client;

    let (values, options) = (
        [value(client, 1, PAGE).await],
        PutOptions::default().replicas(2),
    );
    let put = client.batch_put(&keys([1]), values, &options).await;
    assert!(matches!(
        put[0].result,
        Ok(Stored::Written { replicas: 1, .. })
    ));
    eventually_async(TIMEOUT, async || shut.usage().copies == 1).await;
    cluster.donors[0].hand_over(Duration::ZERO).await;
    check_pages(client, 1..2).await;
}
