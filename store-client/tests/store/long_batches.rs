//! Batches that take several calls to the master.

use store_client::{Error, PutOptions, RemoveOptions};
use store_protocol::limits::{MAX_BATCH_KEY_BYTES, MAX_KEY_BYTES};
use te_testkit::pattern;

use crate::cluster::*;

/// More of the longest keys than one call takes.
const COUNT: usize = MAX_BATCH_KEY_BYTES / MAX_KEY_BYTES + 2;

fn longest(name: &str) -> Vec<String> {
    let pad = |key: String| key.clone() + &"-".repeat(MAX_KEY_BYTES - key.len());
    (0..COUNT).map(|nth| pad(format!("{name}{nth}"))).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_call_takes_more_bytes_of_keys_than_the_master() {
    let cluster = Cluster::start(master_config(), &[COUNT]).await;
    let (client, keys) = (&cluster.client, longest("key"));
    let mut pages = blank_pages(client, COUNT).await;
    for (seed, page) in (0..).zip(&mut pages) {
        pattern(seed, 0, page.bytes_mut().unwrap());
    }
    let options = PutOptions::default().groups(longest("group"));
    for outcome in client.batch_put(&keys, pages, &options).await {
        outcome.result.unwrap();
    }

    let state = client.batch_get_submit(&keys, blank_pages(client, COUNT).await);
    let outcomes = client.batch_get_complete(state.await).await;
    assert_pages(&outcomes, 0..COUNT as u64);
    let stats = client.batch_stat(&keys).await;
    assert_eq!(stats.iter().flatten().count(), COUNT);

    client.remove(&keys[COUNT - 1]).await.unwrap();
    assert_eq!(client.leading_hits(&keys).await.unwrap(), COUNT - 1);
    let removed = client.batch_remove(&keys, &RemoveOptions::default()).await;
    assert_eq!(removed.iter().flatten().count(), COUNT - 1);
    assert_fails!(removed[COUNT - 1], Error::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn leading_hits_end_at_a_miss_in_the_first_of_200_000_keys_and_an_exists_does_not() {
    let cluster = Cluster::start(leasing_config(), &[4]).await;
    let (client, keys) = (&cluster.client, keys(0..200_000));
    let stored = [0, 131_071, 131_072, 199_999];
    store(client, stored, 1).await;

    assert_eq!(client.leading_hits(&keys).await.unwrap(), 1);
    client.remove(key(131_072)).await.expect("it has no lease");
    let found = (0..).zip(client.batch_exists(&keys).await);
    let found = found.filter_map(|(seed, it)| it.unwrap().then_some(seed));
    assert_eq!(Vec::from_iter(found), [0, 131_071, 199_999]);
}
