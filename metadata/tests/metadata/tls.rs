//! TLS to a real redis and a real etcd, which both ask for a client certificate.

use std::fs;

use metadata::{Directory, Election, Error, MasterAddress};
use te_testkit::Authority;

use crate::{
    election::{FIRST, LEASE, win},
    support::{Cluster, config},
};

async fn discovery_and_an_election_work(url: &str, authority: &Authority) {
    // As an editor on Windows saves them.
    for name in ["ca.pem", "client.pem", "client.key"] {
        let text = fs::read_to_string(authority.path(name)).unwrap();
        let text = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
        fs::write(authority.path(name), text).unwrap();
    }
    let files = authority.query();
    let cluster = Cluster::at(&format!("{url}?{files}"));
    let _claim = cluster.node(1, config()).await;
    assert!(cluster.shows(1, 1).await);

    let [at, reordered]: [MasterAddress; 2] = [
        format!("{url}?{files}&cluster=blue"),
        format!("{url}?cluster=blue&{files}"),
    ]
    .map(|it| it.parse().unwrap());
    assert_eq!(at.to_string(), format!("{url}?cluster=blue"));
    let _term = win(&at, FIRST).await;
    assert_eq!(reordered.resolve().await.unwrap(), FIRST);
}

async fn a_bad_certificate_is_a_permanent_error(url: &str, authority: &Authority) {
    let stranger = Authority::create();
    let good = authority.query();
    let with = |name, path: &str| format!("{url}?{}", good.replace(&authority.path(name), path));
    let cacert = format!("cacert={}", authority.path("ca.pem"));
    let strangers_pair = stranger.query().split_once('&').unwrap().1.to_owned();
    let turned_down = "received fatal alert|wants another client certificate";
    let misnamed = url.replace("127.0.0.1", "localhost");
    for (address, cause) in [
        (
            with("ca.pem", &stranger.path("ca.pem")),
            "invalid peer certificate",
        ),
        (format!("{url}?{strangers_pair}"), "UnknownIssuer"),
        (format!("{misnamed}?{good}"), "not valid for name"),
        (format!("{url}?{cacert}"), turned_down),
        (format!("{url}?{cacert}&{strangers_pair}"), turned_down),
        (
            with("client.key", &stranger.path("client.key")),
            "KeyMismatch",
        ),
        (with("client.key", &authority.path("ca.pem")), "PRIVATE KEY"),
        (with("ca.pem", &authority.path("absent.pem")), "absent.pem"),
        (with("ca.pem", &authority.path("")), "not a plain file"),
    ] {
        let connected = Directory::connect(&address.parse().unwrap(), config()).await;
        let entered = Election::enter(&address.parse().unwrap(), FIRST, 30 * LEASE).await;
        for error in [connected.unwrap_err(), entered.unwrap_err()] {
            assert!(matches!(error, Error::Tls { .. }), "{address}: {error}");
            assert!(error.is_permanent());
            let is_named = cause.split('|').any(|it| error.to_string().contains(it));
            assert!(is_named, "{address}: {error}");
        }
    }
}

async fn a_renewed_certificate_is_read(url: &str, authority: &Authority) {
    let (cacert, stranger) = (authority.path("ca.pem"), Authority::create());
    let good = fs::read(&cacert).unwrap();
    fs::copy(stranger.path("ca.pem"), &cacert).unwrap();
    let cluster = Cluster::at(&format!("{url}?{}", authority.query()));
    assert!(cluster.store.get("key").await.unwrap_err().is_permanent());
    fs::write(&cacert, good).unwrap();
    assert_eq!(cluster.store.get("key").await, Ok(None));
}

async fn check(url: &str, authority: &Authority) {
    a_bad_certificate_is_a_permanent_error(url, authority).await;
    a_renewed_certificate_is_read(url, authority).await;
    discovery_and_an_election_work(url, authority).await;
}

#[cfg(feature = "etcd")]
#[tokio::test]
async fn etcd_is_reached_only_with_the_right_certificates() {
    let authority = Authority::create();
    let etcd = te_testkit::Etcd::with_tls(&authority);
    check(&etcd.url(), &authority).await;

    // A member that is down is worth waiting for, even if the other has a bad certificate.
    let (down, files) = (te_testkit::Port::reserve(), Authority::create());
    let members = format!("{},https://{}", etcd.url(), down.address());
    let cluster = Cluster::at(&format!("{members}?{}", files.query()));
    let error = cluster.store.get("key").await.unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }), "{error}");
    assert!(error.to_string().contains("invalid peer certificate"));

    // So is one that has ended.
    let cluster = Cluster::at(&format!("{}?{}", etcd.url(), authority.query()));
    assert_eq!(cluster.store.get("key").await, Ok(None));
    drop(etcd);
    let error = cluster.store.get("key").await.unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }), "{error}");
}

#[cfg(feature = "redis")]
mod redis {
    use te_testkit::{Redis, TIMEOUT, eventually, eventually_async};

    use super::*;

    #[tokio::test]
    async fn is_reached_only_with_the_right_certificates() {
        let authority = Authority::create();
        check(&Redis::with_tls(&authority).url(), &authority).await;
    }

    #[tokio::test]
    async fn a_plain_server_is_not_used_in_place_of_one_with_tls() {
        let redis = Redis::start();
        let location = format!("rediss://{}", redis.address()).parse().unwrap();
        let mut config = config();
        config.timeout = LEASE / 4;
        Directory::connect(&location, config).await.unwrap_err();
        assert!(!redis.cli(&["INFO", "commandstats"]).contains("cmdstat_get"));
    }

    #[tokio::test]
    async fn a_replica_that_has_left_is_asked_over_tls() {
        let authority = Authority::create();
        let [primary, replica] = [(); 2].map(|()| Redis::with_tls(&authority));
        replica.follow(primary.address());
        let at = format!("{}?{}", primary.url(), authority.query());
        let election = Election::enter(&at.parse().unwrap(), FIRST, 30 * LEASE).await;
        let election = election.unwrap();
        replica.promote();
        eventually(TIMEOUT, || {
            primary.cli(&["INFO"]).contains("connected_slaves:0")
        });

        let is_asked = async || {
            replica
                .cli(&["INFO", "commandstats"])
                .contains("cmdstat_get")
        };
        tokio::select! {
            _ = election.campaign() => panic!("it led without asking"),
            () = eventually_async(TIMEOUT, is_asked) => {}
        }
    }
}
