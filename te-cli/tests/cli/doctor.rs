//! `doctor`, as far as it goes without RDMA devices. `tests/lab.rs` has the rest.

use serde_json::{Value, json};
use te_testkit::{Port, Redis, assert_pattern, gpu, pattern};
use transfer_engine::{Access, Engine, EngineConfig, Protocol};

use crate::kvferry::{command, report, serve};

/// The report of a run that must find something wrong, and those problems.
fn unhealthy(arguments: &str) -> (Value, Vec<String>) {
    let mut doctor = command(&format!("doctor {arguments} --json --timeout 300ms"));
    let output = doctor.output().unwrap();
    assert_eq!(output.status.code(), Some(5), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let problems = findings(&report, "problem");
    (report, problems)
}

fn findings(report: &Value, severity: &str) -> Vec<String> {
    let all = report["findings"].as_array().unwrap().iter();
    all.inspect(|finding| assert_ne!(finding["advice"].as_str().unwrap(), ""))
        .filter(|finding| finding["severity"] == severity)
        .map(|finding| finding["what"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn a_host_alone_is_described_and_told_what_it_lacks() {
    let (report, _) = report(&format!("{}=2 doctor", gpu::COUNT));
    assert_eq!(report["rdma"]["built_in"], cfg!(feature = "rdma"));
    if report["rdma"]["ports"] == json!([]) {
        assert_eq!(report["transports"], json!(["local", "tcp"]));
        let remarks = [findings(&report, "note"), findings(&report, "warning")].concat();
        let says_so = |it: &String| it.contains("no RDMA") || it.contains("no device");
        assert!(remarks.iter().any(says_so), "{report}");
    }
    let places = report["topology"]["places"].as_array().unwrap().iter();
    let gpus = places.filter(|place| place["pci_address"].is_string());
    assert!(gpu::is_real() || gpus.count() == 2, "{report}");
}

#[test]
fn the_pages_of_lent_memory_follow_the_settings() {
    let (report, _) = report("MC_STORE_USE_HUGEPAGE=1 MC_STORE_HUGEPAGE_SIZE=1GB doctor");
    assert_eq!(report["memory"]["lent_page_bytes"], 1 << 30);
    let output = command("MC_STORE_USE_HUGEPAGE=maybe doctor")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(5), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("MC_STORE_USE_HUGEPAGE"));
}

#[test]
fn a_cluster_that_works_has_no_problem_even_under_a_running_nodes_settings() {
    let redis = Redis::with_login("operator", "hunter2");
    let settings = format!(
        "--metadata_server=redis://operator:hunter2@{} --local_server_name=127.0.0.2",
        redis.address()
    );
    let (_master, master) = serve("master -port=0 --metrics_port=0");
    let line = format!("doctor --master {master} {settings} --protocol tcp");
    let warnings = findings(&report(&line).0, "warning");
    assert!(
        warnings.iter().any(|it| it.contains("no donor")),
        "{warnings:?}"
    );

    let _node = serve(&format!(
        "node --master {master} --capacity 1MiB {settings}"
    ));
    let (report, log) = report(&format!("{line} 127.0.0.2"));
    assert_eq!(report["metadata"]["answers"], true);
    assert_eq!(report["master"]["capacity_bytes"], 1 << 20);
    let tcp = &report["peer"]["transports"][0];
    assert!(
        tcp["state"] == "live" && tcp["latency_us"].as_f64() > Some(0.0),
        "{report}"
    );
    assert!(!format!("{report}{log}").contains("hunter2"));
}

#[test]
fn each_thing_that_does_not_answer_is_a_problem_of_its_own() {
    let port = Port::reserve();
    let closed = port.address();
    let (_, problems) = unhealthy(&format!("{closed} --master {closed}"));
    assert!(
        problems[0].contains("cannot reach the master"),
        "{problems:?}"
    );
    assert!(problems[1].contains("cannot open"), "{problems:?}");

    let (_master, master) = serve("master -port=0 --metrics_port=0");
    let (report, problems) = unhealthy(&format!(
        "peer --master {master} --metadata_server redis://{closed}"
    ));
    assert!(
        problems.len() == 1 && problems[0].contains("metadata store"),
        "{problems:?}"
    );
    assert!(report["master"].is_object() && report["peer"].is_null());

    let (_, problems) = unhealthy("--protocol rdma --device_name absent");
    assert!(
        problems.last().unwrap().contains("cannot start"),
        "{problems:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_is_only_read_and_may_offer_no_memory() {
    let mut config = EngineConfig::default();
    config.protocols = Protocol::Tcp.into();
    let peer = Engine::start(config).await.unwrap();
    let text = || {
        let mut doctor = command(&format!("doctor {} --protocol tcp", peer.name()));
        let output = doctor.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(text().contains("tcp: live, with no memory to read"));

    let mut offered = peer.allocate(1000, Access::ReadWrite).await.unwrap();
    let mut bytes = [0; 1000];
    pattern(1, 0, &mut bytes);
    offered.copy_in(0, &bytes).unwrap();
    assert!(text().contains("tcp: live, a read takes"));
    assert_pattern(1, 0, &offered.to_vec().unwrap());
    assert!(peer.take_notifies().is_empty());
}

#[test]
fn a_peer_with_a_secret_is_examined_only_with_it() {
    let secret = "KVFERRY_SECRET=correct-horse-battery-staple";
    let target = "bench --mode=target --threads=1 --batch_size=1 --buffer_size=1MiB --protocol=tcp";
    let (_target, peer) = serve(&format!("{secret} {target}"));
    let (refused, _) = unhealthy(&peer);
    let advice = refused["findings"][0]["advice"].as_str().unwrap();
    assert!(advice.contains("--secret_file"), "{refused}");
    let (admitted, _) = report(&format!("{secret} doctor {peer} --protocol=tcp"));
    assert_eq!(admitted["peer"]["transports"][0]["state"], "live");
}
