//! Ranged reads.

use store_client::{Client, Error, Found, Outcome, ReadSession, Source};
use te_testkit::assert_pattern;

use crate::cluster::*;
use crate::relay::Relay;

/// Reads the (offset, length) `ranges` of one key.
async fn read(
    client: &Client,
    session: &ReadSession,
    key: &str,
    ranges: &[(usize, usize)],
) -> Outcome<Found> {
    let mut pieces = Vec::new();
    for &(offset, len) in ranges {
        pieces.push((blank(client, len).await, offset));
    }
    session.batch_read(&[key], [pieces]).await.remove(0)
}

#[track_caller]
fn assert_ranges(outcome: &Outcome<Found>, seed: u64, ranges: &[(usize, usize)]) {
    assert_eq!(
        outcome.result.as_ref().unwrap().len,
        outcome.buffers.total_len()
    );
    for (buffer, &(offset, _)) in outcome.buffers.iter().zip(ranges) {
        assert_pattern(seed, offset as _, buffer.bytes().unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn ranges_come_from_scattered_extents_and_from_the_hot_cache_but_never_fill_it() {
    let cluster = Cluster::start(master_config(), &[6]).await;
    let mut config = client_config();
    (config.hot_cache_bytes, config.hot_cache_admit_after) = (16 * PAGE, 1);
    let client = &connect(&cluster.address, config).await;
    store(client, 0..6, 1).await;
    client
        .batch_remove(&keys([0, 2, 4]), &Default::default())
        .await;
    upsert(client, "k", 9, 3 * PAGE).await;

    let session = client.begin_reads(&["k"]).await;
    let ranges = [
        (3 * PAGE - 1, 1),
        (PAGE - 5, PAGE + 10),
        (PAGE, 7),
        (0, 3 * PAGE),
    ];
    for is_cached in [false, true] {
        let outcome = read(client, &session, "k", &ranges).await;
        assert_ranges(&outcome, 9, &ranges);
        assert_eq!(
            outcome.result.unwrap().source == Source::HotCache,
            is_cached
        );
        assert_found(
            &client.get("k", blank(client, 3 * PAGE).await).await,
            9,
            3 * PAGE,
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_key_of_a_ranged_batch_has_its_own_result() {
    let cluster = Cluster::start(leasing_config(), &[4]).await;
    let client = &cluster.client;
    store(client, 0..2, 1).await;
    let session = client.begin_reads(&keys([0, 7])).await;
    assert!(matches!(
        session.results(),
        [Ok(PAGE), Err(Error::NotFound)]
    ));
    assert_fails!(client.remove(key(0)).await, Error::Leased);

    let pages = blank_pages(client, 5).await.into_iter();
    let targets = pages.zip([1, usize::MAX, 0, 0, 0]).map(|piece| [piece]);
    let outcomes = session.batch_read(&keys([0, 0, 1, 7, 0]), targets).await;
    assert_fails!(outcomes[0].result, Error::InvalidRange { .. });
    assert_fails!(outcomes[1].result, Error::InvalidRange { .. });
    assert_fails!(outcomes[2].result, Error::NotInSession);
    assert_fails!(outcomes[3].result, Error::NotInSession);
    assert_found(&outcomes[4], 0, PAGE);
    assert!(outcomes.iter().all(|it| it.buffers.total_len() == PAGE));
    assert_fails!(
        read(client, &session, &key(0), &[]).await.result,
        Error::InvalidRange { .. }
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_never_gives_bytes_of_the_value_that_replaced_its_own() {
    let mut config = master_config();
    config.guard = SHORT;
    // One page, so that each value lies where the one before did.
    let cluster = Cluster::start(config, &[1]).await;
    let (relay, reader) = Relay::client(&cluster.address, client_config()).await;
    let ranges = [(100, 50)];
    upsert(&cluster.client, "k", 1, PAGE).await;
    let session = reader.begin_reads(&["k"]).await;
    assert_ranges(&read(&reader, &session, "k", &ranges).await, 1, &ranges);

    let replace = upsert(&cluster.client, "k", 2, PAGE);
    let paused = relay.pause(read(&reader, &session, "k", &ranges), replace);
    assert_fails!(paused.await.result, Error::VersionGone);
    assert_fails!(
        read(&reader, &session, "k", &ranges).await.result,
        Error::VersionGone
    );

    let session = reader.begin_reads(&["k"]).await;
    assert_ranges(&read(&reader, &session, "k", &ranges).await, 2, &ranges);
    cluster.master.remove_all(true).await;
    assert_fails!(
        read(&reader, &session, "k", &ranges).await.result,
        Error::VersionGone
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_goes_on_from_another_copy_when_a_donor_leaves() {
    let mut cluster = Cluster::start(master_config(), &[1, 1]).await;
    let (client, ranges) = (cluster.client.clone(), [(9, 99)]);
    store(&client, [1], 2).await;
    let session = client.begin_reads(&keys([1])).await;
    cluster.donors.remove(0).shutdown().await;
    // In a task, since a session has to be usable from any thread.
    let reading = tokio::spawn(async move { read(&client, &session, &key(1), &ranges).await });
    assert_ranges(&reading.await.unwrap(), 1, &ranges);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_range_past_the_end_fails_alone_in_a_get_without_a_session() {
    let cluster = Cluster::start(master_config(), &[2]).await;
    let client = &cluster.client;
    store(client, 0..2, 1).await;
    let asked = [(0, 9), (1, 0), (0, PAGE - 7), (2, 0), (0, PAGE - 8)];
    let targets = blank(client, 8 * asked.len()).await.into_chunks(8);
    let ranges = (asked.iter().zip(targets)).map(|(&(seed, at), to)| (key(seed), at, to));

    let outcomes = client.get_ranges(ranges).await;
    assert_fails!(outcomes[2].result, Error::InvalidRange { .. });
    assert_fails!(outcomes[3].result, Error::NotFound);
    for nth in [0, 1, 4] {
        let (seed, offset) = asked[nth];
        assert!(outcomes[nth].result.is_ok());
        assert_pattern(seed, offset as _, &bytes_of(&outcomes[nth].buffers));
    }
    assert!(outcomes.iter().all(|it| it.buffers.total_len() == 8));
}
