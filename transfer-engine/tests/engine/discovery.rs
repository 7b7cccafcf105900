//! Names, and metadata stores that fail.

use std::time::Duration;

use te_testkit::{Redis, eventually};
use tokio::{sync::watch, task::JoinHandle};
use transfer_engine::{
    Access, Buffer, Engine, Error, Peer, Request, Transfer, TransferError, TransferTable, metadata,
};

use crate::{
    common::{Initiator, Offer, Order, Rig, Target, UNTOUCHED, assert_matches, run},
    tcp,
};

/// Many heartbeats, for a loaded machine, yet far less than a lease.
const REPAIR: Duration = Duration::from_secs(8);

#[tokio::test(flavor = "multi_thread")]
async fn transfers_go_on_while_redis_is_flushed_frozen_and_restarted() {
    let mut redis = Redis::start();
    let rig = tcp().with_store(&redis.url());
    let (initiator, mut target, peer) = rig.connect().await;
    let mut load = Load::start(&initiator, &peer);
    let keys = ["EXISTS", "mooncake/rpc_meta/target", "mooncake/ram/target"];

    load.assert_goes_on().await;
    redis.flush();
    load.assert_goes_on().await;
    eventually(REPAIR, || redis.cli(&keys) == "2");

    redis.process().freeze();
    assert_known_peer_works(&initiator, &mut target, &peer).await;
    load.assert_goes_on().await;

    redis.restart();
    load.assert_goes_on().await;
    eventually(REPAIR, || redis.cli(&keys) == "2");
    let record = redis.cli(&["GET", "mooncake/ram/target"]);
    assert!(record.contains(&initiator.addr(19).to_string()), "{record}");
    assert_newcomer_finds(&rig, &target).await;
    load.assert_goes_on().await;
}

#[cfg(feature = "etcd")]
#[tokio::test(flavor = "multi_thread")]
async fn transfers_go_on_while_the_etcd_leader_is_frozen() {
    let mut etcd = te_testkit::Etcd::cluster(3);
    let rig = tcp().with_store(&etcd.url());
    let (initiator, mut target, peer) = rig.connect().await;
    let mut load = Load::start(&initiator, &peer);

    load.assert_goes_on().await;
    let frozen = etcd.freeze_leader();
    load.assert_goes_on().await;
    assert_known_peer_works(&initiator, &mut target, &peer).await;

    assert_ne!(etcd.leader(), frozen);
    let location = etcd.url().parse().unwrap();
    let directory = metadata::Directory::connect(&location, metadata::Config::default());
    let directory = directory.await.unwrap();
    te_testkit::eventually_async(te_testkit::TIMEOUT, async || {
        let record = directory.descriptor_fresh("target").await;
        record.is_ok_and(|record| record.buffers.len() == 2)
    })
    .await;
    assert_newcomer_finds(&rig, &target).await;
    etcd.thaw();
    load.assert_goes_on().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_in_redis_is_refused_while_held_and_taken_from_the_dead() {
    assert_name_is_exclusive(&Redis::start().url()).await;
}

#[cfg(feature = "etcd")]
#[tokio::test(flavor = "multi_thread")]
async fn a_name_in_etcd_is_refused_while_held_and_taken_from_the_dead() {
    assert_name_is_exclusive(&te_testkit::Etcd::start().url()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_shuts_down_gives_up_its_name() {
    let redis = Redis::start();
    let rig = tcp().with_store(&redis.url());
    let engine = Engine::start(rig.far.config()).await.unwrap();
    assert_eq!(redis.cli(&["DBSIZE"]), "2");
    engine.shutdown().await;
    assert_eq!(redis.cli(&["DBSIZE"]), "0");

    let opened = rig.initiator().await.engine.open("target").await;
    assert_matches!(
        opened,
        Err(Error::Metadata(metadata::Error::NotFound { .. }))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kept_peer_gives_way_to_a_new_incarnation_only_after_a_failure_is_reported() {
    let rig = tcp().with_store("memory://kept-peer");
    let start = async || {
        let target = Engine::start(rig.far.config()).await.unwrap();
        let offered = target.allocate(1, Access::ReadWrite).await.unwrap();
        let page = Buffer::allocate(1, Access::Local).unwrap();
        (target, vec![Request::write(page, offered.addr())])
    };
    let engine = Engine::start(rig.near.config()).await.unwrap();
    let (first, write) = start().await;
    let kept = engine.peer("target").await.unwrap();
    assert_eq!(kept, engine.open("target").await.unwrap());

    first.shutdown().await;
    let (second, second_write) = start().await;
    let table = TransferTable::default();
    let id = table.start(kept.clone(), write).unwrap();
    eventually(te_testkit::TIMEOUT, || !table.is_pending(id));
    assert_eq!(kept, engine.peer("target").await.unwrap());
    let mut transfer = table.take(id).unwrap();
    for _ in 0..2 {
        let failed = transfer.finish().await;
        assert_matches!(failed, Err(Error::Transfer(TransferError::Stale { .. })));
    }
    assert!(table.take(id).is_err());

    let found = engine.peer("target").await.unwrap();
    assert_eq!(found.incarnation(), Some(second.incarnation()));
    Transfer::start(found, second_write).finish().await.unwrap();
    let address = second.address().to_string();
    let earlier = engine.open_exact(&address, first.incarnation()).await;
    assert_matches!(earlier, Err(Error::Transfer(TransferError::Stale { .. })));
}

async fn assert_name_is_exclusive(url: &str) {
    let rig = tcp().with_store(url);
    let mut holder = Target::start(&rig.far);
    let rival = Engine::start(rig.far.config()).await;
    assert_matches!(
        rival,
        Err(Error::Metadata(metadata::Error::NameTaken { .. }))
    );
    assert_newcomer_finds(&rig, &holder).await;

    // The dead holder's lease has most of its 15 s left.
    holder.process.kill();
    assert_newcomer_finds(&rig, &Target::start(&rig.far)).await;
}

/// Opening the peer again works, and so does a region that the store has never heard of.
async fn assert_known_peer_works(initiator: &Initiator, target: &mut Target, peer: &Peer) {
    assert_eq!(&initiator.open(target).await, peer);
    target.order(Order::Register(19..20, Offer::ReadOnly));
    initiator.assert_reads(peer, UNTOUCHED, 19..20).await;
}

async fn assert_newcomer_finds(rig: &Rig, target: &Target) {
    let newcomer = rig.initiator().await;
    let peer = newcomer.open(target).await;
    newcomer.assert_reads(&peer, UNTOUCHED, 9..10).await;
}

/// Writes a page and reads it back, over and over. One failure ends it.
struct Load {
    rounds: watch::Receiver<u64>,
    task: JoinHandle<()>,
}

impl Load {
    fn start(initiator: &Initiator, peer: &Peer) -> Self {
        let (initiator, peer) = (initiator.clone(), peer.clone());
        let (count, rounds) = watch::channel(0);
        let task = tokio::spawn(async move {
            for seed in 1.. {
                let write = initiator.write(seed, 1..2).await;
                let written = initiator.landed(run(&peer, write).await);
                let read = initiator.landed(run(&peer, initiator.read(1..2).await).await);
                assert!(written.bytes() == read.bytes());
                let regions = [written.region().clone(), read.region().clone()];
                initiator.engine.unregister(&regions).await.unwrap();
                count.send_replace(seed);
            }
        });
        Self { rounds, task }
    }

    async fn assert_goes_on(&mut self) {
        let goal = *self.rounds.borrow() + 20;
        let reached = self.rounds.wait_for(|&rounds| rounds >= goal).await;
        reached.expect("a transfer failed");
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.task.abort();
    }
}
