//! Elections on a real redis and a real etcd.

use std::time::{Duration, Instant};

use futures::FutureExt;
use metadata::{Election, Error, MasterAddress, Term};
use te_testkit::TIMEOUT;
use tokio::time::timeout;

use crate::support::Cluster;

/// The shortest that etcd grants.
pub(crate) const LEASE: Duration = Duration::from_secs(2);
// Only ever written into records; nothing connects to them.
pub(crate) const FIRST: &str = "127.0.0.1:1";
pub(crate) const SECOND: &str = "127.0.0.1:2";

pub(crate) async fn win(at: &MasterAddress, address: &str) -> Term {
    let election = Election::enter(at, address, LEASE).await.unwrap();
    timeout(TIMEOUT, election.campaign()).await.unwrap()
}

/// Renews `term` until `work` is done.
pub(crate) async fn holding<T>(term: &Term, work: impl Future<Output = T>) -> T {
    let renewals = async { while term.renewed().await.is_some() {} };
    tokio::select! {
        () = renewals => panic!("the term ended"),
        done = work => done,
    }
}

async fn terms_follow_each_other(url: &str) {
    let at: MasterAddress = url.parse().unwrap();
    let other: MasterAddress = format!("{url}?cluster=other").parse().unwrap();
    let (first, bystander) = tokio::join!(win(&at, FIRST), win(&other, SECOND));
    assert_eq!(at.resolve().await.unwrap(), FIRST);
    assert_eq!(other.resolve().await.unwrap(), SECOND);
    assert_eq!(first.inherited(), None);
    assert_eq!(first.write(b"one\0").await, Ok(true));
    bystander.resign().await;

    // The first stops renewing, as a frozen process does.
    let (second, followed) = tokio::join!(win(&at, SECOND), timeout(TIMEOUT, at.superseded(FIRST)));
    followed.unwrap();
    assert!(first.until() <= Instant::now());
    assert_eq!(second.inherited(), Some(&b"one\0"[..]));
    assert_eq!(first.write(b"late").await, Ok(false));
    assert_eq!(first.append(b"late").await, Ok(false));
    assert_eq!(first.renewed().await, None);
    first.resign().await;
    assert_eq!(at.resolve().await.unwrap(), SECOND);

    let rival = timeout(LEASE * 5 / 4, win(&at, FIRST));
    let (rival, vacant) = holding(&second, async { tokio::join!(rival, other.resolve()) }).await;
    assert!(rival.is_err());
    assert!(matches!(vacant, Err(Error::NoLeader { .. })), "{vacant:?}");
    second.resign().await;
    let leader_key = "mooncake/masters/mooncake_cluster/leader";
    assert_eq!(Cluster::at(url).read(leader_key).await, None);
    assert_eq!(win(&at, FIRST).await.inherited(), Some(&b"one\0"[..]));
}

async fn the_log_is_the_last_write_and_the_appends_since(url: &str) {
    let at: MasterAddress = url.parse().unwrap();
    // The keys as the last release leaves them.
    for (key, value) in [("roster", "of old"), ("stamp", "8127")] {
        let key = format!("mooncake/masters/mooncake_cluster/{key}");
        Cluster::at(url).write(&key, value).await;
    }
    let mut random = fastrand::Rng::with_seed(14);
    let mut expected = b"of old".to_vec();
    for (write, appends) in [
        (None, vec![9; 300]),
        (None, vec![0, 9, 4 << 20, 9]),
        (Some(3 << 20), vec![9]),
        (Some(9), vec![]),
    ] {
        let term = win(&at, FIRST).await;
        assert!(term.inherited() == Some(&expected));
        let mut bytes = |len| {
            let mut bytes = vec![0; len];
            random.fill(&mut bytes);
            bytes
        };
        let changes = async {
            if let Some(len) = write {
                expected = bytes(len);
                while term.write(&expected).await != Ok(true) {}
            }
            for len in appends {
                let bytes = bytes(len);
                // Given up once it is sent, so that it lands with no answer.
                let mut outcome = term.append(&bytes).now_or_never();
                while outcome != Some(Ok(true)) {
                    outcome = Some(term.append(&bytes).await);
                }
                expected.extend(bytes);
            }
        };
        holding(&term, changes).await;
        term.resign().await;
    }
    let term = win(&at, FIRST).await;
    assert_eq!(term.inherited(), Some(&expected[..]));
    let error = term.append(&vec![0; (4 << 20) + 1]).await.unwrap_err();
    assert!(matches!(error, Error::InvalidArgument { .. }), "{error}");
}

#[cfg(feature = "redis")]
mod redis {
    use te_testkit::Redis;

    use super::*;

    #[tokio::test]
    async fn terms_follow_each_other_with_the_documented_permissions() {
        let redis = Redis::start();
        let user = "ACL SETUSER ferry on >pw ~mooncake/* +eval +get +set +del +pexpire +select";
        redis.cli(&user.split(' ').collect::<Vec<_>>());
        let url = format!("redis://ferry:pw@{}/1", redis.address());
        let error = Election::enter(&url.parse().unwrap(), FIRST, TIMEOUT).await;
        assert!(error.unwrap_err().to_string().contains("INFO"));

        redis.cli(&["ACL", "SETUSER", "ferry", "+info"]);
        terms_follow_each_other(&url).await;
    }

    #[tokio::test]
    async fn the_log_is_the_last_write_and_the_appends_since() {
        super::the_log_is_the_last_write_and_the_appends_since(&Redis::start().url()).await;
    }

    #[tokio::test]
    async fn a_leader_that_a_flush_or_a_rollback_forgot_is_outwaited() {
        let mut redis = Redis::start();
        let at = redis.url().parse().unwrap();
        let first = win(&at, FIRST).await;
        redis.flush();
        let second = win(&at, SECOND).await;
        assert!(first.until() <= Instant::now());

        // As if it came back from a snapshot that was made before the second's term.
        let key = "mooncake/masters/mooncake_cluster/settled";
        let settled = redis.cli(&["GET", key]);
        redis.restart();
        redis.cli(&["SET", key, &settled]);
        let _third = win(&at, FIRST).await;
        assert!(second.until() <= Instant::now());
        assert_eq!(second.write(b"late").await, Ok(false));
    }

    #[tokio::test]
    async fn a_term_ends_by_its_own_clock_and_followers_outlast_the_outage() {
        let redis = Redis::start();
        let at: MasterAddress = redis.url().parse().unwrap();
        let first = win(&at, FIRST).await;
        let succession = async {
            redis.process().freeze();
            assert_eq!(first.renewed().await, None);
            let error = at.resolve().await.unwrap_err();
            assert!(matches!(error, Error::Unavailable { .. }), "{error}");
            redis.process().thaw();
            win(&at, SECOND).await
        };
        let (followed, _) = tokio::join!(timeout(TIMEOUT, at.superseded(FIRST)), succession);
        followed.unwrap();
    }

    #[test]
    fn addresses_name_clusters_and_hide_passwords() {
        let shown = |text: &str| {
            let address = text.parse::<MasterAddress>()?.or_cluster("blue")?;
            Ok::<_, Error>(address.to_string())
        };
        assert_eq!(shown(" node-1:7\r\n").unwrap(), "node-1:7");
        assert_eq!(shown("REDIS://h").unwrap(), "redis://h:6379?cluster=blue");
        assert_eq!(
            shown("redis://:hunter2@h/3?cluster=red/").unwrap(),
            "redis://:***@h:6379/3?cluster=red"
        );
        for text in [
            "",
            "node-1",
            "hunter2@h:1",
            "http://:hunter2@h",
            "redis://:hunter2@h?cluster=",
            "redis://:x?cluster=hunter2@h",
            "redis://:hunter2@h?other=1",
        ] {
            let error = shown(text).unwrap_err().to_string();
            assert!(error.starts_with("invalid master address"), "{error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}

#[cfg(feature = "etcd")]
mod etcd {
    use te_testkit::Etcd;

    use super::*;

    #[tokio::test]
    async fn terms_follow_each_other() {
        let etcd = Etcd::start();
        super::terms_follow_each_other(&etcd.url()).await;
    }

    #[tokio::test]
    async fn the_log_is_the_last_write_and_the_appends_since() {
        super::the_log_is_the_last_write_and_the_appends_since(&Etcd::start().url()).await;
    }

    #[tokio::test]
    async fn candidates_and_followers_leave_a_frozen_member_behind() {
        let mut etcd = Etcd::cluster(3);
        let (leader, mut members) = (etcd.leader(), etcd.endpoints());
        members.sort_by_key(|&member| member != leader);
        let members: Vec<_> = members.iter().map(ToString::to_string).collect();
        let at: MasterAddress = format!("etcd://{}", members.join(";")).parse().unwrap();
        let first = win(&at, FIRST).await;

        let freeze = async {
            first.renewed().await;
            etcd.freeze_leader();
        };
        let followed = timeout(TIMEOUT, at.superseded(FIRST));
        let (_second, followed, ()) = tokio::join!(win(&at, SECOND), followed, freeze);
        followed.unwrap();
        assert!(first.until() <= Instant::now());
    }
}
