//! Paths and peers that fail.

use std::time::Duration;

use te_testkit::{TIMEOUT, eventually_async};
use transport_core::{Access, Error, Operation, Transport};

use super::{
    Cluster, MIB, peer, short_path_timeout,
    support::{assert_holds, only},
};
use crate::{
    RdmaConfig,
    device::sim::{Condition, Fabric},
};

impl Cluster {
    async fn try_once(&self, operation: Operation) -> Error {
        let future = self.a.start(&*self.link, operation, 9, &self.offered).await;
        only(future).await.unwrap_err()
    }
}

#[tokio::test]
async fn paths_that_never_answer_get_no_data() {
    let cluster = Cluster::new(Condition::Silent, RdmaConfig::default()).await;
    cluster.use_until_it_carries("a0").await;
    cluster.use_until_it_carries("a1").await;
    assert_eq!(cluster.fabric.lingering_writes(), 0);
}

#[tokio::test]
async fn a_pulled_cable_fails_no_request_and_is_taken_back() {
    for condition in [Condition::Cut, Condition::Silent] {
        let cluster = Cluster::warm(short_path_timeout()).await;
        cluster.fabric.set("a0", "b0", condition);
        for seed in 2..10 {
            cluster.round_trip(seed).await;
        }
        cluster.fabric.set("a0", "b0", Condition::Up);
        cluster.use_until_it_carries("a0").await;
    }
}

#[tokio::test]
async fn a_slow_rail_gets_less_of_one_request() {
    let cluster = Cluster::warm(RdmaConfig {
        window_bytes: 64 << 10,
        ..RdmaConfig::default()
    });
    let cluster = cluster.await;
    let slow = Condition::Slow(Duration::from_millis(100));
    cluster.fabric.set("a0", "b0", slow);
    let before = cluster.fabric.carried("a0");
    cluster.round_trip(2).await;
    let moved = 2 * cluster.offered.len() as u64;
    assert!(cluster.fabric.carried("a0") - before < moved / 3);
}

#[tokio::test]
async fn a_moved_write_is_not_overtaken_by_its_stale_copy() {
    let cluster = Cluster::warm(short_path_timeout()).await;
    cluster.fabric.set("a0", "b0", Condition::Silent);
    // No reads: one of them might be the first to find the path silent.
    let a_write_lingers = async || {
        let (link, offered) = (&*cluster.link, &cluster.offered);
        let write = cluster.a.start(link, Operation::Write, 1, offered).await;
        only(write).await.unwrap();
        cluster.fabric.lingering_writes() > 0
    };
    eventually_async(TIMEOUT, a_write_lingers).await;
    cluster.round_trip(2).await;
    assert_eq!(cluster.fabric.deliver_lingering_writes(), 0);
    assert_holds(&cluster.offered, 2);
}

#[tokio::test]
async fn with_no_path_left_nothing_can_land_and_the_link_returns_when_one_heals() {
    let cluster = Cluster::warm(short_path_timeout()).await;
    cluster.set_cables(Condition::Silent);
    let error = cluster.try_once(Operation::Write).await;
    assert!(matches!(error, Error::Unreachable { .. }), "{error}");
    assert!(cluster.fabric.lingering_writes() > 0);
    assert_eq!(cluster.fabric.deliver_lingering_writes(), 0);
    assert!(cluster.link.health().is_err());

    cluster.set_cables(Condition::Up);
    eventually_async(TIMEOUT, async || cluster.link.health().is_ok()).await;
    cluster.round_trip(2).await;
}

#[tokio::test]
async fn a_write_that_cannot_be_fenced_has_an_unknown_outcome() {
    let config = RdmaConfig {
        timeout: Duration::from_secs(2),
        ..short_path_timeout()
    };
    let cluster = Cluster::warm(config).await;
    cluster.set_cables(Condition::Silent);
    cluster.b.port.hand_to(None);

    let error = cluster.try_once(Operation::Write).await;
    assert!(error.is_outcome_unknown(), "{error}");
    assert!(matches!(error.reason(), Error::TimedOut { .. }), "{error}");
    assert!(cluster.fabric.deliver_lingering_writes() > 0);
    let error = cluster.try_once(Operation::Read).await;
    assert!(matches!(error, Error::TimedOut { .. }), "{error}");
}

#[tokio::test]
async fn a_stuck_batch_can_be_cancelled_and_holds_up_no_other_peer() {
    let for_ever = RdmaConfig {
        timeout: 10 * TIMEOUT,
        path_timeout: 10 * TIMEOUT,
        ..RdmaConfig::default()
    };
    let cluster = Cluster::warm(for_ever.clone()).await;
    let Cluster { a, link, .. } = &cluster;
    cluster.set_cables(Condition::Silent);
    cluster.b.port.hand_to(None);
    let stuck = a.start(&**link, Operation::Read, 2, &cluster.offered).await;
    let unconnected = a.link_to(&cluster.b);
    let waiting = (a.start(&*unconnected, Operation::Write, 2, &cluster.offered)).await;

    let healthy = peer(&cluster.fabric, "c", 2, for_ever);
    let offered = healthy.buffer(0, MIB, Access::ReadWrite).await;
    a.round_trip(&*a.link_to(&healthy), 3, &offered).await;

    for future in [stuck, waiting] {
        assert!(!future.is_ready());
        future.cancel();
        let outcome = future.await.remove(0);
        assert!(matches!(outcome.result(), Err(Error::Cancelled)));
        assert_holds(outcome.buffer(), 2);
    }
}

#[tokio::test]
async fn a_restarted_peer_makes_the_link_stale() {
    let cluster = Cluster::warm(RdmaConfig::default()).await;
    let reborn = peer(&cluster.fabric, "b", 2, RdmaConfig::default());
    let offered = reborn.buffer(5, MIB, Access::ReadWrite).await;
    cluster.b.port.hand_to(Some(&reborn));
    cluster.b.shutdown().await;

    let error = cluster.try_once(Operation::Write).await;
    assert!(matches!(error, Error::Stale { .. }), "{error}");
    assert!(matches!(cluster.link.health(), Err(Error::Stale { .. })));
    assert_holds(&offered, 5);
    let link = cluster.a.link_to(&reborn);
    cluster.a.round_trip(&*link, 6, &offered).await;
}

#[tokio::test]
async fn closing_a_link_frees_the_queue_pairs_at_both_ends() {
    let config = RdmaConfig {
        keepalive_interval: 10 * TIMEOUT,
        ..RdmaConfig::default()
    };
    let Cluster { a, b, link, .. } = Cluster::warm(config).await;
    let counts = || (a.queue_pairs(), b.queue_pairs());
    eventually_async(TIMEOUT, async || counts() == (2, 2)).await;
    drop(link);
    eventually_async(TIMEOUT, async || counts() == (0, 0)).await;
}

#[tokio::test]
async fn keepalives_spare_an_idle_peer_and_clear_up_after_a_dead_one() {
    let keepalive_interval = Duration::from_millis(20);
    let config = RdmaConfig {
        keepalive_interval,
        ..RdmaConfig::default()
    };
    let Cluster { a, b, link, .. } = Cluster::warm(config).await;
    tokio::time::sleep(10 * keepalive_interval).await;
    eventually_async(TIMEOUT, async || b.queue_pairs() == 2).await;

    b.port.hand_to(None);
    drop((link, a));
    eventually_async(TIMEOUT, async || b.queue_pairs() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn eight_nodes_connect_to_each_other_at_once() {
    let fabric = Fabric::default();
    let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let nodes = names.map(|name| peer(&fabric, name, 1, RdmaConfig::default()));
    let pairs = (0..8).flat_map(|from| (1..8).map(move |step| (from, (from + step) % 8)));
    let connect = async |(from, to): (usize, usize)| {
        let offered = nodes[to].buffer(0, 64, Access::ReadWrite).await;
        let link = nodes[from].link_to(&nodes[to]);
        nodes[from].round_trip(&*link, 1, &offered).await;
        link
    };
    let _links = futures::future::join_all(pairs.map(connect)).await;
    // One connection for each ordered pair: a node holds seven active ends and seven passive ones.
    assert_eq!(nodes.each_ref().map(|node| node.queue_pairs()), [2 * 7; 8]);
}

#[test]
fn a_batch_ends_when_the_runtime_does() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (_cluster, future) = runtime.block_on(async {
        let cluster = Cluster::warm(RdmaConfig::default()).await;
        cluster.set_cables(Condition::Silent);
        cluster.b.port.hand_to(None);
        let (link, offered) = (&*cluster.link, &cluster.offered);
        let future = cluster.a.start(link, Operation::Read, 2, offered).await;
        (cluster, future)
    });
    drop(runtime);
    assert!(future.wait_ready(TIMEOUT));
    assert!(matches!(future.wait()[0].result(), Err(Error::Closed)));
}

#[test]
fn a_half_posted_write_has_an_unknown_outcome_when_the_runtime_ends() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (cluster, future) = runtime.block_on(async {
        let cluster = Cluster::warm(RdmaConfig {
            window_bytes: 64 << 10,
            timeout: 10 * TIMEOUT,
            path_timeout: 10 * TIMEOUT,
            ..RdmaConfig::default()
        });
        let cluster = cluster.await;
        cluster.set_cables(Condition::Silent);
        let (link, offered) = (&*cluster.link, &cluster.offered);
        let future = cluster.a.start(link, Operation::Write, 2, offered).await;
        eventually_async(TIMEOUT, async || cluster.fabric.lingering_writes() > 0).await;
        (cluster, future)
    });
    drop(runtime);
    let error = future.wait().remove(0).into_result().unwrap_err();
    assert!(cluster.fabric.deliver_lingering_writes() > 0);
    assert!(error.is_outcome_unknown(), "{error}");
}
