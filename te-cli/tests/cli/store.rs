use std::{fs, net::TcpStream};

use te_testkit::{PATIENCE, Port, Process, Prometheus, eventually};

use crate::{
    failure,
    kvferry::{command, report, serve},
};

fn trace(text: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

/// The leading runs that were seen before have 0, 2, 0 and 4 blocks.
const TRACE: &str = r#"{"hash_ids": [1, 2, 3]}
{"hash_ids": [1, 2, 4, 5]}
{"hash_ids": [6, 2]}
{"hash_ids": [1, 2, 4, 5]}
"#;

#[test]
fn a_replay_hits_exactly_the_leading_runs() {
    let trace = trace(TRACE);
    let (report, _) = report(&format!(
        "replay {} --capacity 1MiB --protocol tcp",
        trace.path().display()
    ));
    assert_eq!(
        (&report["hit_blocks"], &report["total_blocks"]),
        (&6.into(), &13.into())
    );
    assert_eq!(report["transport"], "tcp");
}

#[test]
fn a_store_that_reuses_its_space_all_the_time_returns_right_bytes() {
    let replay = |capacity| {
        let line = format!("replay --requests 1500 --concurrency 16 --capacity {capacity}");
        let (report, _) = report(&line);
        assert_eq!(report["refused_blocks"], 0);
        report["hit_blocks"].as_u64().unwrap()
    };
    let (tight, roomy) = (replay("8MiB"), replay("256MiB"));
    assert!(0 < tight && tight < roomy, "{tight} and {roomy} hits");
}

#[test]
fn a_bad_line_is_refused_by_its_number() {
    let trace = trace(&format!("{TRACE}\n{{\"hash_ids\": \"7\"}}\n"));
    let log = failure(&format!("replay {}", trace.path().display()), 1);
    assert!(log.contains("line 6: `hash_ids` is not a list"), "{log}");
}

#[test]
fn a_killed_replay_leaves_no_process_behind() {
    let mut replay = Process::spawn(command("replay --requests 1000000 --capacity 8MiB"));
    let line = replay.wait_for_line("its master at ");
    let master = line
        .split_whitespace()
        .find(|word| word.starts_with("127."))
        .unwrap();
    replay.kill();
    eventually(PATIENCE, || TcpStream::connect(master).is_err());
}

#[test]
fn prometheus_sees_a_master_and_a_node_that_served_a_replay() {
    let ports = [Port::reserve(), Port::reserve()];
    let [master_port, node_port] = ports.each_ref().map(Port::number);
    let (mut master, address) = serve(&format!("master -port=0 --metrics_port={master_port}"));
    let (mut node, _) = serve(&format!(
        "node --master {address} --capacity 1MiB --metrics-port {node_port}"
    ));
    let trace = trace(TRACE);
    let (report, _) = report(&format!(
        "replay {} --master {address}",
        trace.path().display()
    ));
    assert_eq!(report["hit_blocks"], 6);

    let prometheus = Prometheus::scraping(&ports.each_ref().map(Port::address));
    eventually(PATIENCE, || {
        prometheus.query("max(master_key_count)") == Some(6.0)
            && prometheus.query("max(master_allocated_bytes)") == Some(6.0 * 4096.0)
            && prometheus.query("sum(te_registration_duration_seconds_count)") == Some(1.0)
    });
    assert!(node.terminate().success());
    eventually(PATIENCE, || {
        prometheus.query("max(master_total_capacity_bytes)") == Some(0.0)
    });
    assert!(master.terminate().success());
}
