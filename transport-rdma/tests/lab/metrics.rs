//! The gauges, against the kernel and the clock.

use std::time::Instant;

use te_testkit::{TIMEOUT, eventually_async, lab};
use transport_core::{Access, Buffer, Transport};

use crate::{MIB, config, peer};

fn gauge(series: &str) -> f64 {
    let page = te_metrics::render().unwrap();
    let value = page.lines().find_map(|line| line.strip_prefix(series));
    value.expect(&page).trim().parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn the_queue_pair_gauge_follows_the_kernel() {
    let first = |mut side: Vec<String>| config(side.drain(..1).collect());
    let (a, b) = (
        peer("a", first(lab::side_a())),
        peer("b", first(lab::side_b())),
    );
    let offered = b.buffer(0, 4096, Access::ReadWrite).await;
    let all_count = async |expected: usize| {
        let own = || a.queue_pairs() + b.queue_pairs();
        eventually_async(TIMEOUT, async || own() == expected).await;
        assert_eq!(lab::queue_pairs(), expected);
        assert_eq!(gauge("te_total_queue_pairs"), expected as f64);
    };

    all_count(0).await;
    let mut links = Vec::new();
    for seed in 1..=3 {
        let link = a.link_to(&b);
        a.round_trip(&*link, seed, &offered).await;
        links.push(link);
        all_count(2 * links.len()).await;
    }
    links.truncate(1);
    all_count(2).await;
    a.shutdown().await;
    all_count(0).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn the_latency_gauge_agrees_with_a_timed_registration() {
    let node = peer("a", config(lab::side_a()));
    let buffer = Buffer::allocate(128 * MIB, Access::ReadWrite).unwrap();
    let regions = [buffer.region().clone()];
    let latest = |operation| {
        gauge(&format!(
            "te_registration_latency_seconds{{operation=\"{operation}\"}}"
        ))
    };

    let started = Instant::now();
    node.register(&regions).await.unwrap();
    let timed = started.elapsed().as_secs_f64();
    let reported = latest("register");
    println!("timed {timed} s, reported {reported} s");
    assert!((0.8 * timed..=timed).contains(&reported));

    let started = Instant::now();
    node.unregister(&regions).await.unwrap();
    let timed = started.elapsed().as_secs_f64();
    assert!((f64::MIN_POSITIVE..=timed).contains(&latest("unregister")));
}
