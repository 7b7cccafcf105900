//! A fabric that pauses, and paths and peers that look the same but are dead.

use std::time::Duration;

use futures::future::join_all;
use te_testkit::TIMEOUT;
use transport_core::{Access, Error, Operation, PathState, Transport};

use super::{
    peer,
    rails::count,
    support::{assert_holds, only},
};
use crate::{
    RdmaConfig,
    device::sim::{Condition, Fabric},
};

const NICS: usize = 8;

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_of_five_seconds_fails_no_request_and_breaks_no_connection() {
    const LINKS: usize = 16;
    let fabric = Fabric::default();
    let a = peer(&fabric, "a", NICS, RdmaConfig::default());
    // So that several keepalives fall within the pause.
    let watchful = RdmaConfig {
        keepalive_interval: Duration::from_millis(500),
        ..RdmaConfig::default()
    };
    let b = peer(&fabric, "b", NICS, watchful);
    let links = join_all((0..2 * LINKS).map(async |_| {
        let (offered, link) = (b.buffer(0, 4096, Access::ReadWrite).await, a.link_to(&b));
        a.round_trip(&*link, 1, &offered).await;
        (link, offered)
    }));
    let links = links.await;
    let created = |node: &str| -> usize {
        let census = |nic| fabric.census(&format!("{node}{nic}"));
        (0..NICS).map(|nic| census(nic).created).sum()
    };
    assert_eq!(created("a"), 2 * LINKS);

    fabric.pause();
    let (busy, mut futures) = (&links[..LINKS], Vec::new());
    let operations = [(Operation::Read, 1), (Operation::Write, 2)]
        .into_iter()
        .cycle();
    for ((link, offered), (operation, _)) in busy.iter().zip(operations.clone()) {
        futures.push(a.start(&**link, operation, 2, offered).await);
    }
    tokio::time::sleep(Duration::from_secs(5)).await;
    let were_waiting = futures.iter().all(|future| !future.is_ready());
    fabric.resume();

    assert!(were_waiting);
    for ((future, (_, offered)), (_, seed)) in futures.into_iter().zip(busy).zip(operations) {
        assert_holds(&only(future).await.unwrap(), seed);
        assert_holds(offered, seed);
    }
    // Each link that had work tried one other path, and nothing was destroyed.
    let counts = [created("a"), created("b"), a.queue_pairs(), b.queue_pairs()];
    assert_eq!(counts, [3 * LINKS; 4]);
}

#[tokio::test(flavor = "multi_thread")]
async fn work_leaves_a_dead_nic_long_before_the_path_timeout() {
    let fabric = Fabric::default();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, NICS, RdmaConfig::default()));
    let (offered, link) = (b.buffer(0, 4096, Access::ReadWrite).await, a.link_to(&b));
    a.round_trip(&*link, 1, &offered).await;
    let first = a.paths().into_iter().find(|path| path.bytes > 0).unwrap();
    for nic in 0..NICS {
        fabric.set(&format!("a{nic}"), &first.remote_nic, Condition::Silent);
    }

    a.round_trip(&*link, 2, &offered).await;
    assert_eq!(fabric.deliver_lingering_writes(), 0);
    let reason = a.paths().into_iter().find_map(|path| path.reason).unwrap();
    let seconds = reason
        .trim_start_matches("no answer for ")
        .trim_end_matches('s');
    assert!(seconds.parse::<f64>().unwrap() < 7.0, "{reason}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_that_is_gone_is_not_waited_for_like_a_pause() {
    let fabric = Fabric::default();
    let config = RdmaConfig {
        timeout: 2 * TIMEOUT,
        path_timeout: TIMEOUT / 2,
        ..RdmaConfig::default()
    };
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 1, config.clone()));
    let (offered, link) = (b.buffer(0, 64, Access::ReadWrite).await, a.link_to(&b));
    a.round_trip(&*link, 1, &offered).await;
    fabric.set("a0", "b0", Condition::Silent);
    b.shutdown().await;

    let read = only(a.start(&*link, Operation::Read, 2, &offered).await);
    let read = tokio::time::timeout(config.path_timeout, read).await;
    assert!(
        matches!(read, Ok(Err(Error::Unreachable { .. }))),
        "{read:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_link_finds_the_only_cable() {
    let fabric = Fabric::default();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 3, RdmaConfig::default()));
    for (from, to) in (0..9).map(|n| (n / 3, n % 3)).filter(|&it| it != (0, 2)) {
        fabric.set(&format!("a{from}"), &format!("b{to}"), Condition::Silent);
    }
    let (offered, link) = (b.buffer(0, 64, Access::ReadWrite).await, a.link_to(&b));
    a.round_trip(&*link, 1, &offered).await;
    assert_eq!(count(&a, PathState::Live), 1);
}
