//! What Prometheus learns from a live node.

use std::time::Instant;

use te_testkit::{Port, Prometheus, TIMEOUT, eventually};

use crate::{
    common::{Offer, Order, Target, UNTOUCHED},
    tcp,
};

#[tokio::test(flavor = "multi_thread")]
async fn prometheus_scrapes_transfers_and_registrations() {
    let (rig, port) = (tcp(), Port::reserve());
    let (initiator, source, _) = rig.connect().await;
    // Metrics belong to a process, so the node that is measured has its own.
    let mut node = Target::start(&rig.far);
    node.order(Order::ServeMetrics(port.number()));
    let pages = [1, 2, 3, 20].map(|page| initiator.addr(page));
    node.order(Order::Read(source.name.clone(), pages.to_vec()));
    let timed = [
        ("register", Order::Register(19..20, Offer::ReadWrite)),
        ("unregister", Order::Unregister(19..20, UNTOUCHED)),
    ]
    .map(|(operation, order)| {
        let started = Instant::now();
        node.order(order);
        (operation, started.elapsed().as_secs_f64())
    });

    let prometheus = Prometheus::scraping(&[port.address()]);
    eventually(TIMEOUT, || prometheus.query("up") == Some(1.0));
    let reads = |name| prometheus.query(&format!(r#"{name}{{transport="tcp",operation="read"}}"#));
    assert_eq!(
        reads("te_transfer_bytes_total"),
        Some(3.0 * rig.far.page as f64)
    );
    assert_eq!(reads("te_transfer_requests_total"), Some(4.0));
    assert_eq!(reads("te_transfer_errors_total"), Some(1.0));
    assert_eq!(reads("te_transfer_batch_duration_seconds_count"), Some(1.0));
    assert_eq!(prometheus.query("te_total_queue_pairs"), Some(0.0));

    for ((operation, most), calls) in timed.into_iter().zip([2.0, 1.0]) {
        let query = |name| prometheus.query(&format!(r#"{name}{{operation="{operation}"}}"#));
        let latest = query("te_registration_latency_seconds").unwrap();
        assert!(
            0.0 < latest && latest < most,
            "{operation} took {latest} s of {most}"
        );
        assert_eq!(query("te_registration_duration_seconds_count"), Some(calls));
    }
}
