//! Tenants that use the same keys, and their quotas.

use store_client::{Client, Error, PutOptions, RemoveOptions, Source};
use te_testkit::{TIMEOUT, eventually_async};

use crate::cluster::*;

async fn listed(client: &Client) -> Vec<String> {
    let (mut listing, mut keys) = (client.list("").await.unwrap(), Vec::new());
    while let Some(page) = listing.next_page().await.unwrap() {
        keys.extend(page.into_iter().map(|key| String::from_utf8(key).unwrap()));
    }
    keys.sort();
    keys
}

fn quotas(pages: &[(&str, usize)]) -> store_master::Quotas {
    let quota = |&(name, pages): &(&str, usize)| (name.parse().unwrap(), (pages * PAGE) as u64);
    pages.iter().map(quota).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn one_key_has_a_value_for_each_tenant() {
    let cluster = Cluster::start(master_config(), &[8]).await;
    let mut clients = Vec::new();
    for (seed, name) in (0..).zip(["", "red", "Red"]) {
        let client = cluster.tenant(name).await;
        assert!(!client.exists("k").await.unwrap());
        assert_eq!(client.leading_hits(&["k"]).await.unwrap(), 0);
        assert_fails!(client.batch_stat(&["k"]).await[0], Error::NotFound);
        assert_fails!(client.remove("k").await, Error::NotFound);
        let put = client.put("k", value(&client, seed, PAGE).await).await;
        put.result.unwrap();
        clients.push(client);
    }
    upsert(&clients[2], "k", 7, PAGE).await;
    clients.push(cluster.tenant("default").await);
    for (client, seed) in clients.iter().zip([0, 1, 7, 0]) {
        assert_found(
            &client.get("k", blank(client, PAGE).await).await,
            seed,
            PAGE,
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn removals_and_listings_stay_within_their_tenant() {
    let cluster = Cluster::start(master_config(), &[16]).await;
    let (red, blue) = (cluster.tenant("red").await, cluster.tenant("blue").await);
    let force = RemoveOptions::default().force(true);
    store(&cluster.client, 0..2, 1).await;
    store(&red, 0..5, 1).await;
    store(&blue, 0..4, 1).await;

    blue.remove(key(0)).await.unwrap();
    assert_eq!(blue.remove_matching("red|[14]$", &force).await.unwrap(), 1);
    assert_eq!(listed(&blue).await, keys(2..4));
    assert_eq!(blue.remove_all(&force).await.unwrap(), 2);
    assert_eq!(cluster.client.remove_all(&force).await.unwrap(), 2);
    assert_eq!(listed(&red).await, keys(0..5));
    check_pages(&red, 0..5).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_group_s_lease_covers_no_other_tenant_s_members() {
    let cluster = Cluster::start(leasing_config(), &[4]).await;
    let (red, blue) = (cluster.tenant("red").await, cluster.tenant("blue").await);
    for client in [&red, &blue] {
        store_with(client, 0..2, 1, PutOptions::default().groups(["g", "g"])).await;
    }
    assert!(red.exists(key(0)).await.unwrap());
    assert_fails!(red.remove(key(1)).await, Error::Leased);
    blue.remove(key(1)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn hot_caches_on_one_engine_serve_their_own_tenant() {
    let (cluster, engine) = (Cluster::start(master_config(), &[2]).await, engine().await);
    let mut clients = Vec::new();
    for (seed, name) in (0..).zip(["red", "blue"]) {
        let mut config = client_config();
        (config.hot_cache_bytes, config.hot_cache_admit_after) = (8 * PAGE, 1);
        config.tenant = name.parse().unwrap();
        let client = Client::connect(engine.clone(), &cluster.address, config)
            .await
            .unwrap();
        assert_fails!(get_page(&client, 0).await.result, Error::NotFound);
        upsert(&client, &key(0), seed, PAGE).await;
        assert_found(&get_page(&client, 0).await, seed, PAGE);
        clients.push(client);
    }
    for (seed, client) in (0..).zip(&clients) {
        let outcome = get_page(client, 0).await;
        assert_found(&outcome, seed, PAGE);
        assert_eq!(outcome.result.unwrap().source, Source::HotCache);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_at_its_quota_evicts_its_own_objects() {
    let mut config = master_config();
    config.quotas = Some(quotas(&[("red", 8), ("blue", 8)]));
    let cluster = Cluster::start(config, &[8, 8]).await;
    let (red, blue) = (cluster.tenant("red").await, cluster.tenant("blue").await);
    store(&blue, 0..6, 1).await;
    for seed in 0..50 {
        store(&red, [seed], 1).await;
        check_pages(&red, seed..seed + 1).await;
    }
    assert_eq!(listed(&red).await.len(), 8);
    check_pages(&blue, 0..6).await;

    let smaller = quotas(&[("red", 3), ("blue", 8)]);
    cluster.master.set_quotas(smaller).unwrap();
    eventually_async(TIMEOUT, async || listed(&red).await.len() == 3).await;
    check_pages(&blue, 0..6).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_put_that_no_quota_has_room_for_is_refused() {
    let mut config = leasing_config();
    config.quotas = Some(quotas(&[("red", 2)]));
    let cluster = Cluster::start(config, &[8]).await;
    let (red, blue) = (cluster.tenant("red").await, cluster.tenant("blue").await);
    for (client, pages) in [(&cluster.client, 1), (&blue, 1), (&red, 3)] {
        let put = client.put("k", value(client, 0, pages * PAGE).await).await;
        assert_fails!(put.result, Error::OverQuota);
    }
    store(&red, 0..2, 1).await;
    check_pages(&red, 0..2).await;
    let beside_leases = red.put("k", value(&red, 0, PAGE).await).await;
    assert_fails!(beside_leases.result, Error::OverQuota);
}
