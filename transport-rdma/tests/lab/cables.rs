//! Paths that do not work, and cables that are pulled.
//!
//! The tests that change a cable need the Soft-RoCE guest. On a host's devices they move the same
//! data over cables that are left alone.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use te_testkit::{TIMEOUT, eventually_async, lab};
use transport_core::Access;

use crate::{MIB, config, peer};

/// A change to one of the guest's interfaces, undone on drop.
struct Tampering([&'static str; 2]);

impl Tampering {
    fn new(change: &str, undo: [&'static str; 2]) -> Self {
        ip_link_set(&format!("{} {change}", undo[0]));
        Self(undo)
    }
}

impl Drop for Tampering {
    fn drop(&mut self) {
        ip_link_set(&self.0.join(" "));
    }
}

fn ip_link_set(arguments: &str) {
    if lab::is_guest() {
        let mut ip = Command::new("ip");
        ip.args(["link", "set"]).args(arguments.split(' '));
        assert!(ip.status().unwrap().success());
    }
}

/// The bytes that have crossed a cable of the guest, in both directions.
fn crossed(cable: usize) -> usize {
    let counter = |name| fs::read_to_string(format!("/sys/class/net/a{cable}/statistics/{name}"));
    let parse = |name| counter(name).unwrap().trim().parse::<usize>().unwrap();
    parse("tx_bytes") + parse("rx_bytes")
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn the_default_settings_work_with_every_device() {
    let [a, b] = ["a", "b"].map(|name| peer(name, config(Vec::new())));
    let offered = b.buffer(0, MIB, Access::ReadWrite).await;
    let link = a.link_to(&b);
    for seed in 1..4 {
        a.round_trip(&*link, seed, &offered).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn both_cables_carry_data_when_dead_paths_report_no_error() {
    let mut for_ever = config(lab::side_a());
    for_ever.retry_count = 7;
    let (a, b) = (peer("a", for_ever), peer("b", config(lab::side_b())));
    let offered = b.buffer(0, MIB, Access::ReadWrite).await;
    let link = a.link_to(&b);
    a.round_trip(&*link, 1, &offered).await;

    let before = lab::is_guest().then(|| [0, 1].map(crossed));
    for seed in 2..10 {
        a.round_trip(&*link, seed, &offered).await;
    }
    if let Some(before) = before {
        let [first, second] = [0, 1].map(|cable| crossed(cable) - before[cable]);
        println!("the cables carried {first} and {second} bytes");
        assert!(first.min(second) > (first + second) / 4);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_pulled_cable_fails_no_request_and_is_taken_back() {
    let a = peer("a", config(lab::side_a()));
    let b = peer("b", config(lab::side_b()));
    let offered = b.buffer(0, MIB, Access::ReadWrite).await;
    let link = a.link_to(&b);
    let the_first_cable_carries = async || {
        let before = lab::is_guest().then(|| crossed(0));
        a.round_trip(&*link, 1, &offered).await;
        before.is_none_or(|before| crossed(0) - before > MIB / 4)
    };
    eventually_async(TIMEOUT, &the_first_cable_carries).await;

    let pulled = Tampering::new("down", ["b0", "up"]);
    let mut longest = Duration::ZERO;
    for seed in 2..6 {
        let started = Instant::now();
        a.round_trip(&*link, seed, &offered).await;
        longest = longest.max(started.elapsed());
    }
    println!("the slowest round trip took {longest:?}");
    drop(pulled);
    eventually_async(TIMEOUT, &the_first_cable_carries).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_port_is_followed_from_down_at_start_to_up_and_down_again() {
    let pulled = Tampering::new("down", ["a1", "up"]);
    let mut events_only = config(lab::side_a());
    events_only.keepalive_interval = 10 * TIMEOUT;
    let (a, b) = (peer("a", events_only), peer("b", config(lab::side_b())));
    let last = || a.rails().pop().unwrap();
    assert_eq!(last().outage.is_some(), lab::is_guest());
    let offered = b.buffer(0, MIB, Access::ReadWrite).await;
    let link = a.link_to(&b);
    let carries = async || {
        // The far end of the cable was down too, so at first the peer does not prefer it.
        link.update(b.descriptor().into());
        a.round_trip(&*link, 1, &offered).await;
        last().bytes > 0
    };
    assert!(!(carries().await && lab::is_guest()));

    drop(pulled);
    eventually_async(TIMEOUT, carries).await;
    let _pulled = Tampering::new("down", ["a1", "up"]);
    eventually_async(TIMEOUT, async || last().outage.is_some() == lab::is_guest()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn ports_with_different_mtus_use_the_lower() {
    let _narrowed = Tampering::new("mtu 1500", ["b1", "mtu 4200"]);
    let last = |mut side: Vec<String>| config(side.split_off(side.len() - 1));
    let (a, b) = (
        peer("a", last(lab::side_a())),
        peer("b", last(lab::side_b())),
    );
    for (from, to) in [(&a, &b), (&b, &a)] {
        let offered = to.buffer(0, 100_000, Access::ReadWrite).await;
        from.round_trip(&*from.link_to(to), 1, &offered).await;
    }
}
