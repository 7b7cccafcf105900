//! Registering and unregistering.

use std::{pin::pin, time::Duration};

use tokio::time::timeout;
use transport_core::{Access, Buffer, Error, Operation, Request, Transport};

use super::{Cluster, MIB, peer, support::only};
use crate::{
    RdmaConfig,
    device::sim::{Condition, Fabric},
};

fn in_chunks_of(max_region_bytes: u64) -> RdmaConfig {
    RdmaConfig {
        max_region_bytes,
        ..RdmaConfig::default()
    }
}

#[tokio::test]
async fn transfers_cross_the_ends_of_chunks() {
    let fabric = Fabric::default();
    let a = peer(&fabric, "a", 1, in_chunks_of(70_001));
    let b = peer(&fabric, "b", 1, in_chunks_of(100_000));
    let offered = b.buffer(0, 450_000, Access::ReadWrite).await;
    let lengths: Vec<_> = b.descriptor().buffers.iter().map(|b| b.length).collect();
    assert_eq!(lengths, [100_000, 100_000, 100_000, 100_000, 50_000]);
    let continues: Vec<_> = b.descriptor().buffers.iter().map(|b| b.continues).collect();
    assert_eq!(continues, [false, true, true, true, true]);
    a.round_trip(&*a.link_to(&b), 1, &offered).await;
}

#[tokio::test]
async fn a_chunk_that_fails_leaves_nothing_registered() {
    let fabric = Fabric::default();
    let node = peer(&fabric, "a", 1, in_chunks_of(4096));
    fabric.limit_regions(4);
    let buffer = Buffer::allocate(8 * 4096, Access::ReadWrite).unwrap();

    let error = node.register(&[buffer.region().clone()]).await.unwrap_err();
    assert!(
        error.to_string().contains("on a0 (is `ulimit -l`"),
        "{error}"
    );
    assert_eq!((fabric.regions(), node.descriptor().buffers.len()), (0, 0));
}

#[tokio::test]
async fn unregistering_waits_for_the_batches_on_the_region() {
    let config = RdmaConfig {
        path_timeout: Duration::from_secs(10),
        ..RdmaConfig::default()
    };
    let cluster = Cluster::warm(config).await;
    cluster.set_cables(Condition::Silent);
    let local = cluster.a.buffer(1, MIB, Access::Local).await;
    let regions = [local.region().clone()];
    let addr = cluster.offered.addr();
    let future = cluster.link.transfer(vec![Request::read(local, addr)]);

    let mut unregister = pin!(cluster.a.unregister(&regions));
    let moment = Duration::from_millis(100);
    assert!(timeout(moment, &mut unregister).await.is_err());
    future.cancel();
    unregister.await.unwrap();

    let again = future.await.remove(0).into_request();
    let error = only(cluster.link.transfer(vec![again])).await.unwrap_err();
    assert!(matches!(error, Error::NotRegistered { .. }), "{error}");
}

#[tokio::test]
async fn a_later_region_is_reached_after_an_update() {
    let Cluster { a, b, link, .. } = Cluster::warm(RdmaConfig::default()).await;
    let later = b.buffer(0, 64, Access::ReadWrite).await;
    let early = a.start(&*link, Operation::Read, 1, &later).await;
    assert!(matches!(only(early).await, Err(Error::OutOfRange { .. })));
    link.update(b.descriptor().into());
    a.round_trip(&*link, 1, &later).await;
}

#[tokio::test]
async fn shutdown_leaves_no_region_and_no_queue_pair() {
    let cluster = Cluster::warm(RdmaConfig::default()).await;
    for node in [&cluster.a, &cluster.b] {
        node.shutdown().await;
        assert_eq!(node.queue_pairs(), 0);
    }
    assert_eq!(cluster.fabric.regions(), 0);
}
