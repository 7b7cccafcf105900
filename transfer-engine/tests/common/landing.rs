//! What a result promises about the target's memory.

use te_testkit::{TIMEOUT, eventually};
use transfer_engine::{LinkToken, Operation, Request, TransferError};

use super::{Order, POOL, Rig, Target, UNTOUCHED, assert_matches, run};

pub(crate) async fn a_write_has_landed_when_it_completes_or_is_announced(rig: Rig) {
    let (initiator, mut target, peer) = rig.connect().await;
    for seed in 1..=6 {
        // Pieces that end nowhere near a page's end, or one long request.
        let piece = [initiator.page / 3, 3 * initiator.page + 1, usize::MAX][seed as usize % 3];
        let pieces = initiator.buffer(seed, POOL).await.into_chunks(piece);
        let addrs = (initiator.addr(POOL.start)..).step_by(piece.min(1 << 30));
        let writes = pieces
            .zip(addrs)
            .map(|(piece, addr)| Request::write(piece, addr));

        let is_announced = seed > 3;
        if is_announced {
            target.tell(&Order::CheckNotified(POOL));
        }
        let outcomes = peer.submit(writes.collect()).await;
        match is_announced {
            true => peer.notify("seed", &seed.to_string()).await.unwrap(),
            false => target.tell(&Order::Check(POOL, seed)),
        }
        assert_eq!(target.hear(), "ok");
        for outcome in outcomes {
            initiator.landed(outcome);
        }
    }
    target.assert_only(POOL, 6);
    initiator.assert_reads(&peer, 6, POOL).await;
}

pub(crate) async fn dead_and_frozen_peers_do_not_hold_up_a_healthy_one(rig: Rig) {
    let (initiator, mut healthy, to_healthy) = rig.connect().await;
    let (mut dead, frozen) = (Target::start(&rig.far), Target::start(&rig.far));
    let (to_dead, to_frozen) = (initiator.open(&dead).await, initiator.open(&frozen).await);
    dead.process.kill();
    frozen.process.freeze();

    let mut requests = Vec::new();
    for page in 1..4 {
        for peer in [&to_frozen, &to_dead, &to_healthy] {
            requests.push((peer, initiator.write(7, page..page + 1).await));
        }
    }
    let addr = |request: &Request| request.buffer().addr();
    let buffers: Vec<_> = requests.iter().map(|(_, request)| addr(request)).collect();
    let batch = initiator.engine.submit(requests);

    eventually(TIMEOUT / 2, || healthy.ask(&Order::Check(1..4, 7)) == "ok");
    initiator.assert_reads(&to_healthy, 7, 1..4).await;
    assert!(!batch.is_ready());

    frozen.process.thaw();
    let outcomes = batch.await;
    assert!(
        outcomes
            .iter()
            .map(|outcome| outcome.buffer().addr())
            .eq(buffers)
    );
    for (index, outcome) in outcomes.into_iter().enumerate() {
        match index % 3 {
            1 => assert_matches!(
                initiator.failed(&outcome),
                TransferError::Unreachable { .. }
            ),
            _ => drop(initiator.landed(outcome)),
        }
    }
}

pub(crate) async fn a_fenced_token_lands_nothing_more(rig: Rig) {
    let (initiator, mut target, peer) = rig.connect().await;
    let token = LinkToken {
        epoch: 1,
        serial: 1,
    };
    let writer = peer.with_token(token).unwrap();
    let write = initiator.endless(Operation::Write, initiator.buffer(1, POOL).await);
    let write = writer.submit(vec![write]);
    eventually(TIMEOUT, || target.ask(&Order::Check(POOL, 1)) == "ok");

    target.order(Order::Fence(token, UNTOUCHED));
    let late = run(&writer, initiator.write(2, 1..2).await).await;
    for outcome in [write.await.remove(0), late] {
        assert_matches!(
            initiator.failed(&outcome).reason(),
            TransferError::Fenced { .. }
        );
    }
    initiator.assert_reads(&peer, UNTOUCHED, POOL).await;
}
