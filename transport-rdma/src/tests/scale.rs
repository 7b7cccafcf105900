//! How many queue pairs links hold: at rest, when busy, and in a large cluster.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use te_testkit::{TIMEOUT, eventually_async};
use transport_core::{Access, Buffer, Link, LinkToken, Operation, Remote, Request, Transport};

use super::{
    MIB, peer,
    support::{Peer, assert_holds, only},
};
use crate::{RdmaConfig, device::sim::Fabric};

const NICS: usize = 8;

/// What a store client opens to a donor: a link for reads, and one with a token for writes.
fn links_of_a_client(client: &Peer, donor: &Peer, serial: u64) -> [(Operation, Arc<dyn Link>); 2] {
    let reader = Remote::new(donor.descriptor()).with_handshake(donor.port.clone());
    let writer = reader.clone().with_token(LinkToken { epoch: 1, serial });
    [(Operation::Read, reader), (Operation::Write, writer)]
        .map(|(operation, remote)| (operation, client.open(remote).unwrap()))
}

/// The whole mesh of 128 hosts with 8 ranks each would take 8,192 worker threads and two million
/// links. So this runs one rank in full, and a second node plays its 1,023 peers: each of the two
/// opens and accepts as many links as a rank does. Links share nothing by peer.
///
/// The memory prefers no NIC, so each link needs one connection and asks for several more. Memory
/// in several locations would need one for each pair. And 1,023 real peers would each have their
/// own allowance of extras, so only the next test reaches a target's limit on them.
#[tokio::test(flavor = "multi_thread")]
async fn one_rank_of_1024_reads_writes_and_serves_all_the_others_on_default_settings() {
    const RANKS: usize = 8;
    const PEERS: u64 = 128 * RANKS as u64 - 1;
    const AT_ONCE: u64 = 8;
    let fabric = Fabric::default();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, NICS, RdmaConfig::default()));

    let use_peers = async |(client, donor, first): (&Peer, &Peer, u64)| {
        let offered = donor.buffer(first + 1, MIB, Access::ReadWrite).await;
        let mut local = client.buffer(0, MIB, Access::Local).await;
        let mut links = Vec::new();
        for serial in (first..PEERS).step_by(AT_ONCE as usize) {
            for (operation, link) in links_of_a_client(client, donor, serial) {
                let request = Request::new(operation, local, offered.addr());
                local = only(link.transfer(vec![request])).await.unwrap();
                links.push(link);
            }
        }
        assert_holds(&local, first + 1);
        links
    };
    let streams = (0..AT_ONCE).flat_map(|first| [(&a, &b, first), (&b, &a, first)]);
    let links = join_all(streams.map(use_peers)).await;

    // An engine leaves RDMA only for a link that is unhealthy.
    let healthy = links.iter().flatten().filter(|it| it.health().is_ok());
    assert_eq!(healthy.count() as u64, 2 * 2 * PEERS);
    assert!(a.paths().iter().all(|path| path.reason.is_none()));
    // One at each end of each link, and each NIC's allowance of extras at each end.
    let (least, extras) = (2 * 2 * PEERS as usize, 2 * NICS * 512);
    assert!((least..=least + extras).contains(&a.queue_pairs()));
    for nic in 0..NICS {
        // A ConnectX holds 131,072 for all its ranks.
        let most = fabric.census(&format!("a{nic}")).most;
        assert!(RANKS * most < 131_072 / 4, "{most}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn extra_connections_leave_a_target_room_for_every_peer() {
    let fabric = Fabric::default();
    let config = RdmaConfig {
        max_accepted_queue_pairs: 32,
        ..RdmaConfig::default()
    };
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, NICS, config.clone()));
    let offered = b.buffer(0, 64, Access::ReadWrite).await;
    let greedy = stream::iter(0..16).then(async |seed| {
        let link = a.link_to(&b);
        a.round_trip(&*link, seed, &offered).await;
        // Asks for all 64 paths.
        link.transfer(Vec::new()).await;
        link
    });
    let _links: Vec<_> = greedy.collect().await;
    eventually_async(TIMEOUT, async || b.queue_pairs() == 32).await;
    assert!(a.paths().iter().all(|path| path.reason.is_none()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_path_uses_four_queue_pairs_and_then_gives_three_back() {
    let fabric = Fabric::default();
    let config = RdmaConfig {
        window_bytes: 1024,
        slice_bytes: 256,
        idle_timeout: Duration::from_secs(1),
        ..RdmaConfig::default()
    };
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 1, config.clone()));
    let (offered, link) = (b.buffer(0, 1 << 16, Access::ReadWrite).await, a.link_to(&b));
    let carry = async || {
        a.round_trip(&*link, fastrand::u64(..), &offered).await;
        fabric.carrying_queue_pairs() == 4
    };
    eventually_async(TIMEOUT, carry).await;
    eventually_async(TIMEOUT, async || {
        (a.queue_pairs(), b.queue_pairs()) == (1, 1)
    })
    .await;
    a.round_trip(&*link, 1, &offered).await;
}

#[tokio::test]
async fn neighbours_in_the_peer_share_work_requests() {
    const PAGE: usize = 4096;
    let fabric = Fabric::default();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 1, RdmaConfig::default()));
    let (offered, link) = (
        b.buffer(1, 64 * PAGE, Access::ReadOnly).await,
        a.link_to(&b),
    );
    let expected = offered.to_vec().unwrap();
    // With neighbours here too they go by 64 KiB, and otherwise in fours.
    for (local_step, remote_step, work_requests) in [(1, 1, 2), (2, 1, 8), (1, 2, 32)] {
        let pages = a
            .buffer(0, 64 * PAGE, Access::Local)
            .await
            .into_chunks(PAGE);
        let offsets = (0..32).map(|page| page * remote_step * PAGE);
        let read = |(page, at): (Buffer, usize)| Request::read(page, offered.addr() + at as u64);
        let reads = pages.step_by(local_step).zip(offsets.clone()).map(read);

        let before = fabric.census("a0").work_requests;
        for (outcome, at) in link
            .transfer(reads.collect())
            .await
            .into_iter()
            .zip(offsets)
        {
            assert!(outcome.into_result().unwrap().bytes().unwrap() == &expected[at..at + PAGE]);
        }
        assert_eq!(fabric.census("a0").work_requests - before, work_requests);
    }
}

#[tokio::test]
async fn a_refused_request_takes_no_neighbour_with_it() {
    let fabric = Fabric::default();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 1, RdmaConfig::default()));
    let offered = b.buffer(0, 64, Access::ReadWrite).await;
    let mut outdated = b.descriptor();
    outdated.buffers[0].length *= 2;
    let link = a.open(Remote::new(outdated).with_handshake(b.port.clone()));

    let halves = a.buffer(3, 128, Access::Local).await.into_chunks(64);
    let writes = halves
        .zip([0, 64])
        .map(|(half, at)| Request::write(half, offered.addr() + at));
    let outcomes = link.unwrap().transfer(writes.collect()).await;
    let succeeded = outcomes.iter().map(|outcome| outcome.result().is_ok());
    assert_eq!(Vec::from_iter(succeeded), [true, false]);
    assert_holds(&offered, 3);
}
