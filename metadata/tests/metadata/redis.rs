//! A real redis-server.

use std::time::Duration;

use futures::future::join_all;
use metadata::{Directory, Error, Location};
use te_testkit::{Redis, TIMEOUT, eventually_async};
use tokio::time::{Instant, timeout};

use crate::{crash, support::*};

suite!(start, with_leases_and_transactions);

async fn start() -> (Redis, Cluster) {
    let redis = Redis::start();
    let cluster = Cluster::at(&redis.url());
    (redis, cluster)
}

#[tokio::test]
async fn records_return_after_a_flush() {
    let (redis, cluster) = start().await;
    let _claim = cluster.node(1, config()).await;
    redis.flush();
    cluster.comes_to_show(1, 1).await;
}

#[tokio::test]
async fn known_peers_stay_known_through_an_outage_and_the_latest_descriptor_follows_it() {
    let (mut redis, cluster) = start().await;
    let claim = cluster.node(1, config()).await;
    let peer = cluster.directory(config()).await;
    peer.locate(NAME).await.unwrap();

    redis.kill();
    assert_eq!(peer.locate_fresh(NAME).await, Ok(address(1)));
    for error in [
        peer.locate("stranger").await.unwrap_err(),
        claim.publish(&descriptor(2)).await.unwrap_err(),
    ] {
        assert!(matches!(error, Error::Unavailable { .. }), "{error}");
    }

    redis.restart();
    cluster.comes_to_show(1, 2).await;
    assert_eq!(peer.descriptor_fresh(NAME).await, Ok(descriptor(2).into()));
}

#[tokio::test]
async fn the_first_request_after_a_restart_succeeds() {
    let (mut redis, cluster) = start().await;
    let claim = cluster.node(1, no_heartbeat()).await;
    redis.restart();
    claim.publish(&descriptor(2)).await.unwrap();
    assert!(cluster.shows(1, 2).await);
}

#[tokio::test]
async fn a_frozen_server_holds_nobody_up_for_long() {
    let (redis, cluster) = start().await;
    let mut hasty = config();
    hasty.timeout = Duration::from_secs(2);
    let claim = cluster.node(1, hasty.clone()).await;
    let mut patient = config();
    patient.refresh_timeout = Duration::from_millis(100);
    let peer = cluster.directory(patient).await;
    peer.locate(NAME).await.unwrap();

    redis.process().freeze();
    let fresh = timeout(TIMEOUT / 2, peer.locate_fresh(NAME)).await;
    assert_eq!(fresh, Ok(Ok(address(1))));
    let started = Instant::now();
    let publishes = join_all((2..=50).map(|version| claim.publish(&descriptor(version)))).await;
    assert!(started.elapsed() < 20 * hasty.timeout, "timeouts added up");
    for publish in publishes {
        assert!(matches!(publish, Err(Error::Unavailable { .. })));
    }

    redis.process().thaw();
    cluster.comes_to_show(1, 50).await;
}

#[tokio::test]
async fn the_heartbeat_renews_without_rewriting() {
    let (redis, cluster) = start().await;
    let _claim = cluster.node(1, config()).await;
    redis.cli(&["CONFIG", "RESETSTAT"]);
    let calls = |command: &str| {
        let statistics = redis.cli(&["INFO", "commandstats"]);
        let (_, rest) = statistics.split_once(&format!("cmdstat_{command}:calls="))?;
        rest.split(',').next()?.parse::<u32>().ok()
    };
    eventually_async(TIMEOUT, async || calls("pexpire") >= Some(10)).await;
    assert_eq!(calls("set"), None);
}

#[tokio::test]
async fn a_killed_nodes_records_expire() {
    crash::records_expire(&Redis::start().url()).await;
}

#[tokio::test]
async fn the_user_password_and_database_come_from_the_url_or_the_setters() {
    let redis = Redis::with_login("ferry", "p@ss/w:rd#%");
    let url = format!("redis://ferry:p%40ss%2Fw%3Ard%23%25@{}/3", redis.address());
    let _claim = Cluster::at(&url).node(1, config()).await;
    assert_eq!(redis.cli(&["-n", "3", "EXISTS", ADDRESS_KEY]), "1");
    assert_eq!(redis.cli(&["-n", "0", "EXISTS", ADDRESS_KEY]), "0");

    let location = (redis.url().parse::<Location>().unwrap())
        .with_redis_user("ferry")
        .with_redis_password("p@ss/w:rd#%")
        .with_redis_database(3);
    assert!(Cluster::new(location).shows(1, 1).await);
}

#[tokio::test]
async fn a_password_alone_logs_in_the_default_user() {
    let redis = Redis::with_login("default", "hunter2");
    let cluster = Cluster::at(&format!("redis://:hunter2@{}", redis.address()));
    let claim = cluster.node(1, config()).await;
    assert!(cluster.shows(1, 1).await);

    let directory = cluster.directory(config()).await;
    let printed = format!("{claim:?} {directory:?} {:?}", cluster.store);
    assert!(!printed.contains("hunter2"), "{printed}");
}

#[tokio::test]
async fn a_bad_login_is_explained_without_the_password() {
    let redis = Redis::with_login("ferry", "hunter2");
    for (login, database, explanation) in [
        ("ferry:hunter3@", 0, "wrong user name or password"),
        ("barge:hunter2@", 0, "wrong user name or password"),
        ("hunter2@", 0, "wrong user name or password"),
        ("", 0, "needs a password"),
        ("", 1, "needs a password"),
        ("ferry:hunter2@", 99, "DB index is out of range"),
    ] {
        let url = format!("redis://{login}{}/{database}", redis.address());
        let error = Directory::connect(&url.parse().unwrap(), config()).await;
        let error = error.unwrap_err();
        assert!(error.to_string().contains(explanation), "{url}: {error}");
        assert!(!format!("{error:?}").contains("hunter"), "{error:?}");
    }
}

#[tokio::test]
async fn the_documented_permissions_suffice_and_a_missing_one_is_explained() {
    let redis = Redis::start();
    let allow = |rules: &str| {
        let command = format!("ACL SETUSER ferry {rules}");
        assert_eq!(redis.cli(&command.split(' ').collect::<Vec<_>>()), "OK");
    };
    allow("on >hunter2 ~mooncake/* +eval +get +set +del +pexpire +select");
    let cluster = Cluster::at(&format!("redis://ferry:hunter2@{}/1", redis.address()));
    let claim = cluster.node(1, config()).await;
    cluster.erase(DESCRIPTOR_KEY).await;
    cluster.comes_to_show(1, 1).await;

    allow("-eval");
    let error = claim.publish(&descriptor(2)).await.unwrap_err();
    assert!(matches!(error, Error::AccessDenied { .. }), "{error}");
}
