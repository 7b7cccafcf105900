//! A handle is for one incarnation of its peer.

use te_testkit::Redis;
use transfer_engine::{Error, TransferError};

use super::{Initiator, POOL, Rig, Target, UNTOUCHED, assert_matches, run};

pub(crate) async fn a_restart_on_the_same_ports_is_noticed(rig: Rig) {
    let (initiator, mut target, _) = rig.connect().await;
    assert_restart_is_noticed(&initiator, &mut target).await;
}

pub(crate) async fn a_restart_on_another_data_port_is_noticed(rig: Rig) {
    let (initiator, mut target, _) = rig.connect().await;
    target.move_data_port();
    assert_restart_is_noticed(&initiator, &mut target).await;
}

pub(crate) async fn a_restart_under_a_name_is_noticed_on_any_ports(rig: Rig) {
    let redis = Redis::start();
    let (initiator, mut target, _) = rig.with_store(&redis.url()).connect().await;
    assert_restart_is_noticed(&initiator, &mut target).await;
    target.move_peer_port();
    target.move_data_port();
    assert_restart_is_noticed(&initiator, &mut target).await;
}

pub(crate) async fn assert_restart_is_noticed(initiator: &Initiator, target: &mut Target) {
    let used = initiator.open(target).await;
    initiator.assert_writes(&used, 1, 1..2).await;
    // Handles with tokens share nothing, so each has to find out for itself.
    let [unused, notified, probed] = [1, 2, 3].map(|serial| {
        let token = transfer_engine::LinkToken { epoch: 1, serial };
        used.with_token(token).unwrap()
    });
    target.restart();

    for old in [&used, &unused] {
        let outcome = run(old, initiator.write(2, POOL).await).await;
        assert_matches!(
            initiator.failed(&outcome).reason(),
            TransferError::Stale { .. }
        );
    }
    let again = run(&used, initiator.write(2, POOL).await).await;
    assert_matches!(again.result(), Err(TransferError::Stale { .. }));
    for result in [notified.notify("seed", "2").await, probed.probe().await] {
        assert_matches!(result, Err(Error::Transfer(TransferError::Stale { .. })));
    }
    target.assert_only(POOL, UNTOUCHED);

    let new = initiator.open(target).await;
    assert_ne!(new.incarnation(), used.incarnation());
    initiator.assert_writes(&new, 3, 1..2).await;
    // The stale notify would come first, and name the wrong seed.
    new.notify("seed", "3").await.unwrap();
    target.order(super::Order::CheckNotified(1..2));
}
