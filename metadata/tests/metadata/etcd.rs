//! A real etcd.

use std::{net::TcpListener, time::Duration};

use metadata::{Directory, Error};
use te_testkit::{Etcd, Port, TIMEOUT};
use tokio::time::{Instant, sleep, timeout};

use crate::{crash, support::*};

suite!(start, with_leases_and_transactions);

async fn start() -> (Etcd, Cluster) {
    let etcd = Etcd::start();
    let cluster = Cluster::at(&etcd.url());
    (etcd, cluster)
}

#[tokio::test]
async fn a_frozen_leader_is_left_behind() {
    let mut etcd = Etcd::cluster(3);
    let leader = etcd.leader();
    let mut endpoints = etcd.endpoints();
    endpoints.sort_by_key(|&endpoint| endpoint != leader);
    let [first, second, third] = endpoints[..] else {
        panic!("three members were started");
    };
    let cluster = Cluster::at(&format!("etcd://{first},{second};{third}"));
    let claim = cluster.node(1, config()).await;
    let peer = cluster.directory(config()).await;

    etcd.freeze_leader();
    claim.publish(&descriptor(2)).await.unwrap();
    assert_eq!(peer.descriptor(NAME).await, Ok(descriptor(2).into()));

    // Asking the frozen member costs a second each time.
    let started = Instant::now();
    for _ in 0..90 {
        assert_eq!(peer.locate_fresh(NAME).await, Ok(address(1)));
    }
    assert!(started.elapsed() < Duration::from_secs(30));
    cluster.erase(ADDRESS_KEY).await;
    claim.publish(&descriptor(3)).await.unwrap();

    etcd.thaw();
    cluster.comes_to_show(1, 3).await;
}

#[tokio::test]
async fn dead_and_silent_members_are_passed_over() {
    let etcd = Etcd::start();
    let closed = Port::reserve();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let members = [
        closed.address(),
        silent.local_addr().unwrap(),
        etcd.leader(),
    ];
    let cluster = Cluster::at(&members.map(|member| member.to_string()).join(","));
    let _claim = cluster.node(1, config()).await;
    assert!(cluster.shows(1, 1).await);
}

#[tokio::test]
async fn a_cluster_that_is_down_fails_at_once_and_names_each_member() {
    let ports = [Port::reserve(), Port::reserve()];
    let url = format!("etcd://{},{}", ports[0].address(), ports[1].address());
    let location = url.parse().unwrap();
    let connect = timeout(TIMEOUT / 2, Directory::connect(&location, config()));
    let Ok(Err(Error::Unavailable { reason, .. })) = connect.await else {
        panic!("the cluster should be unavailable");
    };
    for port in ports {
        let refused = format!("{}: Connection refused", port.address());
        assert!(reason.contains(&refused), "{reason}");
    }
}

#[tokio::test]
async fn an_outage_that_outlasts_the_lease_is_survived() {
    let (mut etcd, cluster) = start().await;
    let mut config = config();
    config.lease_ttl = Duration::from_secs(2);
    config.timeout = Duration::from_secs(4);
    let claim = cluster.node(1, config).await;

    etcd.freeze_leader();
    let error = claim.publish(&descriptor(2)).await.unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }), "{error}");
    etcd.thaw();
    cluster.comes_to_show(1, 2).await;
}

#[tokio::test]
async fn the_heartbeat_renews_without_rewriting() {
    let (etcd, cluster) = start().await;
    let _claim = cluster.node(1, config()).await;
    let endpoint = etcd.leader().to_string();
    let mut client = etcd_client::Client::connect([endpoint], None)
        .await
        .unwrap();
    let mut revision = async || client.status().await.unwrap().header().unwrap().revision();
    // A write that was slow enough to be repeated is made once more by the next beat.
    te_testkit::eventually_async(TIMEOUT, async || {
        let before = revision().await;
        sleep(20 * HEARTBEAT).await;
        revision().await == before
    })
    .await;
}

#[tokio::test]
async fn a_descriptor_over_etcds_limit_is_refused_and_the_name_is_kept() {
    let (_etcd, cluster) = start().await;
    let claim = cluster.node(1, no_heartbeat()).await;
    for buffers in [30_000, 50_000] {
        let publish = claim.publish(&descriptor_with_buffers(buffers));
        let error = publish.await.unwrap_err();
        assert!(matches!(error, Error::Refused { .. }), "{error}");
        assert!(error.to_string().contains("--max-request-bytes"), "{error}");
    }
    assert!(cluster.shows(1, 1).await);
}

#[tokio::test]
async fn a_killed_nodes_records_expire() {
    crash::records_expire(&Etcd::start().url()).await;
}
