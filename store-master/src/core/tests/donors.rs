use store_protocol::Leave;

use super::*;

#[test]
fn a_lost_donor_takes_only_its_own_copies_along() {
    let mut rig = Rig::new(Config::default(), 4);
    rig.store(&["single"]);
    rig.join(offer(OTHER_DONOR, 4 * PAGE));
    rig.store_as(twice(&["double"]));
    let (_, guard) = rig.lookup(&["single", "double"]);

    rig.event(Event::Closed(DONOR));
    rig.tell(Call::Release, guard);
    let (located, _) = rig.lookup(&["single", "double"]);
    assert_eq!(statuses_of(&located), [Status::NotFound, Status::Done]);
    assert_eq!(donors_of(&located), [OTHER_DONOR]);
}

#[test]
fn a_silent_donor_gets_no_puts_and_backs_no_guards_and_is_then_cut_off() {
    let mut rig = Rig::new(no_lease(), 100);
    rig.store(&["a"]);
    rig.join(offer(OTHER_DONOR, 2 * PAGE));
    rig.stalled.insert(DONOR);

    rig.wait(Duration::from_millis(1500));
    assert_eq!(rig.lookup(&["a"]).0.sites[0].guard_micros, 500_000);
    rig.wait(Duration::from_millis(500));
    assert_eq!(rig.lookup(&["a"]).0.sites[0].guard_micros, 0);
    assert_eq!(donors_of(&rig.store(&["b", "c"])), [OTHER_DONOR]);

    rig.wait(Duration::from_millis(250));
    assert_eq!(rig.closed, [DONOR]);
    assert_eq!(rig.exists(&["a", "b"]), [false, true]);
}

#[test]
fn a_pause_of_the_master_expels_nobody_and_old_answers_back_no_guard() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["a"]);
    rig.stalled.insert(DONOR);
    rig.event(Event::Tick);

    rig.now += Duration::from_secs(3600);
    rig.thaw(DONOR);
    assert_eq!(rig.lookup(&["a"]).0.sites[0].guard_micros, 0);
    rig.event(Event::Tick);
    assert_eq!(rig.lookup(&["a"]).0.sites[0].guard_micros, 2_000_000);
}

#[test]
fn space_that_an_earlier_master_guarded_is_reused_only_when_its_guards_are_over() {
    let mut rig = Rig::without_donors(no_lease());
    let put = rig.start_put(CLIENT, &["a"], PAGE);
    rig.join(Join {
        seen_epoch: EPOCH - 1,
        guarded_micros: 2_000_000,
        ..offer(DONOR, PAGE)
    });
    let last_of_earlier_master = Id {
        epoch: EPOCH - 1,
        serial: u64::MAX,
    };
    assert!(rig.is_fenced(DONOR, last_of_earlier_master));

    rig.wait(Duration::from_millis(1750));
    assert_eq!(rig.answer(put), None);
    rig.wait(Duration::from_millis(250));
    let token = rig.located(put).token.unwrap();
    assert!(!rig.is_fenced(DONOR, token));
}

#[test]
fn a_master_whose_clock_is_behind_moves_its_epoch_past_what_a_donor_has_seen() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.join(Join {
        seen_epoch: EPOCH + 50,
        ..offer(OTHER_DONOR, PAGE)
    });
    assert_eq!(rig.closed, [DONOR]);
    assert!(rig.store(&["a"]).objects[0].version.epoch > EPOCH + 50);
}

#[test]
fn two_masters_that_move_past_the_same_epoch_share_no_version() {
    let [first, second] = [EPOCH, EPOCH + 1].map(|clock| {
        let mut rig = Rig::around(Core::new(
            no_lease(),
            clock,
            StoredRoster::Blank,
            Duration::MAX,
        ));
        rig.wait(Duration::from_millis(500));
        rig.join(Join {
            seen_epoch: EPOCH + 50,
            ..offer(DONOR, PAGE)
        });
        rig.store(&["a"]).objects[0].version
    });
    assert_ne!(first.epoch, second.epoch);
}

#[test]
fn a_donor_that_joins_again_keeps_its_copies_and_shuts_out_puts_in_flight() {
    let mut rig = Rig::new(no_lease(), 2);
    rig.store(&["old"]);
    let put = rig.start_put(CLIENT, &["a"], PAGE);
    let token = rig.located(put).token.unwrap();

    let new_connection = rig.rejoin(DONOR, 2);
    assert_eq!(rig.closed, [DONOR]);
    assert!(rig.is_fenced(new_connection, token));
    let end = rig.end_put(put, Vec::new());
    assert_eq!(rig.statuses(end), [Status::Again]);
    assert_eq!(rig.exists(&["old", "a"]), [true, false]);
}

#[test]
fn an_absent_donor_learns_on_its_return_what_was_removed_or_replaced() {
    let mut rig = Rig::new(no_lease(), 3);
    rig.store(&["kept", "removed", "replaced"]);
    rig.join(offer(OTHER_DONOR, PAGE));
    rig.event(Event::Closed(DONOR));
    assert_eq!(rig.try_remove(&["removed"]), [Status::Done]);
    let version = rig.store(&["replaced"]).objects[0].version;

    rig.rejoin(DONOR, 3);
    assert_eq!(rig.probe(&["kept", "removed"]), [true, false]);
    assert_eq!(rig.version_of("replaced"), version);
    assert_eq!(rig.manifests[&DONOR].len(), 1);
}

#[test]
fn a_donor_that_stays_away_leaves_the_index_and_brings_its_objects_back() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["a"]);
    rig.event(Event::Closed(DONOR));
    rig.wait(Duration::from_secs(11));
    assert_eq!(rig.core.usage().objects, 0);

    rig.rejoin(DONOR, 1);
    assert_eq!(rig.probe(&["a"]), [true]);
}

#[test]
fn copies_go_to_different_hosts_before_emptier_donors() {
    let mut rig = Rig::without_donors(no_lease());
    let hosts = [(DONOR, "a:1"), (OTHER_DONOR, "a:2"), (THIRD_DONOR, "b:1")];
    for (donor, address) in hosts {
        rig.join(Join {
            address: address.into(),
            ..offer(donor, 4 * PAGE)
        });
    }
    for key in numbered("key", 4) {
        assert!(donors_of(&rig.store_as(twice(&[key]))).contains(&THIRD_DONOR));
    }
}

#[test]
fn a_donor_that_asks_twice_to_leave_is_told_once_what_was_lost() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["a"]);
    let leave = CallId {
        session: DONOR,
        id: 1000,
    };
    let asks = || {
        Event::Received(
            DONOR,
            ToMaster::new(leave.id, Call::Leave(Leave::default())),
        )
    };
    // Past the rig, which would do the count before the second asking.
    rig.core.handle(rig.now, asks()).for_each(drop);
    rig.event(asks());
    assert!(matches!(rig.answer(leave), Some(Reply::Left(it)) if it.lost_objects == 1));
}

#[test]
fn a_leaving_donor_learns_which_tokens_to_fence() {
    let mut rig = Rig::new(no_lease(), 1);
    let before = rig.store(&["a"]).token.unwrap();
    let leave = rig.send(DONOR, Call::Leave(Leave::default()));
    let Some(Reply::Left(left)) = rig.answer(leave) else {
        panic!("the master did not let the donor go");
    };
    assert!(before < left.fence_below);

    let put = rig.start_put(CLIENT, &["b"], PAGE);
    assert_eq!(rig.answer(put), None, "another donor may be about to join");
    rig.wait(Duration::from_secs(5));
    assert_eq!(statuses_of(&rig.located(put)), [Status::NoSpace]);
}

#[test]
fn a_donor_that_a_writer_failed_to_reach_is_the_last_choice() {
    let mut rig = Rig::new(no_lease(), 10);
    rig.join(offer(OTHER_DONOR, PAGE));
    let mut donors_for = |key, len| {
        donors_of(&rig.store_as(PutStart {
            avoid: vec![DONOR.0],
            ..put_of(&[key], len)
        }))
    };
    assert_eq!(donors_for("small", PAGE), [OTHER_DONOR]);
    assert_eq!(donors_for("large", 2 * PAGE), [DONOR]);
}
