//! The in-memory back end, and what needs a clock that the test controls.

use std::{io, sync::Arc, time::Duration};

use metadata::{Config, Directory, Error, Location, MemoryStore};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::support::*;

suite!(start, with_leases_and_transactions);

async fn start() -> (MemoryStore, Cluster) {
    let store = MemoryStore::new();
    (store.clone(), Cluster::new(store.into()))
}

#[tokio::test]
async fn a_named_store_is_shared_by_those_who_name_it() {
    let _claim = Cluster::at("memory://shared").node(1, config()).await;
    assert!(Cluster::at("memory://shared").shows(1, 1).await);
    assert!(Cluster::at("memory://other").is_empty().await);
}

#[tokio::test(start_paused = true)]
async fn records_outlive_their_lease_and_return_within_a_heartbeat() {
    let (store, cluster) = start().await;
    let config = Config::default();
    let _claim = cluster.node(1, config.clone()).await;
    for _ in 0..100 {
        sleep(config.lease_ttl / 20).await;
        assert!(cluster.shows(1, 1).await);
    }
    store.clear();
    sleep(config.heartbeat + Duration::from_millis(1)).await;
    assert!(cluster.shows(1, 1).await);
}

#[tokio::test]
async fn publishing_restores_a_lost_address_record() {
    let (store, cluster) = start().await;
    let claim = cluster.node(1, no_heartbeat()).await;
    store.clear();
    claim.publish(&descriptor(2)).await.unwrap();
    assert!(cluster.shows(1, 2).await);
}

#[tokio::test(start_paused = true)]
async fn lasting_trouble_is_logged_once_and_so_is_its_end() {
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().with_writer(move || writer.clone());
    let _logging = tracing::subscriber::set_default(subscriber.finish());
    // With a single subscriber, tracing lets another test's thread switch a log call off for all.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());

    let (_, cluster) = start().await;
    let _deposed = cluster.node(1, config()).await;
    let successor = cluster.node(2, config()).await;
    sleep(100 * HEARTBEAT).await;
    successor.withdraw().await.unwrap();
    sleep(100 * HEARTBEAT).await;

    let log = String::from_utf8(log.0.lock().clone()).unwrap();
    let lines: Vec<_> = log.lines().collect();
    assert_eq!(lines.len(), 2, "{log}");
    assert!(
        lines[0].contains("held by the node at 127.0.0.1:2"),
        "{log}"
    );
    assert!(lines[1].contains("in place again"), "{log}");
}

#[tokio::test]
async fn bad_names_are_refused() {
    let (_, cluster) = start().await;
    let claim = cluster.node(1, config()).await;
    let directory = cluster.directory(config()).await;
    for name in ["", "//", "rpc_meta/node", "ram/node", &"x".repeat(1025)] {
        let refused = directory.claim(name, address(2), dead).await;
        assert!(matches!(refused, Err(Error::InvalidArgument { .. })));
    }
    let mut misnamed = descriptor(2);
    misnamed.name = "another".into();
    let refused = claim.publish(&misnamed).await;
    assert!(matches!(refused, Err(Error::InvalidArgument { .. })));
    assert!(cluster.shows(1, 1).await);
}

#[tokio::test]
async fn bad_settings_are_named() {
    let location = Location::from(MemoryStore::new());
    for heartbeat in [Duration::ZERO, Config::default().lease_ttl, Duration::MAX] {
        let mut config = Config::default();
        config.heartbeat = heartbeat;
        let error = Directory::connect(&location, config).await.unwrap_err();
        assert!(error.to_string().contains("heartbeat"), "{error}");
    }
    let peer_to_peer = Directory::connect(&Location::default(), config()).await;
    assert_eq!(peer_to_peer.unwrap_err(), Error::NoStore);
}

#[tokio::test]
async fn every_call_can_run_in_a_spawned_task() {
    let task = tokio::spawn(async {
        let directory = Directory::connect(&MemoryStore::new().into(), config()).await?;
        let borrowed = &address(2);
        let answers = |holder| async move { holder == *borrowed };
        let claim = directory.claim(NAME, address(1), answers).await?;
        claim.publish(&descriptor(1)).await?;
        directory.descriptor(NAME).await?;
        claim.withdraw().await?;
        directory.descriptor_fresh(NAME).await
    });
    assert_eq!(task.await.unwrap(), Ok(descriptor(1).into()));
}

#[test]
fn a_claim_can_outlive_its_runtime() {
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let cluster = Cluster::new(MemoryStore::new().into());
    let claim = runtime().block_on(cluster.node(1, config()));
    drop(claim);
    assert!(runtime().block_on(cluster.shows(1, 1)));
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
