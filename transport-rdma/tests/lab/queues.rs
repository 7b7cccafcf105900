//! Several queue pairs on a path, work requests that gather, and a fabric that pauses.

use std::time::Duration;

use te_testkit::{TIMEOUT, assert_pattern, eventually_async, lab};
use transport_core::{Access, Operation, Request};
use transport_rdma::RdmaConfig;

use crate::{
    config, peer,
    support::{Peer, assert_holds, only},
};

fn on_one_cable(change: fn(&mut RdmaConfig)) -> [Peer; 2] {
    [("a", lab::side_a()), ("b", lab::side_b())].map(|(name, mut side)| {
        let mut config = config(side.drain(..1).collect());
        change(&mut config);
        peer(name, config)
    })
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn queue_pairs_outlast_a_pause_of_five_seconds() {
    let [a, b] = on_one_cable(|_| {});
    let (offered, link) = (b.buffer(0, 4096, Access::ReadWrite).await, a.link_to(&b));
    a.round_trip(&*link, 1, &offered).await;

    let probed_in = a.paths()[0].latency;
    let pause = lab::PulledCable::in_guest();
    let write = a.start(&*link, Operation::Write, 2, &offered).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert_eq!(write.is_ready(), !lab::is_guest());
    drop(pause);
    only(write).await.unwrap();
    assert_holds(&offered, 2);
    // A new connection would have had a new probe.
    assert_eq!(a.paths()[0].latency, probed_in);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_busy_path_gathers_pages_on_four_queue_pairs() {
    const PAGE: usize = 100;
    let [a, b] = on_one_cable(|config| config.window_bytes = 1024);
    let (offered, link) = (b.buffer(0, 1 << 16, Access::ReadWrite).await, a.link_to(&b));
    let has_widened = async || {
        a.round_trip(&*link, 1, &offered).await;
        (a.queue_pairs(), b.queue_pairs()) == (4, 4)
    };
    eventually_async(TIMEOUT, has_widened).await;

    // Every other page here, and one range there.
    for (operation, seed) in [(Operation::Write, 2), (Operation::Read, 0)] {
        let pages = a
            .buffer(seed, 600 * PAGE, Access::Local)
            .await
            .into_chunks(PAGE);
        let pages = pages.step_by(2).zip((offered.addr()..).step_by(PAGE));
        let requests = pages.map(|(page, at)| Request::new(operation, page, at));
        let outcomes = link.transfer(requests.collect()).await;
        for (outcome, at) in outcomes.into_iter().zip((0..).step_by(2 * PAGE)) {
            assert_pattern(2, at, outcome.into_result().unwrap().bytes().unwrap());
        }
    }
}
