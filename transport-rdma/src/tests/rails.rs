//! Which NICs carry what: preferences, ports, injected faults and the endpoint cache.

use std::time::Duration;

use futures::future::join_all;
use te_testkit::{TIMEOUT, eventually_async};
use transport_core::{
    Access, Buffer, Error, Identity, Memory, Operation, PathState, Request, Transport,
};

use super::{
    Cluster, MIB, peer, short_path_timeout,
    support::{Peer, assert_holds, fill, only},
    survey, transport,
};
use crate::{
    RdmaConfig,
    device::sim::{Condition, Fabric},
};

fn preferring(matrix: &str) -> RdmaConfig {
    RdmaConfig {
        priority_matrix: Some(matrix.parse().unwrap()),
        ..RdmaConfig::default()
    }
}

async fn on_node_zero(node: &Peer, access: Access) -> Buffer {
    let buffer = Buffer::new(Memory::allocate_on(MIB, 0).unwrap(), access);
    node.register(&[buffer.region().clone()]).await.unwrap();
    buffer
}

fn inject(node: &Peer, faults: &str) {
    node.inject(faults.parse().unwrap()).unwrap();
}

pub(super) fn count(node: &Peer, state: PathState) -> usize {
    let paths = node.paths();
    paths.iter().filter(|path| path.state == state).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_batch_probes_every_path_and_live_ones_have_a_latency() {
    let cluster = Cluster::new(Condition::Cut, short_path_timeout()).await;
    let settles_at = async |live| {
        let has_settled = async || {
            cluster.link.transfer(Vec::new()).await;
            [PathState::Live, PathState::Down].map(|it| count(&cluster.a, it)) == [live, 4 - live]
        };
        eventually_async(TIMEOUT, has_settled).await;
        for path in cluster.a.paths() {
            assert_eq!(path.latency.is_some(), path.state == PathState::Live);
            assert_eq!(path.bytes, 0);
        }
    };
    settles_at(2).await;
    cluster.fabric.set("a0", "b0", Condition::Cut);
    settles_at(1).await;
}

/// The paths that carry bytes during `work`.
async fn used_by(node: &Peer, work: impl Future<Output = ()>) -> Vec<String> {
    let before = node.paths();
    work.await;
    let paths = node.paths().into_iter().zip(before);
    let used = paths.filter(|(now, before)| now.bytes > before.bytes);
    used.map(|(path, _)| format!("{}>{}", path.local_nic, path.remote_nic))
        .collect()
}

#[tokio::test]
async fn other_nics_carry_data_only_while_no_preferred_path_lives() {
    let fabric = Fabric::default();
    let a = peer(
        &fabric,
        "a",
        2,
        preferring(r#"{"cpu:0": [["a1"], ["a0"]]}"#),
    );
    let b = peer(
        &fabric,
        "b",
        2,
        preferring(r#"{"cpu:0": [["b0"], ["b1"]]}"#),
    );
    let (offered, link) = (on_node_zero(&b, Access::ReadWrite).await, a.link_to(&b));
    let write = async |seed| {
        let mut local = on_node_zero(&a, Access::Local).await;
        fill(&mut local, seed);
        let batch = link.transfer(vec![Request::write(local, offered.addr())]);
        only(batch).await.unwrap();
        assert_holds(&offered, seed);
    };
    assert_eq!(used_by(&a, write(1)).await, ["a1>b0"]);

    for (faults, down, expected) in [
        ("a1>b0=failed,a1>b1=failed", 2, "a0>b0"),
        ("a1=failed,a0>b0=failed", 3, "a0>b1"),
        ("", 0, "a1>b0"),
    ] {
        inject(&a, faults);
        let counts = || [PathState::Down, PathState::Live].map(|state| count(&a, state));
        let settled = async || {
            link.transfer(Vec::new()).await;
            write(2).await;
            counts() == [down, 4 - down]
        };
        eventually_async(TIMEOUT, settled).await;
        assert_eq!(used_by(&a, write(3)).await, [expected], "{faults}");
    }
}

#[tokio::test]
async fn one_batch_sends_each_request_its_own_way() {
    let fabric = Fabric::default();
    let a = peer(&fabric, "a", 2, RdmaConfig::default());
    let matrix = r#"{"cpu:0": [["b0"], ["b1"]], "*": [["b1"], ["b0"]]}"#;
    let b = peer(&fabric, "b", 2, preferring(matrix));
    let near = b.buffer(7, MIB, Access::ReadOnly).await;
    let anywhere = b.buffer(7, MIB / 2, Access::ReadOnly).await;
    let (link, mut descriptor) = (a.link_to(&b), b.descriptor());
    for (buffer, location) in descriptor.buffers.iter_mut().zip(["cpu:0", "*"]) {
        buffer.name = location.to_owned();
    }
    link.update(descriptor.into());
    let mut reads = Vec::new();
    for offered in [&near, &anywhere] {
        let local = a.buffer(0, offered.len(), Access::Local).await;
        reads.push(Request::read(local, offered.addr()));
    }
    for outcome in link.transfer(reads).await {
        assert_holds(&outcome.into_result().unwrap(), 7);
    }
    let bytes_from = |nic: &str| {
        let paths = a.paths().into_iter().filter(|it| it.remote_nic == nic);
        paths.map(|path| path.bytes as usize).sum::<usize>()
    };
    assert_eq!(["b0", "b1"].map(bytes_from), [MIB, MIB / 2]);

    // The link is gone, and its bytes stay counted.
    drop(link);
    eventually_async(TIMEOUT, async || a.paths().is_empty()).await;
    let bytes = a.rails().into_iter().map(|rail| rail.bytes as usize);
    assert_eq!(bytes.sum::<usize>(), MIB + MIB / 2);
}

#[tokio::test]
async fn a_port_that_is_down_at_start_is_used_once_it_is_up() {
    let (fabric, identity) = (Fabric::default(), Identity::new("a"));
    let devices = ["a0", "a1"].map(|name| fabric.add_device(name, 4096));
    fabric.set_port("a1", false);
    let config = RdmaConfig {
        // So that only the event can bring the news.
        keepalive_interval: 10 * TIMEOUT,
        ..RdmaConfig::default()
    };
    let a = Peer::new(identity.clone(), transport(&identity, config, devices));
    let b = peer(&fabric, "b", 1, RdmaConfig::default());
    let (offered, link) = (b.buffer(0, MIB, Access::ReadWrite).await, a.link_to(&b));
    a.round_trip(&*link, 1, &offered).await;
    assert_eq!(a.paths()[1].reason.as_deref(), Some("port 1 is not active"));
    let unaddressed = a.descriptor().devices.remove(1);

    fabric.set_port("a1", true);
    let carries = async || {
        a.round_trip(&*link, 2, &offered).await;
        fabric.carried("a1") > 0
    };
    eventually_async(TIMEOUT, carries).await;
    assert_ne!(a.descriptor().devices[1], unaddressed);

    fabric.set_port("a0", false);
    eventually_async(TIMEOUT, async || a.paths()[0].state == PathState::Down).await;
    assert!(a.rails()[0].outage.is_some() && a.rails()[1].outage.is_none());
}

#[tokio::test]
async fn faults_at_either_end_cut_the_link_until_they_are_cleared() {
    let cluster = Cluster::warm(short_path_timeout()).await;
    let Cluster {
        a,
        b,
        link,
        offered,
        ..
    } = &cluster;
    for (node, faults) in [
        (a, "a0=failed,a1=failed"),
        (a, "a0=silent,a1=silent"),
        (b, "b0=failed,b1>a1=silent"),
    ] {
        inject(node, faults);
        let is_cut = async || {
            let write = only(a.start(&**link, Operation::Write, 2, offered).await).await;
            let error = write.err();
            assert!(
                matches!(error, None | Some(Error::Unreachable { .. })),
                "{error:?}"
            );
            let reason = a.paths().remove(0).reason;
            error.is_some() && reason.is_some_and(|reason| reason.contains("injected"))
        };
        eventually_async(TIMEOUT, is_cut).await;
        inject(node, "");
        let is_back = async || link.health().is_ok() && count(a, PathState::Live) > 0;
        eventually_async(TIMEOUT, is_back).await;
        cluster.round_trip(3).await;
    }
    let error = a.inject("b0=failed".parse().unwrap()).unwrap_err();
    assert!(error.to_string().ends_with("devices are a0, a1"), "{error}");
}

#[tokio::test]
async fn clearing_a_fault_probes_the_paths_that_are_down_and_connects_no_others() {
    let fabric = Fabric::default();
    let [a, b, c] = ["a", "b", "c"].map(|name| peer(&fabric, name, 1, RdmaConfig::default()));
    let offered = c.buffer(0, 64, Access::ReadWrite).await;
    let (_unused, link) = (a.link_to(&b), a.link_to(&c));
    inject(&a, "a0>c0=failed");
    let write = only(a.start(&*link, Operation::Write, 1, &offered).await).await;
    assert!(matches!(write, Err(Error::Unreachable { .. })), "{write:?}");

    inject(&a, "");
    eventually_async(TIMEOUT, async || a.paths()[1].state == PathState::Live).await;
    assert_eq!(a.paths()[0].state, PathState::Idle);
}

#[tokio::test]
async fn a_lossy_path_breaks_connections_and_fails_no_request() {
    let cluster = Cluster::warm(RdmaConfig::default()).await;
    inject(&cluster.a, "a0=lossy");
    // What was lost is sent again, so the fabric carries more than has landed.
    let has_lost = async || {
        cluster.round_trip(fastrand::u64(..)).await;
        cluster.fabric.carried("a0") > cluster.a.rails()[0].bytes
    };
    eventually_async(TIMEOUT, has_lost).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_small_cache_serves_many_peers_within_its_bound() {
    let fabric = Fabric::default();
    let config = RdmaConfig {
        max_endpoints: 3,
        ..RdmaConfig::default()
    };
    let a = peer(&fabric, "a", 1, config);
    let targets = ["b", "c", "d", "e", "f"].map(|n| peer(&fabric, n, 2, RdmaConfig::default()));
    let links = join_all(targets.iter().map(async |target| {
        let offered = target.buffer(0, MIB / 4, Access::ReadWrite).await;
        let link = a.link_to(target);
        for seed in 1..6 {
            a.round_trip(&*link, seed, &offered).await;
            assert!(a.queue_pairs() <= 3);
        }
        link
    }));
    let _links = links.await;
    // Nothing was cut off and sent again, and the targets' ends went too.
    assert_eq!(fabric.carried("a0") as usize, 5 * 5 * 2 * MIB / 4);
    let accepted = || targets.iter().map(|t| t.queue_pairs()).sum::<usize>();
    eventually_async(TIMEOUT, async || {
        accepted() <= 3 && count(&a, PathState::Idle) >= 7
    })
    .await;
    assert!(a.paths().iter().all(|path| path.reason.is_none()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stuck_peer_leaves_completion_credit_for_the_others() {
    let (fabric, never) = (Fabric::default(), 10 * TIMEOUT);
    let config = RdmaConfig {
        timeout: never,
        path_timeout: never,
        slice_bytes: 16,
        ..RdmaConfig::default()
    };
    let a = peer(&fabric, "a", 1, config);
    let [stuck, well] =
        [("b", 8), ("c", 1)].map(|(n, nics)| peer(&fabric, n, nics, short_path_timeout()));
    let (offered, link) = (
        stuck.buffer(0, 1 << 16, Access::ReadWrite).await,
        a.link_to(&stuck),
    );
    a.round_trip(&*link, 1, &offered).await;
    survey(&a, &*link, 8).await;
    (0..8).for_each(|nic| fabric.set("a0", &format!("b{nic}"), Condition::Silent));
    let _hanging = a.start(&*link, Operation::Write, 2, &offered).await;
    eventually_async(TIMEOUT, async || fabric.lingering_writes() >= 1024).await;

    let offered = well.buffer(0, 1 << 16, Access::ReadWrite).await;
    let link = a.link_to(&well);
    let served = tokio::time::timeout(TIMEOUT, a.round_trip(&*link, 3, &offered));
    served.await.unwrap();
    assert_eq!(fabric.lingering_writes(), 1024);
}

#[tokio::test]
async fn one_failure_has_the_idle_paths_probed_together() {
    let fabric = Fabric::default();
    let config = RdmaConfig {
        path_timeout: Duration::from_secs(1),
        ..RdmaConfig::default()
    };
    let [a, b] = [("a", 1), ("b", 12)].map(|(n, nics)| peer(&fabric, n, nics, config.clone()));
    let (offered, link) = (b.buffer(0, 64, Access::ReadWrite).await, a.link_to(&b));
    a.round_trip(&*link, 1, &offered).await;
    survey(&a, &*link, 12).await;
    (0..12).for_each(|nic| fabric.set("a0", &format!("b{nic}"), Condition::Silent));
    // One path after another would take 12 s.
    let read = only(a.start(&*link, Operation::Read, 2, &offered).await).await;
    assert!(matches!(read, Err(Error::Unreachable { .. })), "{read:?}");
}
