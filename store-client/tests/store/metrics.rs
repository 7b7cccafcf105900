//! What a store's work adds to the metrics page.

use store_client::{Pin, PutOptions};
use te_testkit::{Process, TIMEOUT, eventually_async};

use crate::cluster::*;

// Metrics belong to the process, so the work is done in one that no other test shares.
te_testkit::role!(work);
fn work(_: &[String]) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let cluster = Cluster::start(master_config(), &[2]).await;
        let mut config = client_config();
        config.hot_cache_bytes = 8 * PAGE;
        let client = &connect(&cluster.address, config).await;
        store(client, 0..3, 1).await;
        for _ in 0..3 {
            client
                .batch_get(&keys(0..3), blank_pages(client, 3).await)
                .await;
        }
        let _open = client
            .batch_get_submit(&keys([1]), blank_pages(client, 1).await)
            .await;
        println!("{}", te_metrics::render().unwrap());
    });
}

#[test]
fn hits_misses_evictions_and_operations_in_flight_are_counted() {
    let mut process = Process::role(work, [""; 0]);
    assert!(process.wait().success());
    let page = process.output();
    for series in [
        "store_hits_total 6",
        "store_hot_cache_hits_total 2",
        "store_misses_total 3",
        "store_bytes_total{operation=\"put\"} 12288",
        "store_operations_in_flight 1",
        "master_evicted_key_count 1",
    ] {
        assert!(
            page.lines().any(|line| line == series),
            "no {series} in {page}"
        );
    }
}

te_testkit::role!(serve);
fn serve(_: &[String]) {
    let shows = async |series: &[&str]| {
        let is_shown = async || {
            let page = te_metrics::render().unwrap();
            series.iter().all(|it| page.lines().any(|line| line == *it))
        };
        eventually_async(TIMEOUT, is_shown).await;
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut cluster = Cluster::start(master_config(), &[2]).await;
        let client = &cluster.client;
        store(client, 0..2, 1).await;
        let soft = PutOptions::default().pin(Pin::Soft(None));
        client
            .batch_put(&["soft"], [blank(client, PAGE).await], &soft)
            .await;
        client
            .batch_put(&["large"], [blank(client, 3 * PAGE).await], &soft)
            .await;
        client.batch_stat(&keys(0..3)).await;
        client.batch_exists(&keys([0])).await;
        client.batch_remove(&keys(0..2), &Default::default()).await;

        let name = &cluster.master.segments()[0].name;
        shows(&[
            &format!("segment_allocated_bytes{{segment=\"{name}\"}} 4096"),
            &format!("segment_total_capacity_bytes{{segment=\"{name}\"}} 8192"),
            "master_active_clients 2",
            "master_soft_pin_key_count 1",
            "master_value_size_bytes_bucket{le=\"4096\"} 3",
            "master_batch_put_end_items_total 2",
            "master_put_start_requests_total 2",
            "master_put_start_failures_total 1",
            "master_batch_get_replica_list_partial_successes_total 1",
            "master_batch_get_replica_list_failed_items_total 2",
            "master_exist_key_requests_total 1",
            "master_exist_key_failures_total 0",
            "master_remove_requests_total 2",
            "master_remove_failures_total 1",
            "master_mount_segment_requests_total 1",
            "master_attempted_evictions_total 2",
            "master_successful_evictions_total 1",
            "master_put_start_alloc_failures_total 1",
        ])
        .await;

        cluster.donors.remove(0).shutdown().await;
        shows(&[
            "master_unmount_segment_requests_total 1",
            "master_total_capacity_bytes 0",
        ])
        .await;
        assert!(!te_metrics::render().unwrap().contains("{segment="));
    });
}

#[test]
fn the_master_counts_its_calls_and_drops_the_series_of_a_departed_segment() {
    let mut process = Process::role(serve, [""; 0]);
    assert!(process.wait().success(), "{}", process.output());
}
