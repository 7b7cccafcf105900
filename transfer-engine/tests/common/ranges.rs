//! Peers reach only what is on offer.

use te_testkit::{TIMEOUT, eventually};
use transfer_engine::{Operation, Request, Span, TransferError};

use super::{Offer, Order, POOL, Rig, UNTOUCHED, assert_matches, run};

pub(crate) async fn bad_ranges_fail_alone_and_touch_nothing(rig: Rig) {
    let (initiator, mut target, peer) = rig.connect().await;
    let (read_only, local, withdrawn) = (17..18, 19..20, 21..22);
    target.order(Order::Register(read_only.clone(), Offer::ReadOnly));
    target.order(Order::Register(local.clone(), Offer::Local));
    target.order(Order::Register(withdrawn.clone(), Offer::ReadWrite));
    // The handle still lists this region, so it is the target that has to refuse.
    initiator
        .assert_reads(&peer, UNTOUCHED, withdrawn.clone())
        .await;
    target.order(Order::Unregister(withdrawn.clone(), UNTOUCHED));

    let (start, end) = (initiator.addr(POOL.start), initiator.addr(POOL.end));
    let half_good = [Span::new(0, end - 8, 8), Span::new(8, 0, 8)];
    let mut bad = vec![
        initiator.write(9, withdrawn.clone()).await,
        initiator.read(withdrawn).await,
        initiator.write(9, local.clone()).await,
        initiator.read(local).await,
        initiator.write(9, read_only.clone()).await,
        Request::with_spans(Operation::Write, initiator.blank(16).await, half_good),
    ];
    for addr in [0, start - 1, end - 15, u64::MAX - 7] {
        for operation in [Operation::Read, Operation::Write] {
            bad.push(Request::new(operation, initiator.blank(16).await, addr));
        }
    }
    let (mut requests, good) = (Vec::new(), 1..bad.len() + 1);
    for (request, page) in bad.into_iter().zip(good.clone()) {
        requests.extend([request, initiator.write(5, page..page + 1).await]);
    }

    let outcomes = peer.submit(requests).await;
    assert_eq!(outcomes.len(), 2 * good.len());
    for (index, outcome) in outcomes.into_iter().enumerate() {
        match index % 2 {
            0 => assert_matches!(outcome.result(), Err(TransferError::OutOfRange { .. })),
            _ => drop(initiator.landed(outcome)),
        }
    }
    target.assert_only(good, 5);
    initiator.assert_reads(&peer, UNTOUCHED, read_only).await;
}

pub(crate) async fn regions_come_and_go_under_an_open_handle(rig: Rig) {
    let (initiator, mut target, peer) = rig.connect().await;
    let pages = 19..21;
    for seed in 1..=3 {
        // Over RDMA the region has new keys each time.
        target.order(Order::Register(pages.clone(), Offer::ReadWrite));
        initiator.assert_writes(&peer, seed, pages.clone()).await;
        target.assert_only(pages.clone(), seed);
        target.order(Order::Unregister(pages.clone(), UNTOUCHED));
    }

    target.order(Order::Register(pages.clone(), Offer::ReadOnly));
    let write = run(&peer, initiator.write(4, pages.clone()).await).await;
    assert_matches!(initiator.failed(&write), TransferError::OutOfRange { .. });
    initiator.assert_reads(&peer, UNTOUCHED, pages).await;
}

pub(crate) async fn unregistering_cuts_off_a_write_in_flight(rig: Rig) {
    let (initiator, mut target, peer) = rig.connect().await;
    let write = initiator.endless(Operation::Write, initiator.buffer(1, POOL).await);
    let write = peer.submit(vec![write]);
    eventually(TIMEOUT, || target.ask(&Order::Check(POOL, 1)) == "ok");

    target.order(Order::Unregister(POOL, 2));
    assert_matches!(
        initiator.failed(&write.await[0]),
        TransferError::OutOfRange { .. }
    );
    target.assert_only(POOL, 2);
}
