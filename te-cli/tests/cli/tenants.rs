//! Tenants in the commands and the admin routes, and their quotas.

use std::{
    fmt::Display,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    thread,
};

use serde_json::{Value, json};
use te_testkit::{Redis, TIMEOUT, eventually};
use tempfile::TempDir;

use crate::{
    failure,
    kvferry::{command, report},
    master::{ask, ask_json, send},
    pool::{MIB, Master},
};

const QUOTAS: &str = "/api/v1/tenant_quotas";
const POLICY: &str = "\u{feff}# Ours\r\nversion: 1\r\n\r\ntenants:\r\n  - name: red\r\n    \
                      quota: 4mb\r\n  - name: blue\r\n    quota: 8 MB\r\n";

struct PolicyFile {
    path: PathBuf,
    folder: TempDir,
}

impl PolicyFile {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("quotas.yaml");
        fs::write(&path, POLICY).unwrap();
        Self { path, folder }
    }

    fn flags(&self) -> String {
        format!(
            "--default_kv_lease_ttl=0 --enable_multi_tenants --tenant_quota_connector_uri={}",
            self.path.display()
        )
    }
}

impl Master {
    fn quota_route(&self, method: &str, tenant: &str, body: &str) -> (u16, Value) {
        let request = format!("{method} {QUOTAS}?tenant_id={tenant}");
        let (status, reply) = send(&self.admin, &request, body);
        (status, serde_json::from_str(&reply).unwrap())
    }

    /// The status and Mooncake's code.
    fn refusal(&self, method: &str, tenant: &str, body: &str) -> (u16, i64) {
        let (status, reply) = self.quota_route(method, tenant, body);
        assert_eq!(reply["success"], false, "{reply}");
        (status, reply["error_code"].as_i64().unwrap())
    }

    fn set_quota(&self, tenant: &str, bytes: usize) {
        let (status, reply) = self.quota_route("PUT", tenant, &quota(bytes));
        assert_eq!(status, 200, "{reply}");
        assert_eq!(reply["data"]["requested_quota_bytes"], bytes);
    }

    /// Each listed tenant's requested bytes.
    fn quotas(&self) -> Value {
        let reply = ask_json(&self.admin, &format!("GET {QUOTAS}"));
        let entry = |it: &Value| {
            let name = it["tenant_id"].as_str().unwrap();
            (name.to_owned(), it["requested_quota_bytes"].clone())
        };
        reply["data"]
            .as_array()
            .unwrap()
            .iter()
            .map(entry)
            .collect()
    }

    fn wait_for_log(&self, words: &str) {
        eventually(TIMEOUT, || self.process.output().contains(words));
    }
}

fn quota(bytes: impl Display) -> String {
    format!("{{\"requested_quota_bytes\": {bytes}}}")
}

#[test]
fn commands_use_the_tenant_of_their_flag_variable_or_file() {
    let (master, folder) = (Master::start(""), TempDir::new().unwrap());
    let _node = master.node("--capacity=1MiB");
    let at = format!("--master={}", master.address);
    let file = |name, text| {
        let path = folder.path().join(name);
        fs::write(&path, text).unwrap();
        path.display().to_string()
    };
    let printed = |line: String| command(&line).output().unwrap().stdout;
    report(&format!("put {at} --tenant=red k {}", file("a", "of red")));
    report(&format!(
        "KVFERRY_TENANT=blue put {at} k {}",
        file("b", "of blue")
    ));

    failure(&format!("get {at} k -"), 3);
    assert_eq!(printed(format!("ls {at}")), b"");
    assert_eq!(printed(format!("get {at} --tenant=blue k -")), b"of blue");
    let removal = report(&format!("rm {at} --tenant=blue --force --matching=^")).0;
    assert_eq!(removal["removed"], 1);
    let red = format!("{at} --config={}", file("c", "tenant = 'red'"));
    assert_eq!(printed(format!("ls {red}")), b"k\n");
    assert_eq!(printed(format!("get {red} k -")), b"of red");
    assert!(failure("ls --tenant=_own", 2).contains("does not start with `_`"));
}

#[tokio::test(flavor = "multi_thread")]
async fn admin_routes_name_and_remove_one_tenant_s_keys() {
    let master = Master::start("");
    let (_node, admin) = (master.node("--capacity=8MiB"), &master.admin);
    for (tenant, keys) in [("", 0..1), ("r&d", 1..2), ("blue", 1..3)] {
        master.user(tenant).await.put(keys).await;
    }
    for (query, keys) in [
        ("", "0\n"),
        ("tenant_id=", "0\n"),
        ("tenant_id=r%26d", "1\n"),
        ("tenant_id=green", ""),
    ] {
        assert_eq!(ask(admin, &format!("GET /get_all_keys?{query}")).1, keys);
    }
    assert_eq!(ask(admin, "GET /query_key?key=1").0, 404);
    assert_eq!(ask(admin, "GET /query_key?key=1&tenant_id=blue").0, 200);
    let found = &ask_json(admin, "GET /batch_query_keys?keys=0,2&tenant_id=blue")["data"];
    assert_eq!([&found["0"]["ok"], &found["2"]["ok"]], [false, true]);

    for query in ["tenant_id=_own", "tenant_id=blue&tenant_id=green"] {
        assert_eq!(
            ask(admin, &format!("POST /api/v1/remove_all?{query}")).0,
            400
        );
    }
    for (query, count) in [("tenant_id=blue", 2), ("", 1)] {
        let removal = ask_json(
            admin,
            &format!("POST /api/v1/remove_all?force=true&{query}"),
        );
        assert_eq!(removal["removed_count"], count);
    }
    assert_eq!(master.user("r&d").await.hits(0..3).await, [1]);
    for method in ["GET", "PUT", "DELETE"] {
        assert_eq!(master.refusal(method, "blue", &quota(1)), (409, -1011));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_policy_bounds_each_tenant_and_the_routes_change_it() {
    let policy = PolicyFile::new();
    let master = Master::start(&policy.flags());
    let _node = master.node("--capacity=16MiB");
    let (red, blue) = (master.user("red").await, master.user("blue").await);
    assert_eq!(blue.put(0..6).await.len(), 6);
    assert_eq!(red.put(0..30).await.len(), 30);
    assert_eq!(red.hits(0..30).await.len(), 4);
    assert_eq!(blue.hits(0..6).await.len(), 6);
    let account = json!({
        "tenant_id": "blue",
        "requested_quota_bytes": 8 * MIB,
        "effective_quota_bytes": 8 * MIB,
        "charged_bytes": 6 * MIB,
        "admission_closed": false,
        "over_quota": false,
        "has_explicit_policy": true,
    });
    let expected = (200, json!({"success": true, "data": account}));
    assert_eq!(master.quota_route("GET", "blue", ""), expected);

    let user = master.user("").await;
    assert!(user.put(0..1).await.is_empty());
    master.set_quota("default", MIB);
    assert_eq!(user.put(0..1).await, [0]);
    assert_eq!(master.refusal("DELETE", "default", ""), (409, -1702));
    user.0.remove("0").await.unwrap();
    assert_eq!(master.quota_route("DELETE", "default", "").0, 200);
    assert!(user.put(0..1).await.is_empty());
}

#[test]
fn a_change_is_saved_through_a_link_and_outlasts_the_master() {
    let policy = PolicyFile::new();
    let target = policy.folder.path().join("target");
    fs::rename(&policy.path, &target).unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&target, &policy.path).unwrap();
    let mut master = Master::start(&policy.flags());
    thread::scope(|threads| {
        for (tenant, bytes) in [("red", 7), ("007", 1536), ("a%3A%20%22b", 1)] {
            let master = &master;
            threads.spawn(move || master.set_quota(tenant, bytes));
        }
    });
    let removed = |master: &Master| master.quota_route("DELETE", "blue", "").1["data"].take();
    assert_eq!(removed(&master)["requested_quota_bytes"], 8 * MIB);
    master.process.kill();

    let master = Master::start(&policy.flags());
    assert_eq!(master.quotas(), json!({"red": 7, "007": 1536, "a: \"b": 1}));
    assert_eq!(removed(&master), Value::Null);
    assert!(policy.path.is_symlink());
    assert_eq!(
        target.metadata().unwrap().permissions().mode() & 0o777,
        0o640
    );
}

#[test]
fn a_bad_request_or_a_broken_file_changes_no_quota() {
    let policy = PolicyFile::new();
    let master = Master::start(&policy.flags());
    for body in [
        quota(0),
        quota(-1),
        quota(1.5),
        quota(u64::MAX),
        "{}".into(),
    ] {
        assert_eq!(master.refusal("PUT", "red", &body), (400, -600));
    }
    for tenant in ["", "_own", "a%0Ab"] {
        assert_eq!(master.refusal("PUT", tenant, &quota(1)), (400, -600));
    }
    assert_eq!(ask(&master.admin, &format!("DELETE {QUOTAS}")).0, 400);
    assert_eq!(master.refusal("GET", "green", ""), (404, -704));
    assert_eq!(fs::read_to_string(&policy.path).unwrap(), POLICY);

    fs::write(&policy.path, POLICY.replace("4mb", "lots")).unwrap();
    master.wait_for_log("line 6: the quota \"lots\"");
    assert_eq!(master.refusal("PUT", "red", &quota(1)), (500, -1503));
    assert_eq!(master.quotas(), json!({"red": 4 * MIB, "blue": 8 * MIB}));

    fs::write(&policy.path, POLICY.replace("4mb", "2MB")).unwrap();
    master.wait_for_log("the quotas have changed");
    assert_eq!(master.quotas()["red"], 2 * MIB);
}

#[test]
fn quotas_that_could_not_be_kept_stop_the_start() {
    let policy = PolicyFile::new();
    let uri = format!("--tenant_quota_connector_uri={}", policy.path.display());
    for (flags, code, cause) in [
        ("--enable_multi_tenants", 1, "needs the quotas' policy"),
        (&uri, 1, "without --enable_multi_tenants"),
        (
            "--tenant_quota_connector_type=etcd",
            1,
            "without --enable_multi_tenants",
        ),
        ("--tenant_quota_connector_type=redis", 2, "file, etcd"),
        (&format!("{}.gone", policy.flags()), 1, "No such file"),
    ] {
        let log = failure(&format!("master {flags}"), code);
        assert!(log.contains(cause), "{log}");
    }
    for (text, cause) in [
        (
            POLICY.replace("blue", "red"),
            "line 7: the tenant \"red\" is there twice",
        ),
        (POLICY.to_owned() + &" ".repeat(MIB), "longer than"),
    ] {
        fs::write(&policy.path, text).unwrap();
        let log = failure(&format!("master {}", policy.flags()), 1);
        assert!(log.contains("quotas.yaml") && log.contains(cause), "{log}");
    }
    // As in a file of settings that spells out the defaults.
    let off = "--enable_multi_tenants=false --tenant_quota_connector_type=file \
               --tenant_quota_connector_uri=";
    assert!(!Master::start(off).process.output().contains("no effect"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_follows_a_shared_file() {
    let (policy, redis) = (PolicyFile::new(), Redis::start());
    a_standby_takes_over(&format!("{} --election={}", policy.flags(), redis.url())).await;
}

#[cfg(feature = "etcd")]
#[tokio::test(flavor = "multi_thread")]
async fn etcd_keeps_a_cluster_s_policy_under_mooncake_s_key() {
    let etcd = te_testkit::Etcd::start();
    let flags = format!(
        "--enable_multi_tenants --tenant_quota_connector_type=etcd --tenant_quota_connector_uri={} \
         --default_kv_lease_ttl=0",
        etcd.endpoints()[0]
    );
    a_standby_takes_over(&format!("{flags} --election={}?cluster=ours", etcd.url())).await;
    assert_eq!(Master::start(&flags).quotas(), json!({}));

    let master = Master::start(&format!("{flags} --cluster_id=ours"));
    assert_eq!(master.quotas(), json!({"green": 2 * MIB}));
    assert!(!master.process.output().contains("no effect"));
    let key = "mooncake-store/ours/tenant_quota_policy";
    let register = metadata::Register::open(etcd.url().parse().unwrap(), key).unwrap();
    let saved = register.read().await.unwrap();
    assert!(
        register
            .replace(saved.as_deref(), POLICY.as_bytes())
            .await
            .unwrap()
    );
    master.wait_for_log("the quotas have changed");

    drop(etcd);
    assert_eq!(master.refusal("PUT", "red", &quota(1)), (500, -1503));
    assert_eq!(master.quotas(), json!({"red": 4 * MIB, "blue": 8 * MIB}));
}

/// No route of the standby is asked for the quota, since that would make it read the policy.
async fn a_standby_takes_over(flags: &str) {
    let mut leader = Master::start_leader(flags);
    let standby = Master::start(flags);
    assert_eq!(ask(&standby.admin, &format!("GET {QUOTAS}")).0, 503);
    leader.set_quota("green", 2 * MIB);
    leader.process.kill();

    standby.wait_for_role("leader");
    let (_node, green) = (
        standby.node("--capacity=16MiB"),
        standby.user("green").await,
    );
    assert_eq!(green.put(0..5).await.len(), 5);
    assert_eq!(green.hits(0..5).await.len(), 2);
}
