//! The files in `deploy/monitoring`, under a real Prometheus.

use std::{fs, net::TcpListener, path::Path, time::Duration};

use serde_json::Value;
use store_client::{Buffers, Client};
use te_testkit::{Port, Process, Prometheus, TIMEOUT, eventually};
use tokio::time::MissedTickBehavior;
use transfer_engine::{Access, Engine, EngineConfig};

use crate::{
    failure,
    kvferry::serve,
    master::{ask, ask_json},
};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/monitoring");
const RDMA_METRICS: &str = include_str!("../../../te-metrics/src/rdma.rs");
const POLICY: &str = "version: 1\ntenants:\n  - name: default\n    quota: 1MB\n";

fn shipped(name: &str) -> String {
    fs::read_to_string(Path::new(FOLDER).join(name)).unwrap()
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&shipped("dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| target["expr"].as_str().unwrap());
    let fill = |query: &str| {
        query
            .replace("$job", "kvferry")
            .replace("$__rate_interval", "1m")
    };
    queries.map(fill).collect()
}

fn metrics_in(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    words.filter(|word| {
        ["te_", "master_", "store_", "mooncake_"]
            .iter()
            .any(|it| word.starts_with(it))
    })
}

fn is_rdma_metric(name: &str) -> bool {
    RDMA_METRICS.contains(&format!("\"{name}\""))
}

#[test]
fn promtool_accepts_the_scrape_config_and_the_alerts_fire_when_they_should() {
    let folder = Path::new(FOLDER);
    let checked = Prometheus::tool(folder, &["check", "config", "prometheus.yml"]);
    assert!(checked.contains("rules found"), "{checked}");
    Prometheus::tool(folder, &["test", "rules", "alerts.test.yml"]);
}

// Puts and gets for ever, with an exporter that starts after the client.
te_testkit::role!(busy_client);
fn busy_client(args: &[String]) {
    const BATCH: usize = 8;
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let engine = Engine::start(EngineConfig::default()).await.unwrap();
        let memory = engine.allocate(BATCH * 4096, Access::Local).await.unwrap();
        let mut pages = Vec::from_iter(memory.into_chunks(4096).map(Buffers::from));
        let client = Client::connect(engine, &args[0], Default::default())
            .await
            .unwrap();
        let _exporter = te_metrics::serve(([127, 0, 0, 1], 0)).unwrap();
        let mut pace = tokio::time::interval(Duration::from_millis(20));
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for first in (0..usize::MAX).step_by(BATCH) {
            let keys = Vec::from_iter((first..first + BATCH).map(usize::to_be_bytes));
            let puts = client.batch_put(&keys, pages, &Default::default()).await;
            pages = puts.into_iter().map(|it| it.buffers).collect();
            let gets = client.batch_get(&keys, pages).await;
            pages = gets.into_iter().map(|it| it.buffers).collect();
            // The master makes no estimate before it has seen some thousand blocks.
            if first > 4096 {
                pace.tick().await;
            }
        }
    });
}

#[test]
fn one_scrape_job_finds_a_live_cluster_and_fills_the_dashboard() {
    let admin = Port::reserve();
    let config = shipped("prometheus.yml").replace("15s", "500ms");
    let config = config.replace("127.0.0.1:9003", &admin.address().to_string());
    let policy = tempfile::NamedTempFile::new().unwrap();
    fs::write(&policy, POLICY).unwrap();
    let (_master, address) = serve(&format!(
        "master -port=0 -metrics_port={} -default_kv_lease_ttl=0 -enable_multi_tenants \
         -tenant_quota_connector_uri={}",
        admin.number(),
        policy.path().display()
    ));
    let disk = tempfile::tempdir().unwrap();
    let _node = serve(&format!(
        "node --master {address} --capacity 64KiB --metrics_port 0 --disk-dir {} --disk-capacity 64KiB",
        disk.path().display()
    ));
    let _client = Process::role(busy_client, [&address]);
    let prometheus = Prometheus::configured(&config, &[&Path::new(FOLDER).join("alerts.yml")]);
    for role in ["master", "node", "client"] {
        let up = format!("up{{role='{role}'}}");
        eventually(TIMEOUT, || prometheus.query(&up) == Some(1.0));
    }

    for query in dashboard_queries() {
        println!("{query}");
        // NaN is not above anything, and would leave a panel empty.
        let has_data = || {
            prometheus
                .query(&format!("count(({query}) >= 0)"))
                .is_some()
        };
        eventually(TIMEOUT, || {
            has_data() || metrics_in(&query).any(is_rdma_metric)
        });
    }
    for name in metrics_in(&shipped("alerts.yml")).filter(|name| !is_rdma_metric(name)) {
        assert!(
            prometheus.query(&format!("count({name})")).is_some(),
            "no {name}"
        );
    }
}

#[test]
fn a_killed_node_leaves_service_discovery_and_takes_its_series_along() {
    let (admin, metrics) = (Port::reserve(), Port::reserve());
    let (_master, address) = serve(&format!("master -port=0 -metrics_port={}", admin.number()));
    let (mut node, name) = serve(&format!(
        "node --master {address} --capacity 1MiB --local_server_name 127.0.0.2 --metrics_port {}",
        metrics.number()
    ));
    let target = format!("127.0.0.2:{}", metrics.number());
    let nodes = || ask_json(&admin, "GET /service_discovery")[1]["targets"].take();
    let series = || {
        ask(&admin, "GET /metrics")
            .1
            .matches(&format!("\"{name}\""))
            .count()
    };
    eventually(TIMEOUT, || nodes()[0] == target && series() == 3);
    node.kill();
    eventually(TIMEOUT, || nodes()[0].is_null() && series() == 0);
}

#[test]
fn a_taken_metrics_port_stops_a_master_or_a_node_at_its_start() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    let (_master, master) = serve("master -port=0 --metrics_port=0");
    for command in ["master -port=0", &format!("node --master {master}")] {
        let log = failure(&format!("{command} --metrics_port {port}"), 1);
        for words in ["cannot serve metrics", &port.to_string(), "already in use"] {
            assert!(log.contains(words), "{log}");
        }
        assert!(!log.contains("listening on"), "{log}");
    }
}
