//! The engine on RDMA devices.

#![cfg(feature = "rdma")]

#[allow(unsafe_code)]
mod chunks;
#[path = "../common/mod.rs"]
mod common;
#[allow(unsafe_code)]
mod numa;
mod rails;
mod resets;

use common::{POOL, Rig, Setup, Target, UNTOUCHED, assert_matches, capture_logs, logged, run};
use te_testkit::{TIMEOUT, eventually, lab};
use transfer_engine::{Access, Buffer, Error, Protocol, Request, TransferError};

const PAGE: usize = 8 << 10;
/// What `auto` comes to for a peer on another host.
const BETWEEN_HOSTS: &str = "rdma,tcp";

common::scenarios!(
    #[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
    on rig("rdma", "rdma", Protocol::Rdma)
);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn auto_takes_rdma_and_notices_a_restart() {
    let (initiator, mut target, peer) = rig(BETWEEN_HOSTS, "auto", Protocol::Rdma).connect().await;
    assert_eq!(peer.protocol(), Protocol::Rdma);
    initiator.assert_reads(&peer, UNTOUCHED, POOL).await;
    assert_eq!(initiator.engine.queue_pairs(), 1);

    let unregistered = Buffer::allocate(PAGE, Access::Local).unwrap();
    let read = run(&peer, Request::read(unregistered, initiator.addr(1))).await;
    read.result().unwrap();
    assert_eq!(read.protocol(), Some(Protocol::Tcp));

    common::restarts::assert_restart_is_noticed(&initiator, &mut target).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn auto_takes_tcp_when_either_end_lacks_rdma() {
    let (initiator, _target, peer) = rig("tcp", "auto", Protocol::Tcp).connect().await;
    initiator.assert_reads(&peer, UNTOUCHED, POOL).await;

    let (initiator, target, peer) = rig("auto", "tcp", Protocol::Tcp).connect().await;
    initiator.assert_reads(&peer, UNTOUCHED, POOL).await;
    let log = logged(&target.name);
    assert!(
        log.contains("using tcp, since") && log.contains("offers no RDMA device"),
        "{log}"
    );

    let strict = rig("rdma", "tcp", Protocol::Rdma).initiator().await;
    let opened = strict.engine.open(&target.name).await;
    assert_matches!(
        opened,
        Err(Error::Transfer(TransferError::Unsupported { .. }))
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn auto_takes_tcp_when_no_rdma_path_works() {
    let mut unwired = rig(BETWEEN_HOSTS, "auto", Protocol::Tcp);
    // Only the guest is known to have two devices with no cable between them. Elsewhere a target
    // that accepts no queue pair stands in.
    match lab::is_guest() {
        true => unwired.far.device = lab::side_b().remove(1),
        false => unwired.far.accepts_queue_pairs = false,
    }
    let mut target = Target::start(&unwired.far);
    let initiator = unwired.initiator().await;
    let peer = initiator.open(&target).await;
    for seed in [1, 2] {
        initiator.assert_writes(&peer, seed, POOL).await;
        target.assert_only(POOL, seed);
    }
    assert_eq!(peer.protocol(), Protocol::Tcp);
    let log = logged(&target.name);
    assert_eq!(log.matches("falling back to tcp").count(), 1, "{log}");
    assert!(log.contains("no RDMA path works"), "{log}");

    let strict = rig("rdma", "auto", Protocol::Rdma).initiator().await;
    let write = run(&strict.open(&target).await, strict.write(3, POOL).await).await;
    assert_matches!(strict.failed(&write), TransferError::Unreachable { .. });
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn auto_leaves_rdma_while_the_cable_is_out_and_then_returns() {
    let (over_rdma, mut target, peer) = rig(BETWEEN_HOSTS, "auto", Protocol::Rdma).connect().await;
    over_rdma.assert_writes(&peer, 1, POOL).await;

    // A host's own cables are left alone, so there the same data stays on RDMA.
    let (pulled, mut meanwhile) = (lab::PulledCable::in_guest(), over_rdma.clone());
    if pulled.is_some() {
        meanwhile.protocol = Protocol::Tcp;
    }
    meanwhile.assert_writes(&peer, 2, POOL).await;
    drop(pulled);
    eventually(TIMEOUT, || peer.protocol() == Protocol::Rdma);
    over_rdma.assert_reads(&peer, 2, POOL).await;
    target.assert_only(POOL, 2);
    let log = logged(&target.name);
    assert_eq!(log.contains("back on rdma"), lab::is_guest(), "{log}");
}

/// Two ends of the first cable, with these protocol settings.
fn rig(near: &str, far: &str, protocol: Protocol) -> Rig {
    capture_logs();
    Rig {
        near: Setup::new(near, &lab::side_a()[0], PAGE),
        far: Setup::new(far, &lab::side_b()[0], PAGE),
        protocol,
    }
}
