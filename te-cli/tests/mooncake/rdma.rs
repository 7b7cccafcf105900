//! Over RDMA, in the lab's guest. A Python process is slow to start there, so each does much.

use te_testkit::{Etcd, lab};
use transfer_engine::{Operation, Protocol};

use crate::bench;
use crate::discovery::{PEER_TO_PEER, our_http_server};
use crate::pair::Pair;

/// A host's own devices lead to other hosts, even from a namespace that has only loopback.
fn rdma() -> Protocol {
    assert!(
        lab::is_guest(),
        "run this test with `cargo xtask test mooncake`"
    );
    Protocol::Rdma
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn nodes_that_meet_peer_to_peer_work_together() {
    let mut pair = Pair::start(PEER_TO_PEER, rdma(), &[]).await;
    pair.exchange_everything().await;
    pair.reach_beyond_the_first_region().await;
    pair.outlive_mooncake().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn nodes_that_meet_in_etcd_work_together() {
    let etcd = Etcd::start();
    let in_chunks = [("MC_MAX_MR_SIZE", "1048576")];
    let mut pair = Pair::start(&etcd.url(), rdma(), &in_chunks).await;
    // Here Mooncake is the first to connect.
    pair.mooncake_moves(Operation::Read).await;
    assert_eq!(pair.open().await.descriptor().buffers.len(), 3);
    pair.exchange_everything().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
async fn nodes_that_meet_in_an_http_server_work_together() {
    let (_server, url) = our_http_server().await;
    let mut pair = Pair::start(&url, rdma(), &[]).await;
    pair.write_both_ways_at_once().await;
    pair.exchange_everything().await;
}

#[test]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
fn our_bench_runs_against_their_target() {
    bench::ours_against_theirs(rdma());
}

#[test]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
fn their_bench_runs_against_our_target() {
    bench::theirs_against_ours(rdma());
}
