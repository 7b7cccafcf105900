//! The client's local copies.

use store_client::{Client, Error, RemoveOptions, Source};
use te_testkit::{TIMEOUT, eventually_async};
use transfer_engine::{Access, Request};

use crate::cluster::*;

async fn caching(cluster: &Cluster, pages: usize, admit_after: u32) -> Client {
    let mut config = client_config();
    (config.hot_cache_bytes, config.hot_cache_admit_after) = (pages * PAGE, admit_after);
    connect(&cluster.address, config).await
}

async fn is_hot(client: &Client, seed: u64) -> bool {
    let outcome = get_page(client, seed).await;
    assert_found(&outcome, seed, PAGE);
    outcome.result.unwrap().source == Source::HotCache
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_is_admitted_once_it_is_frequent_and_never_by_default() {
    let cluster = Cluster::start(master_config(), &[1]).await;
    let client = caching(&cluster, 8, 3).await;
    store(&client, [1], 1).await;
    for expected in [false, false, false, true, true] {
        assert_eq!(is_hot(&client, 1).await, expected);
        assert!(!is_hot(&cluster.client, 1).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cache_keeps_to_its_budget() {
    let cluster = Cluster::start(master_config(), &[64]).await;
    let client = caching(&cluster, 8, 1).await;
    store(&client, 0..64, 1).await;
    client
        .batch_get(&keys(0..64), blank_pages(&client, 64).await)
        .await;

    let outcomes = client
        .batch_get(&keys(0..64), blank_pages(&client, 64).await)
        .await;
    assert_pages(&outcomes, 0..64);
    let sources = outcomes.into_iter().map(|it| it.result.unwrap().source);
    let hot = sources.filter(|&source| source == Source::HotCache).count();
    assert!((4..=8).contains(&hot), "{hot} hot hits");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fill_that_races_with_a_remove_and_a_new_put_never_brings_the_old_value_back() {
    let mut config = master_config();
    config.guard = TIMEOUT;
    let cluster = Cluster::start(config, &[2]).await;
    let (client, other) = (&caching(&cluster, 8, 1).await, &cluster.client);
    let force = RemoveOptions::default().force(true);
    store(other, [1], 1).await;

    let filling = client
        .batch_get_submit(&keys([1]), blank_pages(client, 1).await)
        .await;
    eventually_async(TIMEOUT, async || filling.is_ready()).await;
    other.batch_remove(&keys([1]), &force).await;
    other
        .put(key(1), value(other, 2, PAGE).await)
        .await
        .result
        .unwrap();
    assert_found(&get_page(client, 1).await, 2, PAGE);
    assert_pages(&client.batch_get_complete(filling).await, [1]);

    let after_the_late_fill = get_page(client, 1).await;
    assert_found(&after_the_late_fill, 2, PAGE);
    assert_eq!(after_the_late_fill.result.unwrap().source, Source::HotCache);
    other.batch_remove(&keys([1]), &force).await;
    assert_fails!(get_page(client, 1).await.result, Error::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_others_write_into_a_target_during_its_get_never_enters_the_cache() {
    let mut cluster = Cluster::start(long_timeouts_config(), &[]).await;
    let slow = cluster.spawn_donor(1).await;
    store(&cluster.client, [2], 1).await;
    cluster.add_donor(1).await;
    let (client, other) = (&caching(&cluster, 8, 1).await, &cluster.client);
    store(other, [1], 1).await;
    let peer = other.engine().open(client.engine().name()).await.unwrap();
    let shared = client
        .engine()
        .allocate(PAGE, Access::ReadWrite)
        .await
        .unwrap();
    let (addr, targets) = (shared.addr(), [shared, blank(client, PAGE).await]);

    // The frozen donor keeps the get open long after the first value has landed.
    slow.freeze();
    let state = client.batch_get_submit(&keys([1, 2]), targets).await;
    tokio::time::sleep(SHORT).await;
    let scribble = Request::write(value(other, 9, PAGE).await, addr);
    peer.submit(vec![scribble]).await[0].result().unwrap();
    slow.thaw();
    for outcome in client.batch_get_complete(state).await {
        outcome.result.unwrap();
    }
    assert!(is_hot(client, 1).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_a_put_nor_a_ranged_read_fills_the_cache_and_a_hit_is_a_copy() {
    let cluster = Cluster::start(master_config(), &[1]).await;
    let client = &caching(&cluster, 8, 1).await;
    store(client, [1], 1).await;
    let session = client.begin_reads(&keys([1])).await;
    let whole = [(blank(client, PAGE).await, 0)];
    assert_pages(&session.batch_read(&keys([1]), [whole]).await, [1]);

    for source_is_hot in [false, true, true] {
        let mut outcome = get_page(client, 1).await;
        assert_found(&outcome, 1, PAGE);
        assert_eq!(
            outcome.result.unwrap().source == Source::HotCache,
            source_is_hot
        );
        outcome.buffers[0].bytes_mut().unwrap().fill(0);
    }
}
