//! Elections while the store itself changes hands.

use std::time::Instant;

use metadata::{MasterAddress, Term};
use te_testkit::TIMEOUT;
use tokio::time::timeout;

use crate::election::{FIRST, LEASE, SECOND, holding, win};

/// Repeats a write that fails, as a master does.
async fn write(term: &Term, log: &[u8]) {
    let attempts = async { while !term.write(log).await.is_ok_and(|is_held| is_held) {} };
    timeout(TIMEOUT, attempts).await.unwrap();
}

/// Waits for a renewal that was sent after this call.
async fn renewal(term: &Term) {
    let now = Instant::now();
    let renewed = async {
        while term.until() < now + LEASE {
            tokio::time::sleep(LEASE / 20).await;
        }
    };
    timeout(TIMEOUT, renewed).await.unwrap();
}

#[cfg(feature = "redis")]
mod redis {
    use te_testkit::{Redis, Relay};

    use super::*;

    /// A primary and its replica, and an address that can move from one to the other.
    struct Pair {
        primary: Redis,
        replica: Redis,
        replication: Relay,
        front: Relay,
    }

    impl Pair {
        fn start() -> Self {
            let (primary, replica) = (Redis::start(), Redis::start());
            let replication = Relay::to(primary.address());
            replica.follow(replication.address());
            Self {
                front: Relay::to(primary.address()),
                primary,
                replica,
                replication,
            }
        }

        fn at(&self) -> MasterAddress {
            format!("redis://{}", self.front.address()).parse().unwrap()
        }

        fn fail_over(&self) {
            self.replica.promote();
            self.front.redirect(self.replica.address());
        }
    }

    /// Renews `first` for as long as it can, while a second master wins at `at`.
    async fn succeed(first: &Term, at: &MasterAddress) -> Term {
        let renewals = async { while first.renewed().await.is_some() {} };
        let succession = async {
            let second = win(at, SECOND).await;
            assert!(first.until() <= Instant::now(), "two masters lead");
            second
        };
        let both = async { tokio::join!(renewals, succession).1 };
        timeout(TIMEOUT, both).await.unwrap()
    }

    #[tokio::test]
    async fn a_leader_and_its_followers_leave_an_old_primary_that_still_answers() {
        let pair = Pair::start();
        pair.replication.cut();
        let at = pair.at();
        let first = win(&at, FIRST).await;
        assert_eq!(at.resolve().await.unwrap(), FIRST);

        pair.fail_over();
        let second = succeed(&first, &pair.at()).await;
        let followed = timeout(TIMEOUT, at.superseded(FIRST));
        holding(&second, followed).await.unwrap();
        assert_eq!(first.write(b"late").await, Ok(false));
    }

    #[tokio::test]
    async fn a_leader_whose_address_stays_with_the_old_primary_yields_to_one_on_the_new() {
        let pair = Pair::start();
        pair.replication.cut();
        let first = win(&pair.at(), FIRST).await;

        pair.replica.promote();
        let at = pair.replica.url().parse().unwrap();
        let second = holding(&first, win(&at, SECOND)).await;
        assert!(first.until() <= Instant::now(), "two masters lead");
        assert_eq!(holding(&second, first.renewed()).await, None);
    }

    #[tokio::test]
    async fn a_log_of_which_a_failover_lost_a_part_is_not_inherited() {
        let pair = Pair::start();
        let first = win(&pair.at(), FIRST).await;
        holding(&first, write(&first, b"replicated")).await;
        pair.replication.cut();
        assert_eq!(holding(&first, first.append(b", lost")).await, Ok(true));

        pair.fail_over();
        let second = succeed(&first, &pair.at()).await;
        assert_eq!(second.inherited(), None);
    }

    #[tokio::test]
    async fn a_failover_and_back_between_two_leaders_is_noticed() {
        let pair = Pair::start();
        let first = win(&pair.at(), FIRST).await;
        holding(&first, write(&first, b"replicated")).await;
        pair.replication.cut();
        assert_eq!(holding(&first, first.append(b", lost")).await, Ok(true));

        pair.replica.promote();
        pair.primary.follow(pair.replica.address());
        pair.primary.promote();
        assert_eq!(win(&pair.at(), SECOND).await.inherited(), None);
    }

    #[tokio::test]
    async fn a_term_and_its_log_outlast_the_death_of_the_primary() {
        let mut pair = Pair::start();
        let first = win(&pair.at(), FIRST).await;
        let failover = async {
            write(&first, b"kept").await;
            pair.primary.kill();
            pair.fail_over();
            renewal(&first).await;
        };
        holding(&first, failover).await;
        first.resign().await;
        let second = win(&pair.at(), SECOND).await;
        assert_eq!(second.inherited(), Some(&b"kept"[..]));
    }

    #[tokio::test]
    async fn a_term_outlasts_the_death_of_the_replica() {
        let mut pair = Pair::start();
        let first = win(&pair.at(), FIRST).await;
        pair.replica.kill();
        holding(&first, renewal(&first)).await;
        assert_eq!(first.append(b"more").await, Ok(true));
    }

    #[tokio::test]
    async fn a_renewal_that_fails_halfway_does_not_hide_that_another_has_led() {
        let redis = Redis::start();
        let at = redis.url().parse().unwrap();
        let key = "mooncake/masters/mooncake_cluster/leader";
        let first = win(&at, FIRST).await;
        redis.cli(&["DEL", key]);
        win(&at, SECOND).await.resign().await;

        // It can take its key back, but not yet look at the log.
        redis.cli(&["ACL", "SETUSER", "default", "resetkeys", &format!("~{key}")]);
        let early = timeout(LEASE / 2, first.renewed()).await;
        assert_eq!(early.ok().flatten(), None, "its term went on");
        redis.cli(&["ACL", "SETUSER", "default", "allkeys"]);
        assert_eq!(first.renewed().await, None);
    }

    #[tokio::test]
    async fn the_log_outlasts_a_restart_only_if_every_write_was_synced() {
        let inherited = async |policy| {
            let mut redis = Redis::with_args(&["--appendonly", "yes", "--appendfsync", policy]);
            let at = redis.url().parse().unwrap();
            let first = win(&at, FIRST).await;
            write(&first, b"synced").await;
            redis.restart();
            win(&at, SECOND).await.inherited().map(<[u8]>::to_vec)
        };
        let (always, each_second) = tokio::join!(inherited("always"), inherited("everysec"));
        assert_eq!((always, each_second), (Some(b"synced".to_vec()), None));
    }
}

#[cfg(feature = "etcd")]
mod etcd {
    use te_testkit::{Etcd, eventually_async};

    use super::*;
    use crate::support::Cluster;

    #[tokio::test]
    async fn a_term_outlasts_changes_of_etcds_leader() {
        let mut etcd = Etcd::cluster(3);
        let at: MasterAddress = etcd.url().parse().unwrap();
        let first = win(&at, FIRST).await;
        let changes = async {
            for _ in 0..2 {
                etcd.freeze_leader();
                renewal(&first).await;
                write(&first, b"during").await;
                // Long enough for the frozen member to think that the lease has ended.
                tokio::time::sleep(LEASE).await;
                etcd.thaw();
                tokio::time::sleep(LEASE / 2).await;
                renewal(&first).await;
            }
        };
        tokio::select! {
            () = holding(&first, changes) => {}
            _ = win(&at, SECOND) => panic!("the standby took over"),
        }
    }

    #[tokio::test]
    async fn a_leader_takes_back_a_lost_key_unless_another_has_led() {
        let etcd = Etcd::start();
        let (at, raw) = (etcd.url().parse().unwrap(), Cluster::at(&etcd.url()));
        let key = "mooncake/masters/mooncake_cluster/leader";
        let first = win(&at, FIRST).await;
        raw.erase(key).await;
        assert!(first.renewed().await.is_some());
        assert_eq!(at.resolve().await.unwrap(), FIRST);

        raw.erase(key).await;
        win(&at, SECOND).await.resign().await;
        assert_eq!(first.renewed().await, None);
    }

    /// Fills the history with 96 MiB, in a cluster that also has `other_key`.
    async fn churn(other_key: &str) -> (Etcd, Term) {
        let etcd = Etcd::start();
        Cluster::at(&etcd.url()).write(other_key, "theirs").await;
        let term = win(&etcd.url().parse().unwrap(), FIRST).await;
        let writes = async {
            for _ in 0..96 {
                write(&term, &vec![7; 1 << 20]).await;
            }
        };
        holding(&term, writes).await;
        (etcd, term)
    }

    #[tokio::test]
    async fn the_leader_compacts_an_etcd_of_its_own() {
        let (etcd, term) = churn("mooncake/ram/node").await;
        // What follows a compaction stays, until it is enough for the next.
        let compacted = eventually_async(TIMEOUT, async || {
            // etcd counts pages as free only after a later write.
            Cluster::at(&etcd.url())
                .write("mooncake/ram/node", "again")
                .await;
            etcd.bytes_in_use() < 80 << 20
        });
        holding(&term, compacted).await;
        assert!(!etcd.has_revision(2));
        term.resign().await;
        let next = win(&etcd.url().parse().unwrap(), SECOND).await;
        assert!(next.inherited() == Some(&vec![7; 1 << 20]));
    }

    #[tokio::test]
    async fn the_history_of_a_shared_etcd_is_left_alone() {
        let (etcd, term) = churn("/registry/pods/web").await;
        holding(&term, tokio::time::sleep(LEASE)).await;
        assert!(etcd.has_revision(2));
    }
}
