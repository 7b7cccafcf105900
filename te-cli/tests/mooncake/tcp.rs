//! Over TCP, in a network namespace that has only loopback.

use serde_json::json;
use te_testkit::Etcd;
use transfer_engine::{Access, Operation, Protocol};

use crate::bench;
use crate::discovery::{PEER_TO_PEER, edit_descriptor, our_http_server, their_http_server};
use crate::node::{FIRST_FRAME_VERSION, Mooncake};
use crate::pair::Pair;
use crate::tap::Tap;

async fn nodes_work_together(metadata: &str) {
    let mut pair = Pair::start(metadata, Protocol::Tcp, &[]).await;
    pair.exchange_everything().await;
    pair.write_both_ways_at_once().await;
    pair.reach_beyond_the_first_region().await;
    pair.outlive_mooncake().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn nodes_that_meet_peer_to_peer_work_together() {
    nodes_work_together(PEER_TO_PEER).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn nodes_that_meet_in_etcd_work_together() {
    let etcd = Etcd::start();
    nodes_work_together(&etcd.url()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn nodes_that_meet_in_our_http_server_work_together() {
    let (_server, url) = our_http_server().await;
    nodes_work_together(&url).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn nodes_that_meet_in_their_http_server_work_together() {
    let (_server, url) = their_http_server();
    nodes_work_together(&url).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn a_restarted_mooncake_node_is_found_again_by_name() {
    let etcd = Etcd::start();
    let mut pair = Pair::start(&etcd.url(), Protocol::Tcp, &[]).await;
    let first_life = pair.open().await;
    pair.kvferry_moves(&first_life, Operation::Write).await;

    pair.theirs.kill();
    pair.theirs = Mooncake::start(&etcd.url(), Protocol::Tcp, &[]);
    pair.their_pool = pair.theirs.allocate(pair.our_pool.len());
    pair.exchange_everything().await;
}

/// The opcodes that kvferry sends and those that Mooncake does, with Mooncake held to `version`.
async fn opcodes_of_an_exchange(version: u32) -> [Vec<u8>; 2] {
    let (_server, url) = our_http_server().await;
    let variables = Vec::from_iter((version == 1).then_some(FIRST_FRAME_VERSION));
    let mut pair = Pair::start(&url, Protocol::Tcp, &variables).await;
    if version == 1 {
        // As a release from before version 2 describes itself.
        edit_descriptor(&url, &pair.theirs.name, |descriptor| {
            let fields = descriptor.as_object_mut().unwrap();
            fields.remove("tcp_proto_version").unwrap();
        })
        .await;
    }
    let taps = [Tap::default(), Tap::default()];
    for (tap, target) in taps.iter().zip([&pair.theirs.name, pair.ours.name()]) {
        edit_descriptor(&url, target, |descriptor| {
            let port = &mut descriptor["tcp_data_port"];
            *port = json!(tap.before(serde_json::from_value(port.take()).unwrap()));
        })
        .await;
    }
    pair.exchange_everything().await;
    taps.map(|tap| tap.opcodes())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn version_1_frames_pass_in_both_directions() {
    assert_eq!(opcodes_of_an_exchange(1).await, [[0x00, 0x01]; 2]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn version_2_frames_pass_in_both_directions() {
    assert_eq!(opcodes_of_an_exchange(2).await, [[0x80, 0x81]; 2]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn mooncake_may_open_a_connection_for_each_request() {
    let unpooled = [("MC_TCP_ENABLE_CONNECTION_POOL", "0")];
    let mut pair = Pair::start(PEER_TO_PEER, Protocol::Tcp, &unpooled).await;
    pair.mooncake_moves(Operation::Write).await;
    pair.mooncake_moves(Operation::Read).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn mooncake_is_refused_what_a_region_does_not_allow() {
    let mut pair = Pair::start(PEER_TO_PEER, Protocol::Tcp, &[]).await;
    let secret = pair.ours.allocate(64, Access::Local).await.unwrap();
    let mut shown = pair.ours.allocate(64, Access::ReadOnly).await.unwrap();
    shown.copy_in(0, &[7; 64]).unwrap();

    let mut succeeds = |operation, remote, len| {
        let request = [(pair.their_pool, remote, len)];
        (pair.theirs).transfer(pair.ours.name(), operation, &request, None)
    };
    assert!(!succeeds(Operation::Write, shown.addr(), 64));
    assert!(!succeeds(Operation::Read, shown.addr(), 65));
    assert!(!succeeds(Operation::Read, secret.addr(), 64));
    assert!(succeeds(Operation::Read, shown.addr(), 64));
    assert_eq!(pair.theirs.bytes(pair.their_pool)[..64], [7; 64]);
}

#[test]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
fn our_bench_runs_against_their_target() {
    bench::ours_against_theirs(Protocol::Tcp);
}

#[test]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
fn their_bench_runs_against_our_target() {
    bench::theirs_against_ours(Protocol::Tcp);
}
