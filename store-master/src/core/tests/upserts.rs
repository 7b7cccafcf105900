use super::*;

#[test]
fn the_old_value_stays_until_the_new_is_committed_and_outlives_a_failed_upsert() {
    let mut rig = Rig::new(Config::default(), 2);
    rig.store(&["a"]);
    let old = rig.version_of("a");
    let revoked = rig.send(CLIENT, Call::PutStart(upsert_of(&["a"])));
    let second = rig.send(OTHER_CLIENT, Call::PutStart(upsert_of(&["a"])));
    assert_eq!(rig.answer(second), None);
    assert_eq!(rig.try_put(put_of(&["a"], PAGE)), [Status::Exists]);

    rig.tell(Call::Release, revoked);
    let new = rig.located(second).objects[0].version;
    assert_eq!(rig.version_of("a"), old);
    rig.end_put(second, Vec::new());
    assert_eq!(rig.try_remove(&["a"]), [Status::Leased]);
    assert_eq!(rig.version_of("a"), new);
    assert_eq!(rig.core.usage().used_bytes, PAGE);
}

#[test]
fn an_upsert_is_answered_once_the_old_values_donor_has_forgotten_it() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["a"]);
    rig.join(offer(OTHER_DONOR, PAGE));
    rig.stalled.insert(DONOR);
    let put = rig.send(CLIENT, Call::PutStart(upsert_of(&["a"])));
    let end = rig.end_put(put, Vec::new());
    assert_eq!(rig.answer(end), None);
    rig.thaw(DONOR);
    assert_eq!(rig.statuses(end), [Status::Done]);
}

#[test]
fn in_a_full_store_an_upsert_takes_the_old_space_once_its_readers_are_done() {
    let mut rig = Rig::new(Config::default(), 2);
    rig.store_as(pinned(&["a", "b"], Pinning::Hard));
    let (_, guard) = rig.lookup(&["a", "b"]);
    let put = rig.send(OTHER_CLIENT, Call::PutStart(upsert_of(&["a", "b"])));
    assert_eq!((rig.answer(put), rig.probe(&["a"])), (None, vec![true]));

    rig.tell(Call::Release, guard);
    assert_eq!(statuses_of(&rig.located(put)), [Status::Done; 2]);
    rig.end_put(put, Vec::new());
    rig.wait(Duration::from_secs(11));
    assert_eq!(rig.try_put(put_of(&["c"], PAGE)), [Status::NoSpace]);
}

#[test]
fn an_upsert_that_cannot_fit_loses_nothing() {
    let mut rig = Rig::new(Config::default(), 2);
    rig.store(&["a", "b"]);
    rig.exists(&["b"]);
    let too_large = PutStart {
        lens: vec![2 * PAGE],
        ..upsert_of(&["a"])
    };
    assert_eq!(rig.try_put(too_large), [Status::NoSpace]);
    assert_eq!(rig.probe(&["a", "b"]), [true, true]);
}

#[test]
fn an_upsert_that_takes_the_old_space_keeps_the_lease() {
    let mut rig = Rig::new(Config::default(), 1);
    rig.store(&["a"]);
    rig.exists(&["a"]);
    rig.store_as(upsert_of(&["a"]));
    assert_eq!(rig.try_put(put_of(&["b"], PAGE)), [Status::NoSpace]);
    assert_eq!(rig.try_remove(&["a"]), [Status::Leased]);

    rig.wait(Duration::from_secs(11));
    assert_eq!(rig.try_remove(&["a"]), [Status::Done]);
}
