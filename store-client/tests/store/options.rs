//! Upserts, pins, groups and preferred segments, and the calls that ask without reading.

use std::time::Duration;

use store_client::{Buffers, Client, Error, Pin, PutOptions, RemoveOptions, Result, Stored};
use te_testkit::assert_pattern;

use crate::cluster::*;

async fn put_pages(client: &Client, keys: &[&str], options: PutOptions) -> Vec<Result<Stored>> {
    let pages = blank_pages(client, keys.len()).await;
    let outcomes = client.batch_put(keys, pages, &options).await;
    outcomes.into_iter().map(|it| it.result).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_of_a_key_that_is_being_replaced_get_whole_values_that_never_go_back() {
    let cluster = Cluster::start(leasing_config(), &[8]).await;
    let mut config = client_config();
    config.hot_cache_bytes = 8 * PAGE;
    let (writer, reader) = (&cluster.client, &connect(&cluster.address, config).await);
    // A value's length is its seed.
    const LAST: usize = 200;
    upsert(writer, "k", 100, 100).await;
    let write = async {
        for len in 101..=LAST {
            upsert(writer, "k", len as u64, len).await;
        }
    };
    let read = async {
        let (mut latest, mut target) = (0, Buffers::from(blank(reader, PAGE).await));
        while latest < LAST {
            let outcome = reader.get("k", target).await;
            let len = outcome.result.unwrap().len;
            assert!(len >= latest);
            assert_pattern(len as u64, 0, &bytes_of(&outcome.buffers)[..len]);
            (latest, target) = (len, outcome.buffers);
        }
    };
    tokio::join!(write, read);
    assert_eq!(cluster.donors[0].usage().copies, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_full_of_pins_and_leases_refuses_until_it_is_wiped() {
    let cluster = Cluster::start(leasing_config(), &[2]).await;
    let client = &cluster.client;
    let hard = PutOptions::default().pin(Pin::Hard);
    put_pages(client, &["pinned"], hard)
        .await
        .remove(0)
        .unwrap();
    store(client, [1], 1).await;
    assert_found(&get_page(client, 1).await, 1, PAGE);
    assert_fails!(
        put_pages(client, &["more"], PutOptions::default()).await[0],
        Error::NoSpace
    );

    let force = RemoveOptions::default().force(true);
    assert_eq!(client.remove_all(&force).await.unwrap(), 2);
    store(client, 2..4, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_preferred_segment_is_used_while_it_has_room() {
    let mut cluster = Cluster::start(master_config(), &[64]).await;
    let small = engine().await;
    let name = small.name().to_owned();
    cluster
        .donors
        .push(lend(small, &cluster.address, 2 * PAGE).await);

    let (client, keys) = (&cluster.client, ["a", "b", "c"]);
    put_pages(
        client,
        &keys,
        PutOptions::default().prefer(["unknown", &name]),
    )
    .await;
    let stats = client.batch_stat(&keys).await;
    let is_there = stats.into_iter().map(|it| it.unwrap().segments == [&*name]);
    assert_eq!(is_there.collect::<Vec<_>>(), [true, true, false]);

    let segments = cluster.master.segments();
    let segment = segments.iter().find(|it| it.name == name).unwrap();
    assert_eq!([segment.used, segment.capacity], [2 * PAGE as u64; 2]);
    assert_eq!(cluster.master.stat("a").unwrap().segments, [name]);
    cluster.donors.remove(1).shutdown().await;
    assert_eq!(
        (cluster.master.stat("a"), cluster.master.segments().len()),
        (None, 1)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn stats_and_leading_hits_lease_whole_groups_and_probes_lease_nothing() {
    let cluster = Cluster::start(leasing_config(), &[8]).await;
    let client = &cluster.client;
    // The repeated key takes a second round, in which ids must stay with their keys.
    let keys = ["p_k", "p_v", "q_k", "q_v", "late", "late"];
    let groups = PutOptions::default().groups(["p", "p", "q", "q", "p", ""]);
    put_pages(client, &keys, groups.replace(true)).await;

    assert_eq!(
        client.leading_hits(&["p_k", "none", "late"]).await.unwrap(),
        1
    );
    let stats = client.batch_stat(&["q_k", "none"]).await;
    assert_eq!(stats[0].as_ref().unwrap().len, PAGE);
    assert_fails!(stats[1], Error::NotFound);
    let probed = client.batch_probe(&["late", "none"]).await;
    assert!(matches!(probed[..], [Ok(true), Ok(false)]));

    assert_fails!(client.remove("p_v").await, Error::Leased);
    assert_fails!(client.remove("q_v").await, Error::Leased);
    client.remove("late").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn options_past_their_limits_store_nothing() {
    let cluster = Cluster::start(master_config(), &[1]).await;
    let put = async |options| put_pages(&cluster.client, &["a"], options).await.remove(0);
    let plain = PutOptions::default;
    assert_fails!(put(plain().groups(["p", "q"])).await, Error::InvalidGroups);
    assert_fails!(
        put(plain().groups([vec![0; 1 << 20]])).await,
        Error::InvalidGroups
    );
    assert_fails!(
        put(plain().pin(Pin::Soft(Some(Duration::MAX)))).await,
        Error::InvalidPin
    );
    assert_fails!(
        put(plain().prefer(["x"; 65])).await,
        Error::TooManyPreferred
    );
    assert_eq!(cluster.client.usage().await.unwrap().objects, 0);
}
