use std::{fs, net::TcpStream};

use store_client::Client;
use te_testkit::{Port, Process, Prometheus, TIMEOUT, assert_pattern, eventually, pattern};
use transfer_engine::{Access, Buffer, Engine, EngineConfig};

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
    assert_eq!(report["memory"], "host");
    for field in ["transport", "get_transport", "put_transport"] {
        assert_eq!(report[field], "tcp", "{field}");
    }
}

#[test]
fn each_server_hits_the_same_runs_also_across_its_batches_and_on_a_gpu() {
    let request = |ids| format!("{{\"hash_ids\": {:?}}}\n", Vec::from_iter(ids));
    let trace = trace(&(TRACE.to_owned() + &request(100..400) + &request(100..500)));
    for flags in [
        "--calls vllm",
        "--calls vllm --ranks 4 --gpu 0",
        "--calls sglang --ranks 2",
    ] {
        let path = trace.path().display();
        let (report, _) = report(&format!("replay {path} --capacity 8MiB {flags}"));
        assert_eq!(
            (&report["hit_blocks"], &report["total_blocks"]),
            (&306.into(), &713.into()),
            "{flags}"
        );
    }
}

#[test]
fn ranks_that_cannot_share_a_block_are_refused() {
    for (flags, reason) in [
        ("--ranks 2", "--ranks needs --calls"),
        ("--calls vllm --ranks 3", "a multiple of 3"),
        ("--calls sglang --ranks 2 --block-size 6", "a multiple of 4"),
    ] {
        let log = failure(&format!("replay {flags}"), 2);
        assert!(log.contains(reason), "{log}");
    }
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
    eventually(TIMEOUT, || TcpStream::connect(master).is_err());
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
    eventually(TIMEOUT, || {
        prometheus.query("max(master_key_count)") == Some(6.0)
            && prometheus.query("max(master_allocated_bytes)") == Some(6.0 * 4096.0)
            // The lent memory, and the seals.
            && prometheus.query("sum(te_registration_duration_seconds_count)") == Some(2.0)
    });
    assert!(node.terminate().success());
    eventually(TIMEOUT, || {
        prometheus.query("max(master_total_capacity_bytes)") == Some(0.0)
    });
    assert!(master.terminate().success());
}

const BLOCK: usize = 4096;

/// A master, and a node that holds six objects.
async fn filled_store(node_flags: &str) -> (Process, String, Process, Client) {
    let (master, address) = serve("master -port=0 --metrics_port=0");
    let (node, _) = serve(&format!(
        "node --master {address} --capacity 1MiB {node_flags}"
    ));
    let engine = Engine::start(EngineConfig::default()).await.unwrap();
    let client = Client::connect(engine, &address, Default::default())
        .await
        .unwrap();
    for seed in 0..6 {
        let mut value = block(&client).await;
        pattern(seed, 0, value.bytes_mut().unwrap());
        client.put(seed.to_string(), value).await.result.unwrap();
    }
    (master, address, node, client)
}

async fn block(client: &Client) -> Buffer {
    client
        .engine()
        .allocate(BLOCK, Access::Local)
        .await
        .unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_hands_its_objects_over_on_sigterm_and_the_last_one_logs_their_loss() {
    let (_master, address, mut first, client) = filled_store("").await;
    let (mut second, _) = serve(&format!(
        "node --master {address} --capacity 1MiB --hand-over-timeout 100ms"
    ));
    assert!(first.terminate().success());
    first.wait_for_line("objects lost with their only copy: 0");
    for seed in 0..6 {
        let get = client.get(seed.to_string(), block(&client).await).await;
        get.result.unwrap();
        assert_pattern(seed, 0, get.buffers[0].bytes().unwrap());
    }

    assert!(second.terminate().success());
    second.wait_for_line("objects lost with their only copy: 6");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_signal_cuts_the_handing_over_short() {
    let (mut master, _, mut node, _) = filled_store("--hand-over-timeout 1h").await;
    master.kill();
    node.wait_for_line("lost the master");
    node.ask_to_end();
    node.wait_for_line("handing over");

    assert!(node.terminate().success());
    node.wait_for_line("copies given up: 6");
}
