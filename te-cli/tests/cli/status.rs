//! What `kvferry status` and the status page show of a store.

use serde_json::{Value, json};
use store_client::Client;
use store_donor::Donor;
use te_testkit::{Browser, Port, Process, Redis, TIMEOUT, eventually, eventually_async};
use transfer_engine::{Access, Engine, EngineConfig};

use crate::{
    failure,
    kvferry::{command, report, serve},
    master::{ask, ask_json},
};

const MARKUP: &str = "\"><script>document.title='run'</script><img src=x>&amp;";

/// A master, and in this process one engine that is both its donor and its client.
struct Store {
    master: Process,
    address: String,
    admin: Port,
    client: Client,
    _donor: Donor,
}

impl Store {
    /// Leaves 4 KiB under `key`, after one exists that missed and two gets of which one hit.
    async fn start(name: &str, tenant: &str, key: &str) -> Self {
        let admin = Port::reserve();
        let (master, address) = serve(&format!("master -port=0 -metrics_port={}", admin.number()));
        let mut config = EngineConfig::default();
        config.name = Some(name.to_owned());
        config.metadata = "memory://status".parse().unwrap();
        let engine = Engine::start(config).await.unwrap();
        let donor = Donor::start(engine.clone(), &address, store_donor::Config::new(1 << 20));
        let donor = donor.await.unwrap();
        let value = engine.allocate(4096, Access::Local).await.unwrap();
        let mut config = store_client::Config::default();
        config.tenant = tenant.parse().unwrap();
        let client = Client::connect(engine, &address, config).await.unwrap();

        assert!(!client.exists(key).await.unwrap());
        let put = client.put(key, value).await;
        let hit = client.get(key, put.buffers).await;
        hit.result.unwrap();
        client.get("absent", hit.buffers).await.result.unwrap_err();
        eventually_async(TIMEOUT, async || {
            client.report().await.unwrap().clients.len() == 1
        })
        .await;
        Self {
            master,
            address,
            admin,
            client,
            _donor: donor,
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn status_counts_what_was_served_and_keeps_a_name_from_driving_the_terminal() {
    let name = "red\x1b[31m\n\u{9b}2J";
    let store = Store::start(name, "", "key").await;
    let line = format!("status --master {}", store.address);
    let (status, _) = report(&line);
    let address = store.client.engine().address().to_string();
    let donor = json!({
        "name": name,
        "address": address,
        "used_bytes": 4096,
        "capacity_bytes": 1 << 20,
        "disk_used_bytes": 0,
        "disk_capacity_bytes": 0,
    });
    let client = json!({"name": name, "queue_pairs": 0, "metrics_address": null, "is_donor": true});
    for (pointer, expected) in [
        ("/master", json!(store.address)),
        ("/keys", json!(1)),
        ("/donors", json!([donor])),
        ("/clients", json!([client])),
        ("/total/exists_hit_rate", json!(0.0)),
        ("/total/get_hit_rate", json!(0.5)),
        ("/tenants/0/name", json!("default")),
        ("/tenants/0/charged_bytes", json!(4096)),
        ("/total/get_bytes", json!(4096)),
        ("/total/put_bytes", json!(4096)),
    ] {
        assert_eq!(status.pointer(pointer), Some(&expected), "{pointer}");
    }

    let text = String::from_utf8(command(&line).output().unwrap().stdout).unwrap();
    assert!(text.contains("4.0 KiB of 1.0 MiB (0.4%)"), "{text}");
    assert!(text.contains("exists 0.0% of 1, get 50.0% of 2"), "{text}");
    assert!(text.contains(r"red\x1b[31m\x0a\xc2\x9b2J"), "{text}");
    assert!(text.chars().all(|it| it == '\n' || !it.is_control()));
}

#[test]
fn the_exit_status_tells_an_absent_master_from_an_empty_store_and_a_watch_outlasts_both() {
    let port = Port::reserve();
    let status = format!("status --master {}", port.address());
    let absent = failure(&format!("{status} --timeout 100ms"), 1);
    assert!(absent.contains("cannot reach the master"), "{absent}");
    assert!(failure(&format!("{status} --watch --interval 0"), 2).contains("100ms"));

    let start = format!(
        "master -port={} -metrics_port=0 -recovery_wait=0",
        port.number()
    );
    let (mut master, _) = serve(&start);
    assert!(failure(&status, 3).contains("no donor"));

    let watch = format!("{status} --watch --interval 100ms --timeout 1s --json");
    let mut watch = Process::spawn(command(&watch));
    watch.wait_for_line("\"capacity_bytes\":0");
    master.kill();
    watch.wait_for_line("{\"error\":");
    let _master = serve(&start);
    let _node = serve(&format!("node --master {} --capacity 1MiB", port.address()));
    let line = watch.wait_for_line("\"capacity_bytes\":1048576");
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["keys"], 0);
    assert!(watch.terminate().success());
}

#[tokio::test(flavor = "multi_thread")]
async fn in_a_browser_a_key_a_tenant_and_a_segment_made_of_markup_stay_text() {
    let [name, tenant, key] = ["segment", "tenant", "key"].map(|it| format!("{it}{MARKUP}"));
    let mut store = Store::start(&name, &tenant, &key).await;
    let mut browser = Browser::open(&format!("http://{}/", store.admin.address()));
    let cells = browser.evaluate("[...document.querySelectorAll('td')].map(it => it.textContent)");
    let cells = cells.as_array().unwrap();
    assert_eq!(cells.iter().filter(|&cell| *cell == name).count(), 2);
    assert!(cells.contains(&json!(tenant)), "{cells:?}");
    assert!(cells.contains(&json!("1 held, 0 evicted")), "{cells:?}");

    browser.submit("#key", &key);
    let finding = browser.evaluate("finding.textContent");
    assert_eq!(finding, format!("{key} has no value"));
    browser.submit("#tenant", "_reserved");
    let finding = browser.evaluate("finding.textContent").to_string();
    assert!(finding.contains("no such tenant"), "{finding}");
    browser.submit("#tenant", &tenant);
    let found = format!("{key} of {tenant} has a value of 4.0 KiB on {name}");
    let inject = "document.body.append(Object.assign(document.createElement('script'), \
        {text: 'document.title = 1'})), document.title";
    for (expression, expected) in [
        ("finding.textContent", json!(found)),
        ("key.value", json!(key)),
        ("tenant.value", json!(tenant)),
        (
            "document.querySelectorAll('figure > .plot, .bars').length >= 3",
            json!(true),
        ),
        ("document.querySelectorAll('script, img').length", json!(0)),
        ("performance.getEntriesByType('resource').length", json!(0)),
        // The policy lets the page's own style through, and no script.
        ("getComputedStyle(key.form).display", json!("flex")),
        (inject, json!("kvferry master")),
    ] {
        assert_eq!(browser.evaluate(expression), expected, "{expression}");
    }
    let (_, page) = ask(&store.admin, "GET /?key=k&tenant=a%E2%80%AEb");
    assert!(page.contains(r"<code>a\xe2\x80\xaeb</code>"), "{page}");
    assert!(store.master.terminate().success());
}

#[test]
fn status_names_the_elected_leader_and_a_standby_points_to_it() {
    let (redis, ports) = (Redis::start(), [Port::reserve(), Port::reserve()]);
    let start = |admin: &Port| {
        let (election, admin) = (redis.url(), admin.number());
        serve(&format!(
            "master -port=0 -metrics_port={admin} --election {election}"
        ))
    };
    let (_leader, address) = start(&ports[0]);
    let _node = serve(&format!(
        "node --master {} --capacity 1MiB --metrics_port 0",
        redis.url()
    ));
    let _standby = start(&ports[1]);
    assert_eq!(
        report(&format!("status --master {}", redis.url())).0["master"],
        address
    );
    assert!(ask(&ports[1], "GET /").1.contains("is a standby"));

    let targets = |admin: &Port| {
        let groups = ask_json(admin, "GET /service_discovery");
        assert_eq!(groups[0]["targets"], json!([admin.address()]));
        groups[1]["targets"].as_array().unwrap().len()
    };
    eventually(TIMEOUT, || targets(&ports[0]) == 1);
    assert_eq!(targets(&ports[1]), 0);
}
