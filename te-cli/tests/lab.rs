//! The command over real verbs.

#![cfg(feature = "rdma")]

#[path = "cli/kvferry.rs"]
mod kvferry;

use kvferry::{report, serve};
use te_testkit::lab;

const SMALL: &str = "--threads=1 --batch_size=8 --block_size=70001 --buffer_size=1MiB";

#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn auto_takes_rdma_and_the_bytes_verify() {
    let (ours, theirs) = (&lab::side_a()[0], &lab::side_b()[0]);
    let (_target, address) = serve(&format!(
        "bench --mode=target {SMALL} --device_name={theirs}"
    ));
    for operation in ["read", "write"] {
        let (report, _) = report(&format!(
            "bench {SMALL} --device_name={ours} --segment_id={address} \
             --operation={operation} --duration=300ms --verify"
        ));
        assert_eq!(report["transport"], "rdma");
    }
}

#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn a_replay_with_evictions_runs_over_rdma() {
    let (report, _) =
        report("replay --requests 100 --capacity 2MiB --concurrency 4 --protocol rdma");
    assert_eq!(report["transport"], "rdma");
    assert!(report["hit_blocks"].as_u64() > Some(0));
}
