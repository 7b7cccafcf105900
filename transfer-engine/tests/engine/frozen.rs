//! A peer stops in the middle of a transfer, and goes on after the caller has given up.

use std::{ptr::NonNull, time::Duration};

use te_testkit::{TIMEOUT, assert_pattern, pattern};
use tokio::sync::oneshot;
use transfer_engine::{Access, Buffer, Memory, Operation, Peer, TransferError, TransferFuture};

use crate::{
    common::{Initiator, Offer, Order, POOL, Target, UNTOUCHED, assert_matches, run},
    tcp,
};

const CANARY: u64 = 99;
const MOMENT: Duration = Duration::from_millis(100);

#[tokio::test(flavor = "multi_thread")]
async fn a_read_that_timed_out_leaves_its_buffer_alone() {
    let mut rig = tcp();
    rig.near.timeout = Duration::from_secs(3);
    let (initiator, target, peer) = rig.connect().await;
    let buffer = initiator.buffer(1, POOL).await;
    let outcome = stall_a_read(&initiator, &target, &peer, buffer)
        .await
        .await
        .remove(0);
    assert_matches!(initiator.failed(&outcome), TransferError::TimedOut { .. });

    let mut buffer = outcome.into_buffer();
    assert_canary_survives(&initiator, &target, &peer, buffer.bytes_mut().unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_read_leaves_its_buffer_alone() {
    let (initiator, target, peer) = tcp().connect().await;
    let read = stall_a_read(&initiator, &target, &peer, initiator.buffer(1, POOL).await).await;
    read.cancel();
    let outcome = read.wait().remove(0);
    assert_matches!(initiator.failed(&outcome), TransferError::Cancelled);

    let mut buffer = outcome.into_buffer();
    assert_canary_survives(&initiator, &target, &peer, buffer.bytes_mut().unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_read_gives_foreign_memory_back_and_leaves_it_alone() {
    let (initiator, target, peer) = tcp().connect().await;
    let mut tensor = vec![0_u8; POOL.len() * initiator.page];
    let (owner, mut released) = oneshot::channel::<()>();
    let start = NonNull::new(tensor.as_mut_ptr()).unwrap();
    // SAFETY: `tensor` is neither used nor freed until `owner` has been dropped.
    let memory = unsafe { Memory::from_raw(start, tensor.len()) }.unwrap();
    let buffer = Buffer::new(memory.with_owner(owner), Access::Local);

    let read = stall_a_read(&initiator, &target, &peer, buffer).await;
    assert_eq!(
        released.try_recv(),
        Err(oneshot::error::TryRecvError::Empty)
    );
    drop(read);
    let released = tokio::time::timeout(TIMEOUT / 2, released).await;
    assert_matches!(released, Ok(Err(_)));

    assert_pattern(UNTOUCHED, initiator.addr(POOL.start), &tensor[..1024]);
    assert_canary_survives(&initiator, &target, &peer, &mut tensor).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unconfirmed_write_neither_succeeds_nor_fails_for_good() {
    let (initiator, target, peer) = tcp().connect().await;
    initiator.assert_reads(&peer, UNTOUCHED, 1..2).await;
    target.process.freeze();

    let write = peer.submit(vec![initiator.write(1, 1..2).await]);
    assert!(!write.wait_ready(5 * MOMENT));
    write.cancel();
    let error = initiator.failed(&write.await[0]);
    assert!(error.is_outcome_unknown(), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_range_is_not_blamed_when_the_peer_cannot_be_asked_about_it() {
    let (initiator, mut target, peer) = tcp().connect().await;
    target.order(Order::Register(19..20, Offer::ReadWrite));
    target.process.freeze();

    let read = peer.submit(vec![initiator.read(19..20).await]);
    assert!(!read.wait_ready(MOMENT));
    read.cancel();
    assert_matches!(read.await[0].result(), Err(TransferError::Cancelled));

    target.process.kill();
    let read = run(&peer, initiator.read(19..20).await).await;
    assert_matches!(read.result(), Err(TransferError::Unreachable { .. }));
}

#[tokio::test(flavor = "multi_thread")]
async fn shutting_down_fails_all_that_waits_for_a_frozen_peer() {
    let (initiator, target, peer) = tcp().connect().await;
    let sent = stall_a_read(&initiator, &target, &peer, initiator.buffer(1, POOL).await).await;
    let unlisted = peer.submit(vec![initiator.read(19..20).await]);
    assert!(!unlisted.wait_ready(MOMENT));

    initiator.engine.shutdown().await;
    assert!(unlisted.wait_ready(TIMEOUT / 2));
    assert_matches!(unlisted.await[0].result(), Err(TransferError::Closed));
    assert_matches!(initiator.failed(&sent.await[0]), TransferError::Closed);
}

async fn stall_a_read(
    initiator: &Initiator,
    target: &Target,
    peer: &Peer,
    buffer: Buffer,
) -> TransferFuture {
    let read = peer.submit(vec![initiator.endless(Operation::Read, buffer)]);
    // This passes between the frames of the first, which by then is under way.
    initiator.assert_reads(peer, UNTOUCHED, POOL).await;
    target.process.freeze();
    assert!(!read.is_ready());
    read
}

async fn assert_canary_survives(
    initiator: &Initiator,
    target: &Target,
    peer: &Peer,
    bytes: &mut [u8],
) {
    pattern(CANARY, 0, bytes);
    target.process.thaw();
    // This uses both connections, so the old replies have come or been fenced when it ends.
    initiator.assert_reads(peer, UNTOUCHED, POOL).await;
    assert_pattern(CANARY, 0, bytes);
}
