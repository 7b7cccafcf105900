//! What each call does when nothing goes wrong, or only the caller does.

use proptest::collection::vec;
use proptest::prelude::*;
use store_client::{Buffers, Client, Error, PutOptions, RemoveOptions, Source, Stored};
use te_testkit::TIMEOUT;
use transport_core::{Buffer, Protocol};

use crate::cluster::*;

fn cut(mut buffer: Buffer, lens: &[usize]) -> Buffers {
    let mut pieces: Vec<_> = lens.iter().map(|&len| buffer.split_to(len)).collect();
    pieces.push(buffer);
    pieces.into()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_is_put_found_read_and_removed() {
    let cluster = Cluster::start(master_config(), &[4]).await;
    let client = &cluster.client;
    let odd_key = b"\0\xff key";
    assert!(!client.exists(odd_key).await.unwrap());

    let put = client.put(odd_key, value(client, 1, 5001).await).await;
    assert!(matches!(
        put.result,
        Ok(Stored::Written {
            protocol: Protocol::Tcp,
            ..
        })
    ));
    assert!(client.exists(odd_key).await.unwrap());
    assert_eq!(cluster.donors[0].usage().bytes, 5001);

    let got = client.get(odd_key, blank(client, 6000).await).await;
    assert_found(&got, 1, 5001);
    assert_eq!(got.result.unwrap().source, Source::Transport(Protocol::Tcp));
    assert_eq!(
        bytes_of(&got.buffers)[5001..],
        [0; 999],
        "the tail is left alone"
    );

    client.remove(odd_key).await.unwrap();
    assert_eq!(cluster.donors[0].usage().copies, 0);
    assert_fails!(client.remove(odd_key).await, Error::NotFound);
    assert_fails!(
        client.get(odd_key, got.buffers).await.result,
        Error::NotFound
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_put_of_a_key_succeeds_and_keeps_the_first_value() {
    let cluster = Cluster::start(master_config(), &[4]).await;
    let client = &cluster.client;
    let values = [value(client, 1, PAGE).await, value(client, 2, 100).await];
    let puts = client
        .batch_put(&keys([1, 1]), values, &PutOptions::default())
        .await;
    assert!(matches!(puts[0].result, Ok(Stored::Written { .. })));
    assert!(matches!(puts[1].result, Ok(Stored::Duplicate)));
    assert_found(&get_page(client, 1).await, 1, PAGE);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_twice_in_one_batch_fills_every_buffer() {
    let cluster = Cluster::start(master_config(), &[4]).await;
    let client = &cluster.client;
    store(client, [1, 2], 1).await;
    let seeds = [1, 2, 1, 1, 2];
    let outcomes = client
        .batch_get(&keys(seeds), blank_pages(client, 5).await)
        .await;
    assert_pages(&outcomes, seeds);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_blocks_a_remove_unless_it_is_forced() {
    let mut config = master_config();
    config.lease = TIMEOUT;
    let cluster = Cluster::start(config, &[4]).await;
    let client = &cluster.client;
    store(client, 0..3, 1).await;
    client.exists(key(0)).await.unwrap();
    get_page(client, 1).await.result.unwrap();

    let removed = client
        .batch_remove(&keys(0..3), &RemoveOptions::default())
        .await;
    assert!(matches!(
        removed[..],
        [Err(Error::Leased), Err(Error::Leased), Ok(())]
    ));
    let forced = client
        .batch_remove(&keys(0..3), &RemoveOptions::default().force(true))
        .await;
    assert!(matches!(forced[..], [Ok(()), Ok(()), Err(Error::NotFound)]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_key_or_buffer_fails_alone_and_comes_back() {
    let cluster = Cluster::start(master_config(), &[4]).await;
    let client = &cluster.client;
    let long_key = "k".repeat(1 << 20);
    let mut values: Vec<Buffers> = Vec::new();
    for len in [PAGE, PAGE, PAGE, 5 * PAGE] {
        values.push(value(client, 1, len).await.into());
    }
    values.push(Buffers::default());
    let put_keys = ["", &long_key, "good", "large", "empty"];
    let puts = client
        .batch_put(&put_keys, values, &PutOptions::default())
        .await;
    assert_fails!(puts[0].result, Error::InvalidKey);
    assert_fails!(puts[1].result, Error::InvalidKey);
    assert!(puts[2].result.is_ok());
    assert_fails!(puts[3].result, Error::NoSpace);
    assert_fails!(puts[4].result, Error::EmptyValue);
    let lens: Vec<_> = puts.iter().map(|put| put.buffers.total_len()).collect();
    assert_eq!(lens, [PAGE, PAGE, PAGE, 5 * PAGE, 0]);

    let targets = [blank(client, PAGE - 1).await, blank(client, PAGE).await];
    let gets = client.batch_get(&["good", "good"], targets).await;
    assert_fails!(
        gets[0].result,
        Error::TargetTooSmall {
            needed: 4096,
            given: 4095
        }
    );
    assert_eq!(bytes_of(&gets[0].buffers), [0; PAGE - 1]);
    assert_found(&gets[1], 1, PAGE);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_batch_fails_each_key_and_gives_every_buffer_back() {
    let cluster = Cluster::start(master_config(), &[4]).await;
    let client = &cluster.client;
    assert!(
        client
            .batch_get(&keys([]), Vec::<Buffer>::new())
            .await
            .is_empty()
    );

    let gets = client
        .batch_get(&keys([1]), blank_pages(client, 2).await)
        .await;
    assert_eq!(gets.len(), 2);
    for get in gets {
        assert_fails!(
            get.result,
            Error::BatchMismatch {
                keys: 1,
                buffers: 2
            }
        );
        let options = PutOptions::default().replicas(0);
        let put = client
            .batch_put(&keys([1]), [get.buffers], &options)
            .await
            .remove(0);
        assert_fails!(put.result, Error::InvalidReplicas);
        assert_eq!(put.buffers.into_single().unwrap().len(), PAGE);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_object_is_put_into_the_holes_of_small_ones_and_read_back() {
    let cluster = Cluster::start(master_config(), &[200]).await;
    let client = &cluster.client;
    store(client, 0..200, 1).await;
    client
        .batch_remove(&keys((0..200).step_by(2)), &RemoveOptions::default())
        .await;

    let len = 100 * PAGE - 7;
    let scattered = cut(value(client, 999, len).await, &[1, 0, 3 * PAGE, 10_000]);
    client.put("large", scattered).await.result.unwrap();
    let target = cut(blank(client, len + PAGE).await, &[PAGE + 1, len - PAGE]);
    assert_found(&client.get("large", target).await, 999, len);

    let kept = (1..200).step_by(2);
    let outcomes = client
        .batch_get(&keys(kept.clone()), blank_pages(client, 100).await)
        .await;
    assert_pages(&outcomes, kept);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_local_copy_is_read_first() {
    let cluster = Cluster::start(long_timeouts_config(), &[]).await;
    let remote = cluster.spawn_donor(8).await;
    let client = &cluster.client;
    let _local = lend(client.engine().clone(), &cluster.address, 8 * PAGE).await;
    store(client, 0..8, 2).await;

    remote.freeze();
    let state = client
        .batch_get_submit(&keys(0..8), blank_pages(client, 8).await)
        .await;
    te_testkit::eventually_async(TIMEOUT / 2, async || state.is_ready()).await;
    assert_pages(&client.batch_get_complete(state).await, 0..8);
}

/// Seeds below this have a value of [`len_of`] bytes, spread over three donors.
const STORED: u64 = 12;

fn len_of(seed: u64) -> usize {
    1 + seed as usize * 331
}

async fn check_order(client: &Client, mut memory: Buffer, wanted: &[(u64, Vec<usize>)]) {
    let mut cut_off = |lens: &[usize]| lens.iter().map(|&len| memory.split_to(len)).collect();
    let targets: Vec<Buffers> = wanted.iter().map(|(_, lens)| cut_off(lens)).collect();
    let addresses = |buffers: &Buffers| buffers.iter().map(Buffer::addr).collect::<Vec<_>>();
    let given: Vec<_> = targets.iter().map(addresses).collect();

    let outcomes = client
        .batch_get(&keys(wanted.iter().map(|it| it.0)), targets)
        .await;
    let returned: Vec<_> = outcomes.iter().map(|it| addresses(&it.buffers)).collect();
    assert_eq!(returned, given);
    for (outcome, &(seed, ref lens)) in outcomes.iter().zip(wanted) {
        if seed >= STORED {
            assert_fails!(outcome.result, Error::NotFound);
        } else if lens.iter().sum::<usize>() < len_of(seed) {
            assert_fails!(outcome.result, Error::TargetTooSmall { .. });
        } else {
            assert_found(outcome, seed, len_of(seed));
        }
    }
}

#[test]
fn results_and_buffers_come_back_in_the_callers_order() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (_cluster, client) = runtime.block_on(async {
        let cluster = Cluster::start(master_config(), &[4, 4, 4]).await;
        // Room for some of the values, so that batches mix hot hits with transfers.
        let mut config = client_config();
        config.hot_cache_bytes = PAGE;
        let client = connect(&cluster.address, config).await;
        for seed in 0..STORED {
            let value = value(&client, seed, len_of(seed)).await;
            client.put(key(seed), value).await.result.unwrap();
        }
        assert!(cluster.donors.iter().all(|donor| donor.usage().copies > 0));
        (cluster, client)
    });

    let batch = vec((0..STORED + 4, vec(0..3000_usize, 0..4)), 0..24);
    proptest!(ProptestConfig::with_cases(64), |(wanted in batch)| {
        runtime.block_on(async {
            check_order(&client, blank(&client, 24 * 4 * 3000).await, &wanted).await;
        });
    });
}
