//! The master's hit rate and causes of misses, against what really happened.

use serde_json::Value;
use store_client::{Client, PutOptions};
use te_testkit::{Port, TIMEOUT, eventually, eventually_async};
use transfer_engine::{Access, Engine, EngineConfig};

use crate::{
    kvferry::{report, serve},
    master::ask,
};

fn assert_master_agrees_with_replay(flags: &str) {
    let (run, _) = report(&format!("replay --requests 1200 --capacity 8MiB {flags}"));
    let rate = |of: &Value| of["hit_rate"].as_f64().unwrap();
    assert!((rate(&run["master"]) - rate(&run)).abs() <= 0.03, "{run}");
    assert!(
        run["master"]["missed"]["evicted"].as_u64() > Some(0),
        "{run}"
    );
    assert_eq!(run["master"]["missed"]["lost"], 0, "{run}");
    assert_eq!(
        run["master"]["capacity_curve"][2]["capacity_bytes"],
        16 << 20,
        "{run}"
    );
}

#[test]
fn the_master_knows_the_hit_rate_of_plain_calls() {
    assert_master_agrees_with_replay("--calls plain");
}

#[test]
fn the_master_knows_the_hit_rate_of_vllm() {
    assert_master_agrees_with_replay("--calls vllm --ranks 2");
}

#[test]
fn the_master_knows_the_hit_rate_of_sglang() {
    assert_master_agrees_with_replay("--calls sglang --ranks 2");
}

/// Asks for a prompt of which nothing is stored, and then saves it.
async fn compute(client: &Client, keys: &[String]) {
    assert_eq!(client.leading_hits(keys).await.unwrap(), 0);
    let values = client.engine().allocate(4096 * keys.len(), Access::Local);
    let values = values.await.unwrap().into_chunks(4096);
    for put in client.batch_put(keys, values, &PutOptions::default()).await {
        put.result.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_blocks_of_a_killed_donor_count_as_lost_in_status_and_in_the_metrics() {
    let admin = Port::reserve();
    let (_master, address) = serve(&format!("master -port=0 -metrics_port={}", admin.number()));
    let node = format!("node --master {address} --capacity 1MiB");
    let (mut doomed, _) = serve(&node);
    let engine = Engine::start(EngineConfig::default()).await.unwrap();
    let mut config = store_client::Config::default();
    config.tenant = "team".parse().unwrap();
    let client = Client::connect(engine, &address, config).await.unwrap();
    let keys = Vec::from_iter((0..20).map(|block| format!("block-{block}")));
    compute(&client, &keys).await;

    let _survivor = serve(&node);
    doomed.kill();
    eventually_async(TIMEOUT, async || client.usage().await.unwrap().donors == 1).await;
    compute(&client, &keys).await;

    let (status, _) = report(&format!("status --master {address}"));
    for blocks in [&status["total"]["blocks"], &status["tenants"][0]["blocks"]] {
        let missed = &blocks["missed"];
        let counts = [&blocks["needed"], &missed["never_stored"], &missed["lost"]];
        assert_eq!(counts, [40, 20, 20], "{status}");
    }
    let series = [
        r#"master_blocks_missed_total{cause="lost"} 20"#,
        r#"master_tenant_blocks_missed_total{tenant_id="team",cause="lost"} 20"#,
        r#"mooncake_tenant_quota_charged_bytes{tenant_id="team"} 81920"#,
        "master_blocks_served_total 0",
    ];
    eventually(TIMEOUT, || {
        let (_, page) = ask(&admin, "GET /metrics");
        series.iter().all(|it| page.lines().any(|line| line == *it))
    });
}
