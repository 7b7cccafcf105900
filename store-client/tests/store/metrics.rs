//! What a store's work adds to the metrics page.

use te_testkit::Process;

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
