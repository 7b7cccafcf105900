//! Masters that are killed, frozen and stopped, and those that follow them.

mod cluster;
mod roster;

use std::time::{Duration, Instant};

use serde_json::json;
use store_protocol::{
    Call, ConnectionError, Extent, Join, Lookup, Reason, Remove, Reply, ToMaster, dial,
};
use te_testkit::{Port, Redis, TIMEOUT, eventually};
use tokio::time::timeout;

use self::cluster::{Store, timed_keys};
use crate::{
    failure,
    kvferry::{report, serve},
    master::{ask, ask_json},
    pool::Master,
};

const KEYS: usize = 2000;
const RESTART_LIMIT: Duration = Duration::from_secs(2);
const TAKEOVER_LIMIT: Duration = Duration::from_secs(5);

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_master_that_is_killed_comes_back_with_every_key() {
    let port = Port::reserve();
    let flags = format!("--rpc_port={}", port.number());
    let mut master = Master::start(&flags);
    let mut store = Store::fill(&master.address, timed_keys().unwrap_or(KEYS), 1).await;
    store.churn().await;

    master.process.kill();
    let _master = Master::start(&flags);
    (store.recover("restart", Instant::now(), RESTART_LIMIT)).await;
}

#[cfg(feature = "etcd")]
#[tokio::test(flavor = "multi_thread")]
async fn standbys_take_over_through_etcd() {
    let etcd = te_testkit::Etcd::start();
    standbys_take_over("etcd", &etcd.url()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn standbys_take_over_through_redis() {
    let redis = Redis::start();
    standbys_take_over("redis", &redis.url()).await;
}

async fn standbys_take_over(name: &str, url: &str) {
    let flags = format!("--election={url}");
    let mut first = Master::start_leader(&flags);
    let second = Master::start(&flags);
    let mut store = Store::fill(url, timed_keys().unwrap_or(KEYS), 1).await;
    store.churn().await;

    let killed = Instant::now();
    first.process.kill();
    (store.recover(&format!("{name}, kill"), killed, TAKEOVER_LIMIT)).await;
    store.churn().await;

    let mut third = Master::start(&flags);
    let (sender, mut receiver, _) = dial(&second.address, None, Default::default())
        .await
        .unwrap();
    let [lookup, remove, join] = tempting_calls(store.live().end - 1);
    sender.send(&lookup).unwrap();
    let answer = receiver.next().await.unwrap().reply;
    assert!(matches!(answer, Some(Reply::Located(it)) if !it.sites.is_empty()));
    let frozen = Instant::now();
    second.process.freeze();
    (store.recover(&format!("{name}, freeze"), frozen, TAKEOVER_LIMIT)).await;

    // These are the first thing that it sees when it resumes.
    for call in [ToMaster { id: 4, ..lookup }, remove, join] {
        sender.send(&call).unwrap();
    }
    second.process.thaw();
    let answer = timeout(TIMEOUT, receiver.next()).await.unwrap();
    assert!(answer.is_err(), "a deposed master sent {answer:?}");
    assert_turns_callers_away(&second).await;
    store.churn().await;

    let stopped = Instant::now();
    assert!(third.process.terminate().success());
    (store.recover(&format!("{name}, SIGTERM"), stopped, RESTART_LIMIT)).await;
    second.wait_for_role("leader");
}

/// A leader would answer them with a guard, a confirmation and orders.
fn tempting_calls(key: usize) -> [ToMaster; 3] {
    let keys = || [key.to_string()].iter().collect();
    let remove = Remove {
        keys: keys(),
        force: true,
    };
    let join = Join {
        name: "newcomer".into(),
        memory: Extent { addr: 0, len: 4096 },
        ..Join::default()
    };
    [
        ToMaster::new(1, Call::Lookup(Lookup::of(keys()))),
        ToMaster::new(2, Call::Remove(remove)),
        ToMaster::new(3, Call::Join(join)),
    ]
}

async fn assert_turns_callers_away(master: &Master) {
    let error = dial(&master.address, None, Default::default())
        .await
        .map(drop)
        .unwrap_err();
    assert!(
        matches!(&error, ConnectionError::Refused(it) if it.reason() == Reason::NotLeader),
        "{error}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_that_loses_its_election_store_steps_down_until_that_is_back() {
    let redis = Redis::start();
    let mut master = Master::start_leader(&format!("--election={}", redis.url()));
    let mut store = Store::fill(&redis.url(), KEYS, 1).await;
    store.churn().await;

    redis.process().freeze();
    master.process.wait_for_line("deposed");
    assert_turns_callers_away(&master).await;
    redis.process().thaw();
    (store.recover("redis thawed", Instant::now(), TAKEOVER_LIMIT)).await;
}

#[cfg(feature = "etcd")]
#[tokio::test(flavor = "multi_thread")]
async fn a_leader_keeps_its_term_and_its_index_while_etcd_changes_its_own() {
    let mut etcd = te_testkit::Etcd::cluster(3);
    let flags = format!("--election={}", etcd.url());
    let (leader, standby) = (Master::start_leader(&flags), Master::start(&flags));
    let mut store = Store::fill(&etcd.url(), KEYS, 1).await;

    assert_ne!(etcd.freeze_leader(), etcd.leader());
    store.churn().await;
    etcd.thaw();
    (store.recover("etcd's election", Instant::now(), TAKEOVER_LIMIT)).await;
    leader.wait_for_role("leader");
    let terms = |master: &Master| master.process.output().matches("elected").count();
    assert_eq!((terms(&leader), terms(&standby)), (1, 0));
}

#[test]
fn mooncakes_flags_elect_a_leader_that_the_routes_name_and_a_replay_finds() {
    let redis = Redis::start();
    let flags = format!(
        "--enable_ha --ha_backend_type=redis --ha_backend_connstring={} --cluster_id=blue",
        redis.address()
    );
    let leader = Master::start_leader(&flags);
    let standby = Master::start(&flags);
    let url = format!("{}?cluster=blue", redis.url());
    let _node = serve(&format!("node --capacity 1MiB --master {url}"));
    let (replay, _) = report(&format!(
        "replay --requests 2 --block-size 64 --master {url}"
    ));
    assert_eq!(replay["refused_blocks"], 0);

    for (master, role, state, status) in [
        (&leader, "leader", "serving", 200),
        (&standby, "standby", "standby", 503),
    ] {
        let (admin, leads) = (&master.admin, role == "leader");
        assert_eq!(ask(admin, "GET /role"), (200, role.into()));
        assert_eq!(ask(admin, "GET /ha_status"), (200, state.into()));
        assert_eq!(ask(admin, "GET /health").0, 200);
        assert_eq!(ask_json(admin, "GET /health")["service_ready"], leads);
        eventually(TIMEOUT, || {
            ask_json(admin, "GET /leader")["leader_address"] == json!(leader.address)
        });
        let gauge = format!("master_is_leader {}", u8::from(leads));
        assert!(ask(admin, "GET /metrics").1.lines().any(|it| it == gauge));
        for request in [
            "GET /get_all_segments",
            "GET /get_all_keys",
            "GET /batch_query_keys?keys=a",
            "POST /api/v1/remove_all",
        ] {
            assert_eq!(ask(admin, request).0, status, "{role}: {request}");
        }
    }
}

#[test]
fn a_wrong_election_is_named_at_the_start_without_its_password() {
    let redis = Redis::with_login("default", "right");
    let election = format!("--election=redis://:right@{}", redis.address());
    for (flags, cause) in [
        (election.replace("right", "hunter2"), "stand for election"),
        (election.replace("redis:", "http:"), "--election"),
        (format!("--election={}", redis.address()), "etcd://"),
        (format!("{election} --leader_lease=1ms"), "leader lease"),
        (format!("{election} --roster_file=roster"), "roster_file"),
        (format!("{election} --cluster_id=a*"), "--cluster_id"),
        (
            format!("{election} --advertised_address=0.0.0.0"),
            "advertised_address",
        ),
        ("--enable_ha".into(), "--etcd_endpoints"),
    ] {
        let log = failure(&format!("master --port=0 --metrics_port=0 {flags}"), 1);
        assert!(log.contains(cause), "{flags}: {log}");
        assert!(!log.contains("hunter2") && !log.contains(":right"), "{log}");
    }
}
