//! Readers and writers that stall or give up halfway.

use std::time::Duration;

use store_client::{AsyncGetContext, Client, Error, Found, Outcome, RemoveOptions, Source};
use te_testkit::TIMEOUT;

use crate::cluster::*;
use crate::relay::Relay;

#[derive(Clone, Copy, Debug)]
enum ReadCall {
    Single,
    Batch,
    TwoPhase,
    Context,
}

impl ReadCall {
    const ALL: [Self; 4] = [Self::Single, Self::Batch, Self::TwoPhase, Self::Context];

    async fn read(self, client: &Client, seed: u64) -> Outcome<Found> {
        let (keys, pages) = (keys([seed]), blank_pages(client, 1).await);
        let mut outcomes = match self {
            Self::Single => return client.get(&keys[0], pages).await,
            Self::Batch => client.batch_get(&keys, pages).await,
            Self::TwoPhase => {
                let state = client.batch_get_submit(&keys, pages).await;
                client.batch_get_complete(state).await
            }
            Self::Context => {
                let context = AsyncGetContext::new(client, 1);
                context.submit(&keys, pages).unwrap();
                context.wait_any(None).await.unwrap().outcomes
            }
        };
        outcomes.remove(0)
    }
}

async fn force_remove(client: &Client, seed: u64) {
    let options = RemoveOptions::default().force(true);
    client
        .batch_remove(&keys([seed]), &options)
        .await
        .remove(0)
        .unwrap();
}

/// A store of one page, so that every put reuses the same space, and a client that can be paused.
async fn one_page(config: store_master::Config) -> (Cluster, Relay, Client) {
    let cluster = Cluster::start(config, &[1]).await;
    let (relay, paused) = Relay::client(&cluster.address, client_config()).await;
    (cluster, relay, paused)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_pauses_after_its_lookup_never_gets_what_refilled_its_space() {
    let mut config = master_config();
    config.guard = SHORT;
    let (cluster, relay, reader) = one_page(config).await;
    let other = &cluster.client;

    for call in ReadCall::ALL {
        store(other, [1], 1).await;
        let evict = store(other, [2], 1);
        let outcome = relay.pause(call.read(&reader, 1), evict).await;
        assert_fails!(outcome.result, Error::NotFound);

        let remove_and_refill = async {
            force_remove(other, 2).await;
            store(other, [3], 1).await;
        };
        let outcome = relay.pause(call.read(&reader, 2), remove_and_refill).await;
        assert_fails!(outcome.result, Error::NotFound);

        // The read takes in the new value and a remnant of the old, which is not what was put.
        let replace = async {
            force_remove(other, 3).await;
            other
                .put(key(3), value(other, 4, 100).await)
                .await
                .result
                .unwrap();
        };
        assert_found(&relay.pause(call.read(&reader, 3), replace).await, 4, 100);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_within_its_guard_gets_the_original_bytes_of_a_removed_object() {
    let (cluster, relay, reader) = one_page(long_timeouts_config()).await;
    let other = &cluster.client;

    store(other, [0], 1).await;
    for (seed, call) in (0..).zip(ReadCall::ALL) {
        let mut refill = Box::pin(store(other, [seed + 1], 1));
        let remove_and_try_to_refill = async {
            force_remove(other, seed).await;
            tokio::time::timeout(SHORT, &mut refill).await.unwrap_err();
        };
        let outcome = relay
            .pause(call.read(&reader, seed), remove_and_try_to_refill)
            .await;
        assert_found(&outcome, seed, PAGE);
        refill.await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_that_outlasts_its_lease_and_guard_succeeds_under_eviction() {
    const KEYS: u64 = 3000;
    let mut config = master_config();
    config.lease = SHORT;
    let longer_than_both = config.guard + Duration::from_secs(1);
    let mut cluster = Cluster::start(config, &[KEYS as usize]).await;
    store(&cluster.client, 0..KEYS, 1).await;
    cluster.add_donor(1).await;
    let client = &cluster.client;

    // The reader's transfers stand still while their runtime's only thread is held.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
    let slow_engine = runtime.spawn(engine()).await.unwrap();
    let reader = Client::connect(slow_engine, &cluster.address, client_config());
    let reader = reader.await.unwrap();
    check_pages(&reader, 0..1).await;
    let targets = blank_pages(&reader, KEYS as usize).await;
    let (release, held) = std::sync::mpsc::channel::<()>();
    let (holding, is_holding) = tokio::sync::oneshot::channel();
    runtime.spawn(async move { holding.send(()).map(|()| held.recv()) });
    is_holding.await.unwrap();

    let state = reader.batch_get_submit(&keys(0..KEYS), targets).await;
    tokio::time::sleep(longer_than_both).await;
    store(client, [KEYS], 1).await;
    store(client, [KEYS + 1], 1).await;
    assert!(!state.is_ready());
    drop(release);
    let outcomes = reader.batch_get_complete(state).await;
    runtime.shutdown_background();
    assert_pages(&outcomes, 0..KEYS);
    assert_eq!(client.usage().await.unwrap().evictions, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_that_stalls_past_its_reservation_damages_nothing() {
    let mut config = master_config();
    (config.reservation, config.lease) = (Duration::from_secs(1), TIMEOUT);
    let (cluster, relay, writer) = one_page(config).await;
    let other = &cluster.client;
    // This leaves the writer with open connections under its token.
    store(&writer, [1], 1).await;

    let take_its_space = async {
        store(other, [3], 1).await;
        assert!(other.exists(key(3)).await.unwrap());
    };
    let late_put = writer.put(key(2), value(&writer, 2, PAGE).await);
    assert_fails!(
        relay.pause(late_put, take_its_space).await.result,
        Error::NoSpace
    );
    assert_found(&get_page(other, 3).await, 3, PAGE);
    assert!(!other.exists(key(2)).await.unwrap());

    force_remove(other, 3).await;
    store(&writer, [2], 1).await;
    assert_found(&get_page(other, 2).await, 2, PAGE);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_call_frees_what_it_held_without_waiting_for_a_timer() {
    let mut config = master_config();
    (config.guard, config.reservation) = (10 * TIMEOUT, 10 * TIMEOUT);
    let (cluster, relay, quitter) = one_page(config).await;
    let other = &cluster.client;
    store(other, [0], 1).await;

    drop(
        quitter
            .batch_get_submit(&keys([0]), blank_pages(&quitter, 1).await)
            .await,
    );
    store(other, [1], 1).await;

    for (seed, call) in (1..).zip(ReadCall::ALL) {
        relay.shut();
        tokio::select! {
            _ = call.read(&quitter, seed) => panic!("{call:?} got past the relay"),
            () = relay.holding() => relay.open(),
        }
        store(other, [seed + 1], 1).await;
        quitter.usage().await.unwrap();
    }

    relay.shut();
    tokio::select! {
        () = store(&quitter, [9], 1) => panic!("the put got past the relay"),
        () = relay.holding() => relay.open(),
    }
    store(other, [9], 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_get_that_is_completed_late_keeps_what_it_read_in_time() {
    let cluster = Cluster::start(master_config(), &[1]).await;
    let client = &cluster.client;
    store(client, [1], 1).await;

    let targets = blank_pages(client, 1).await;
    let state = client.batch_get_submit(&keys([1]), targets).await;
    store(client, [2], 1).await;
    assert_pages(&client.batch_get_complete(state).await, [1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_donor_does_not_make_the_reads_from_another_late() {
    let config = master_config();
    let mut cluster = Cluster::start(config.clone(), &[]).await;
    let stalled = cluster.spawn_donor(1).await;
    store(&cluster.client, [1], 1).await;
    cluster.add_donor(1).await;
    let client = &cluster.client;
    store(client, [2], 1).await;

    stalled.freeze();
    let targets = blank_pages(client, 2).await;
    let state = client.batch_get_submit(&keys([1, 2]), targets).await;
    force_remove(client, 2).await;
    tokio::time::sleep(config.guard).await;
    stalled.thaw();
    assert_pages(&client.batch_get_complete(state).await[1..], [2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_hot_cache_does_not_trust_a_master_that_has_lost_touch_with_the_donors() {
    let mut config = master_config();
    config.guard = SHORT;
    let cluster = Cluster::start(config, &[]).await;
    let donor = cluster.spawn_donor(1).await;
    let mut config = client_config();
    (config.hot_cache_bytes, config.hot_cache_admit_after) = (16 * PAGE, 1);
    let client = &connect(&cluster.address, config).await;
    store(client, [1], 1).await;
    assert_found(&get_page(client, 1).await, 1, PAGE);

    donor.freeze();
    tokio::time::sleep(2 * SHORT).await;
    let targets = blank_pages(client, 1).await;
    let state = client.batch_get_submit(&keys([1]), targets).await;
    donor.thaw();
    let outcomes = client.batch_get_complete(state).await;
    if !matches!(outcomes[0].result, Err(Error::NotFound)) {
        assert_pages(&outcomes, [1]);
        assert_ne!(
            outcomes[0].result.as_ref().unwrap().source,
            Source::HotCache
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_put_that_waits_in_vain_keeps_the_connection_that_other_calls_hold_space_through() {
    let mut config = master_config();
    config.reservation = 10 * TIMEOUT;
    let (cluster, relay, first) = one_page(config).await;
    let mut config = client_config();
    config.timeout = Duration::from_secs(4);
    // A relay serves one connection, so this client cannot dial again.
    let (_relay, second) = Relay::client(&cluster.address, config).await;

    let wait_in_vain = async {
        let put = second.put(key(1), value(&second, 1, PAGE).await).await;
        assert_fails!(put.result, Error::TimedOut { .. });
    };
    relay.pause(store(&first, [1], 1), wait_in_vain).await;
    assert!(second.exists(key(1)).await.unwrap());
}
