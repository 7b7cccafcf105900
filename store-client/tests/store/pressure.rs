//! A store that is always full.

use futures::future::join_all;
use store_client::{Client, Error, Pin, PutOptions, RemoveOptions};
use te_testkit::{TIMEOUT, pattern};
use transport_core::Buffer;

use crate::cluster::*;
use crate::restarts::{RECOVERY_WAIT, first_master, spawn_master};

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_of_puts_at_a_full_store_evicts_and_succeeds() {
    let cluster = Cluster::start(master_config(), &[8, 8]).await;
    let client = &cluster.client;
    store(client, 0..16, 1).await;
    // Each of these is larger than the whole store.
    join_all((1..=12).map(|n| store(client, n * 100..n * 100 + 20, 1))).await;

    let usage = client.usage().await.unwrap();
    assert_eq!((usage.objects, usage.evictions), (16, 12 * 20));
    let held = cluster.donors.iter().map(|donor| donor.usage().copies);
    assert_eq!(held.sum::<usize>(), 16);
}

#[tokio::test(flavor = "multi_thread")]
async fn forty_puts_at_a_full_store_all_succeed_whichever_process_has_just_failed() {
    let (mut master, address, _port) = first_master();
    let [mut killed, frozen, _survivor] = [0; 3].map(|_| spawn_donor(&address, 8));
    let client = &connect(&address, client_config()).await;
    let burst = async |first: u64| {
        join_all((first..first + 40).map(|seed| store(client, [seed], 1))).await;
    };
    store(client, 0..24, 1).await;
    burst(100).await;
    let usage = client.usage().await.unwrap();
    assert_eq!((usage.objects, usage.evictions), (24, 40));

    master.kill();
    let _master = spawn_master(&address, RECOVERY_WAIT);
    burst(200).await;
    killed.kill();
    burst(300).await;
    frozen.freeze();
    burst(400).await;

    let gets = join_all((400..440).map(|seed| get_page(client, seed))).await;
    let hits = gets.iter().zip(400..).filter(|(get, _)| get.result.is_ok());
    let hits = hits.inspect(|&(get, seed)| assert_found(get, seed, PAGE));
    assert_eq!(hits.count(), 8);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_put_is_refused_only_when_all_that_is_left_is_leased() {
    let mut config = master_config();
    config.lease = TIMEOUT;
    let cluster = Cluster::start(config, &[4]).await;
    let client = &cluster.client;
    store(client, 0..4, 1).await;
    client.batch_exists(&keys(0..3)).await;
    store(client, 4..8, 1).await;

    assert!(client.exists(key(7)).await.unwrap());
    let put = client.put(key(8), value(client, 8, PAGE).await).await;
    assert_fails!(put.result, Error::NoSpace);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_value_fits_into_scattered_holes_without_eviction_under_the_next_master_too() {
    const MIB: usize = 1 << 20;
    const SMALL: usize = 64 << 10;
    let (mut master, address, _port) = first_master();
    let _donor = spawn_donor(&address, 68 * MIB / PAGE);
    let client = &connect(&address, client_config()).await;
    let all = keys(0..(68 * MIB / SMALL) as u64);
    let values = blank(client, 68 * MIB).await.into_chunks(SMALL);
    for put in client.batch_put(&all, values, &PutOptions::default()).await {
        put.result.unwrap();
    }
    let every_other: Vec<_> = all.iter().step_by(2).collect();
    client
        .batch_remove(&every_other, &RemoveOptions::default())
        .await;
    let usage = client.usage().await.unwrap();
    assert_eq!(usage.capacity_bytes - usage.used_bytes, 34 * MIB as u64);

    let put_large = async |key: &str, seed| {
        let put = client.put(key, value(client, seed, 12 * MIB).await).await;
        put.result.unwrap();
        assert_eq!(client.usage().await.unwrap().evictions, 0);
    };
    put_large("before", 7).await;
    master.kill();
    let _master = spawn_master(&address, RECOVERY_WAIT);
    put_large("after", 8).await;
    for (key, seed) in [("before", 7), ("after", 8)] {
        let get = client.get(key, blank(client, 12 * MIB).await).await;
        assert_found(&get, seed, 12 * MIB);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn values_of_mixed_sizes_fill_most_of_a_store_however_it_was_used_before() {
    const CAPACITY: usize = 2048 * PAGE;
    let cluster = Cluster::start(master_config(), &[CAPACITY / PAGE]).await;
    let (client, pinned) = (&cluster.client, PutOptions::default().pin(Pin::Hard));
    let mut random = fastrand::Rng::with_seed(8);
    let (mut source, mut held) = (blank(client, 1 << 17).await, Vec::new());
    let mut serials = 0..;
    for bits in [12..=17, 0..=17, 15..=17, 10..=14] {
        loop {
            let longest = 1 << random.u32(bits.clone());
            let (key, len) = (key(serials.next().unwrap()), random.usize(1..=longest));
            let value = source.split_to(len);
            let put = client.batch_put(&[&key], [value], &pinned).await.remove(0);
            let rest = std::mem::replace(&mut source, put.buffers.into_single().unwrap());
            source.join(rest).unwrap();
            match put.result {
                Err(Error::NoSpace) => break,
                result => held.push(result.map(|_| (key, len)).unwrap()),
            }
        }
        let bytes: usize = held.iter().map(|(_, len)| len).sum();
        assert!(bytes * 100 >= CAPACITY * 95, "only {bytes} bytes fit");

        let removed = held.extract_if(.., |_| random.u8(0..3) == 0);
        let removed: Vec<_> = removed.map(|(key, _)| key).collect();
        client
            .batch_remove(&removed, &RemoveOptions::default())
            .await;
    }
}

const BATCH: usize = 6;

fn len_of(seed: u64) -> usize {
    1 + (seed as usize * 997) % PAGE
}

/// Puts, gets, removes and abandons batches of shared keys, and returns how many gets hit.
async fn churn(client: Client, worker: u64) -> usize {
    let mut random = fastrand::Rng::with_seed(worker);
    let mut hits = 0;
    for _ in 0..60 {
        let seeds: Vec<_> = (0..BATCH).map(|_| random.u64(0..60)).collect();
        let (keys, pages) = (keys(seeds.clone()), blank_pages(&client, BATCH).await);
        let fill = |(mut page, &seed): (Buffer, &u64)| {
            pattern(seed, 0, page.bytes_mut().unwrap());
            page.split_to(len_of(seed))
        };
        let options = PutOptions::default().replicas(random.u32(1..=2));
        match random.u8(0..20) {
            0 => drop(
                client
                    .batch_remove(&keys, &RemoveOptions::default().force(true))
                    .await,
            ),
            1 => {
                let values: Vec<_> = pages.into_iter().zip(&seeds).map(fill).collect();
                tokio::select! {
                    _ = client.batch_put(&keys, values, &options) => {}
                    _ = client.usage() => {}
                }
            }
            2..10 => {
                let values: Vec<_> = pages.into_iter().zip(&seeds).map(fill).collect();
                for outcome in client.batch_put(&keys, values, &options).await {
                    outcome.result.unwrap();
                }
            }
            _ => {
                for (outcome, &seed) in client.batch_get(&keys, pages).await.iter().zip(&seeds) {
                    if !matches!(outcome.result, Err(Error::NotFound)) {
                        assert_found(outcome, seed, len_of(seed));
                        hits += 1;
                    }
                }
            }
        }
    }
    hits
}

#[tokio::test(flavor = "multi_thread")]
async fn no_byte_is_wrong_while_space_is_reused_all_the_time() {
    let cluster = Cluster::start(master_config(), &[10, 10]).await;
    let second = connect(&cluster.address, client_config()).await;
    let clients = [&cluster.client, &second].into_iter().cycle();
    let workers = (0..8)
        .zip(clients)
        .map(|(n, client)| tokio::spawn(churn(client.clone(), n)));
    let hits: usize = join_all(workers)
        .await
        .into_iter()
        .map(Result::unwrap)
        .sum();

    let evictions = second.usage().await.unwrap().evictions;
    assert!(
        hits > 100 && evictions > 100,
        "{hits} hits, {evictions} evictions"
    );
}
