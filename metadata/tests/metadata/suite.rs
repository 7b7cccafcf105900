//! What holds on every back end.

use std::{future::ready, time::Duration};

use futures::future::join_all;
use metadata::{Condition, Directory, Error, Lease};
use te_testkit::{TIMEOUT, eventually_async};
use tokio::{sync::Barrier, time::sleep};

use crate::support::*;

/// Makes tests of the cases. `$start` gives a server to keep alive, and its [`Cluster`].
macro_rules! suite {
    ($start:path) => {
        suite!($start:
            writes_happen_only_while_their_condition_holds,
            keep_alive_tells_an_intact_key_from_a_changed_or_missing_one,
            records_have_mooncakes_keys_and_values,
            cluster_ids_keep_equal_names_apart,
            any_name_is_found_and_can_be_published_again,
            a_large_descriptor_is_read_back_whole,
            an_unknown_name_says_what_to_check,
            a_malformed_record_is_named_and_left_alone,
            a_name_is_refused_while_its_holder_answers,
            a_dead_holders_name_is_taken_over_without_its_descriptor,
            a_node_that_restarts_on_its_port_is_not_its_own_rival,
            one_of_many_claimants_wins_a_free_name,
            a_deposed_node_leaves_its_successors_records_alone,
            a_deposed_node_gets_its_name_back_once_it_is_free,
            the_last_of_concurrent_publishes_stays,
            the_heartbeat_repairs_missing_and_outdated_records,
            withdrawing_removes_the_records_for_good,
            dropping_a_claim_withdraws_it,
            lookups_are_cached_and_fall_back_to_the_last_known_answer,
        );
    };
    ($start:path, with_leases_and_transactions) => {
        suite!($start);
        suite!($start:
            one_of_many_claimants_takes_over_from_a_dead_holder,
            a_key_expires_unless_it_is_kept_alive,
        );
    };
    ($start:path: $($case:ident,)+) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $case() {
            let (_server, cluster) = $start().await;
            crate::suite::$case(&cluster).await;
        }
    )+};
}

pub(crate) async fn writes_happen_only_while_their_condition_holds(cluster: &Cluster) {
    let (store, lease) = (&cluster.store, Lease::new(HOUR));
    let put = async |key, value, when| store.put(key, value, lease, when).await.unwrap().is_some();
    let (a, b) = (ADDRESS_KEY, DESCRIPTOR_KEY);

    assert!(!put(a, b"1", Condition::equals(a, b"")).await);
    assert!(put(a, b"1", Condition::absent(a)).await);
    assert!(!put(a, b"2", Condition::absent(a)).await);
    assert!(!put(a, b"2", Condition::equals(a, b"0")).await);
    assert!(put(a, b"2", Condition::equals(a, b"1")).await);
    assert!(!put(b, b"x", Condition::equals(a, b"1")).await);
    assert_eq!(store.get(b).await, Ok(None));
    assert!(put(b, b"\0\xff", Condition::equals(a, b"2")).await);

    assert_eq!(store.delete(b, Condition::absent(a)).await, Ok(false));
    assert_eq!(store.get(b).await, Ok(Some(b"\0\xff".into())));
    for _ in 0..2 {
        assert_eq!(store.delete(b, Condition::equals(a, b"2")).await, Ok(true));
        assert_eq!(store.get(b).await, Ok(None));
    }
}

pub(crate) async fn keep_alive_tells_an_intact_key_from_a_changed_or_missing_one(
    cluster: &Cluster,
) {
    let (store, lease) = (&cluster.store, Lease::new(HOUR));
    let put = async |value| store.put("key", value, lease, always()).await;
    let first = put(b"1").await.unwrap().unwrap();
    assert_eq!(store.keep_alive("key", first, lease).await, Ok(true));
    let second = put(b"2").await.unwrap().unwrap();
    assert_eq!(store.keep_alive("key", first, lease).await, Ok(false));
    assert_eq!(store.keep_alive("key", second, lease).await, Ok(true));
    cluster.erase("key").await;
    assert_eq!(store.keep_alive("key", second, lease).await, Ok(false));
}

pub(crate) async fn a_key_expires_unless_it_is_kept_alive(cluster: &Cluster) {
    let store = &cluster.store;
    let [kept, abandoned] = [(); 2].map(|()| Lease::new(Duration::from_secs(4)));
    let version = store.put("kept", b"1", kept, always()).await;
    let version = version.unwrap().unwrap();
    store.put("left", b"1", abandoned, always()).await.unwrap();
    eventually_async(TIMEOUT, async || {
        let expired = cluster.read("left").await.is_none();
        assert_eq!(store.keep_alive("kept", version, kept).await, Ok(true));
        expired
    })
    .await;

    let revived = store.put("left", b"2", abandoned, always()).await;
    assert!(
        revived.unwrap().is_some(),
        "an ended lease can be used again"
    );
}

pub(crate) async fn records_have_mooncakes_keys_and_values(cluster: &Cluster) {
    let _claim = cluster.node(7, config()).await;
    let is_etcd = cluster.location.to_string().starts_with("etcd");
    let end = if is_etcd { "\n" } else { "" };
    assert_eq!(
        cluster.read("mooncake/rpc_meta/node").await.unwrap(),
        format!(r#"{{"ip_or_host_name":"127.0.0.1","rpc_port":7}}{end}"#)
    );
    assert_eq!(
        cluster.read("mooncake/ram/node").await.unwrap(),
        serde_json::to_string(&descriptor(7)).unwrap() + end
    );

    let theirs = "{\"name\":\"rack/1\",\"protocol\":\"tcp\",\"timestamp\":\"noon\"}\n";
    cluster.write("mooncake/rack/1", theirs).await;
    let directory = cluster.directory(config()).await;
    let found = directory.descriptor("//rack/1").await.unwrap();
    assert_eq!(found.name(), "rack/1");
}

pub(crate) async fn cluster_ids_keep_equal_names_apart(cluster: &Cluster) {
    let mut claims = Vec::new();
    for (port, id) in [(1, ""), (2, "blue"), (3, "green/")] {
        let mut config = config();
        config.cluster_id = id.into();
        claims.push(cluster.node(port, config).await);
    }
    assert!(cluster.shows(1, 1).await);
    for key in ["mooncake/blue/ram/node", "mooncake/green/rpc_meta/node"] {
        assert!(cluster.read(key).await.is_some(), "{key}");
    }
}

pub(crate) async fn any_name_is_found_and_can_be_published_again(cluster: &Cluster) {
    let directory = cluster.directory(config()).await;
    let longest = "é".repeat(512);
    for name in [
        "[::1]:80",
        "a b+c&key=%41#\"\n",
        "a/b",
        "my_rpc_meta",
        &longest,
    ] {
        let claim = directory.claim(name, address(1), alive).await.unwrap();
        assert_eq!(directory.locate(name).await, Ok(address(1)));
        for version in 1..=2 {
            let mut published = descriptor(version);
            published.name = name.into();
            claim.publish(&published).await.unwrap();
            assert_eq!(directory.descriptor_fresh(name).await, Ok(published.into()));
        }
    }
}

pub(crate) async fn a_large_descriptor_is_read_back_whole(cluster: &Cluster) {
    let claim = cluster.node(1, no_heartbeat()).await;
    let large = descriptor_with_buffers(15_000);
    claim.publish(&large).await.unwrap();
    let found = cluster.directory(config()).await.descriptor(NAME).await;
    assert!(*found.unwrap() == large);
}

pub(crate) async fn an_unknown_name_says_what_to_check(cluster: &Cluster) {
    let directory = cluster.directory(config()).await;
    let error = directory.locate_fresh(NAME).await.unwrap_err();
    assert!(matches!(error, Error::NotFound { .. }), "{error}");
    let message = directory.descriptor(NAME).await.unwrap_err().to_string();
    for part in [DESCRIPTOR_KEY, "cluster id", &cluster.location.to_string()] {
        assert!(message.contains(part), "{message}");
    }

    let _claim = cluster.node(1, config()).await;
    assert_eq!(directory.locate(NAME).await, Ok(address(1)));
}

pub(crate) async fn a_malformed_record_is_named_and_left_alone(cluster: &Cluster) {
    let mistyped = r#"{"ip_or_host_name":"127.0.0.1","rpc_port":"80"}"#;
    cluster.write(ADDRESS_KEY, mistyped).await;
    let directory = cluster.directory(config()).await;
    for error in [
        directory.locate(NAME).await.unwrap_err(),
        directory.claim(NAME, address(1), dead).await.unwrap_err(),
    ] {
        assert!(matches!(error, Error::Malformed { key, .. } if key == ADDRESS_KEY));
    }
    assert_eq!(cluster.read(ADDRESS_KEY).await.unwrap(), mistyped);
}

pub(crate) async fn a_name_is_refused_while_its_holder_answers(cluster: &Cluster) {
    let _holder = cluster.node(1, no_heartbeat()).await;
    let rival = cluster.directory(config()).await;
    let refusal = rival.claim(NAME, address(2), |holder| ready(holder == address(1)));
    let error = refusal.await.unwrap_err();
    assert!(matches!(error, Error::NameTaken { holder, .. } if holder == address(1)));
    drop(rival);
    assert!(cluster.shows(1, 1).await);
}

pub(crate) async fn a_dead_holders_name_is_taken_over_without_its_descriptor(cluster: &Cluster) {
    let _holder = cluster.node(1, no_heartbeat()).await;
    let heir = cluster.directory(config()).await;
    let claim = heir.claim(NAME, address(2), dead).await.unwrap();
    assert_eq!(heir.locate(NAME).await, Ok(address(2)));
    assert_eq!(cluster.read(DESCRIPTOR_KEY).await, None);
    claim.publish(&descriptor(2)).await.unwrap();
    assert!(cluster.shows(2, 2).await);
}

pub(crate) async fn a_node_that_restarts_on_its_port_is_not_its_own_rival(cluster: &Cluster) {
    let _earlier_life = cluster.node(1, no_heartbeat()).await;
    let directory = cluster.directory(config()).await;
    let claim = directory.claim(NAME, address(1), alive).await.unwrap();
    assert_eq!(cluster.read(DESCRIPTOR_KEY).await, None);
    claim.publish(&descriptor(2)).await.unwrap();
    assert!(cluster.shows(1, 2).await);
}

const CLAIMANTS: u16 = 8;
const DEAD_PORT: u16 = 999;

pub(crate) async fn one_of_many_claimants_wins_a_free_name(cluster: &Cluster) {
    race(cluster).await;
}

pub(crate) async fn one_of_many_claimants_takes_over_from_a_dead_holder(cluster: &Cluster) {
    let _holder = cluster.node(DEAD_PORT, no_heartbeat()).await;
    race(cluster).await;
}

async fn race(cluster: &Cluster) {
    let directories = join_all((0..CLAIMANTS).map(|_| cluster.directory(config()))).await;
    // Nobody takes over until all have seen the dead holder.
    let all_have_looked = &Barrier::new(CLAIMANTS.into());
    let answers = |holder| async move {
        let is_dead = holder == address(DEAD_PORT);
        if is_dead {
            all_have_looked.wait().await;
        }
        !is_dead
    };
    let claim = |(directory, port)| Directory::claim(directory, NAME, address(port), answers);
    let outcomes = join_all(directories.iter().zip(0..).map(claim)).await;

    let winner = directories[0].locate(NAME).await.unwrap();
    assert_eq!(outcomes.iter().flatten().count(), 1, "{outcomes:?}");
    for (outcome, port) in outcomes.iter().zip(0..) {
        match outcome {
            Ok(_) => assert_eq!(address(port), winner),
            Err(Error::NameTaken { holder, .. }) => assert_eq!(*holder, winner),
            Err(error) => panic!("{error}"),
        }
    }
}

pub(crate) async fn a_deposed_node_leaves_its_successors_records_alone(cluster: &Cluster) {
    let deposed = cluster.node(1, config()).await;
    let heir = cluster.directory(no_heartbeat()).await;
    let successor = heir.claim(NAME, address(2), dead).await.unwrap();
    let refused = deposed.publish(&descriptor(3)).await;
    assert!(
        matches!(refused, Err(Error::NameTaken { .. })),
        "{refused:?}"
    );
    successor.publish(&descriptor(2)).await.unwrap();

    sleep(5 * HEARTBEAT).await;
    assert!(cluster.shows(2, 2).await);
    deposed.withdraw().await.unwrap();
    assert!(cluster.shows(2, 2).await);
}

pub(crate) async fn a_deposed_node_gets_its_name_back_once_it_is_free(cluster: &Cluster) {
    let _deposed = cluster.node(1, config()).await;
    let successor = cluster.node(2, no_heartbeat()).await;
    successor.withdraw().await.unwrap();
    cluster.comes_to_show(1, 1).await;
}

pub(crate) async fn the_last_of_concurrent_publishes_stays(cluster: &Cluster) {
    let claim = cluster.node(1, no_heartbeat()).await;
    let awaited_last = claim.publish(&descriptor(2));
    let mut publishes = Vec::new();
    for version in 3..=100 {
        publishes.push(tokio::spawn(claim.publish(&descriptor(version))));
        if version % 10 == 0 {
            sleep(Duration::from_millis(1)).await;
        }
    }
    for publish in publishes {
        publish.await.unwrap().unwrap();
    }
    assert!(cluster.shows(1, 100).await);
    awaited_last.await.unwrap();
    assert!(cluster.shows(1, 100).await);
}

pub(crate) async fn the_heartbeat_repairs_missing_and_outdated_records(cluster: &Cluster) {
    let claim = cluster.node(1, config()).await;
    let outdated = cluster.read(DESCRIPTOR_KEY).await.unwrap();
    drop(claim.publish(&descriptor(2)));
    cluster.comes_to_show(1, 2).await;

    for key in [ADDRESS_KEY, DESCRIPTOR_KEY] {
        cluster.erase(key).await;
        cluster.comes_to_show(1, 2).await;
    }
    // As a write that timed out and landed late would, or a restored snapshot.
    cluster.write(DESCRIPTOR_KEY, &outdated).await;
    cluster.comes_to_show(1, 2).await;
}

pub(crate) async fn withdrawing_removes_the_records_for_good(cluster: &Cluster) {
    let claim = cluster.node(1, config()).await;
    claim.withdraw().await.unwrap();
    let refused = claim.publish(&descriptor(2)).await;
    assert!(matches!(refused, Err(Error::Withdrawn { .. })));
    sleep(5 * HEARTBEAT).await;
    assert!(cluster.is_empty().await);

    let _next_life = cluster.node(1, no_heartbeat()).await;
    claim.withdraw().await.unwrap();
    assert!(cluster.shows(1, 1).await);
}

pub(crate) async fn dropping_a_claim_withdraws_it(cluster: &Cluster) {
    let claim = cluster.node(1, config()).await;
    let outside_the_runtime = std::thread::spawn(move || drop(claim));
    outside_the_runtime.join().unwrap();
    eventually_async(TIMEOUT, async || cluster.is_empty().await).await;
}

pub(crate) async fn lookups_are_cached_and_fall_back_to_the_last_known_answer(cluster: &Cluster) {
    let peer = cluster.directory(config()).await;
    let cached = async || (peer.locate(NAME).await, peer.descriptor(NAME).await);
    let fresh = async || {
        let address = peer.locate_fresh(NAME).await;
        (address, peer.descriptor_fresh(NAME).await)
    };
    let node = |port| (Ok(address(port)), Ok(descriptor(port).into()));

    let _first = cluster.node(1, no_heartbeat()).await;
    assert_eq!(cached().await, node(1));
    let second = cluster.node(2, no_heartbeat()).await;
    assert_eq!(cached().await, node(1));
    assert_eq!(fresh().await, node(2));
    assert_eq!(cached().await, node(2));
    second.withdraw().await.unwrap();
    assert_eq!(fresh().await, node(2));
}
