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
    let put = rig.send_put(OTHER_CLIENT, upsert_of(&["a", "b"]));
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

const TICK: Duration = Duration::from_millis(250);

/// An upsert as a client makes it, which names what it was told in each further round.
struct Upsert(PutStart);

impl Upsert {
    fn of(key: &str) -> Self {
        Self(upsert_of(&[key]))
    }

    fn reserve(&mut self, rig: &mut Rig) -> CallId {
        loop {
            let put = rig.send(CLIENT, Call::PutStart(self.0.clone()));
            let located = rig.located(put);
            if located.inherited.is_empty() {
                assert_eq!(statuses_of(&located), [Status::Done]);
                return put;
            }
            self.0.params.as_mut().unwrap().inherited = located.inherited;
        }
    }
}

/// Waits for the answer to `put` while new readers keep coming and none lets go. Gives the wait.
fn outlast_readers(rig: &mut Rig, put: CallId, key: &str) -> Duration {
    let (began, mut guards) = (rig.now, Vec::new());
    while !rig.replies.contains_key(&put.id) && rig.now < began + 40 * TICK {
        let (located, guard) = rig.lookup(&[key]);
        assert_ne!(statuses_of(&located), [Status::NotFound]);
        guards.push(guard);
        guards.iter().for_each(|&it| rig.tell(Call::Renew, it));
        rig.wait(TICK);
    }
    assert_eq!(statuses_of(&rig.located(put)), [Status::Done]);
    rig.now - began
}

#[test]
fn new_readers_wait_for_an_upsert_that_needs_the_old_space_and_get_the_new_value() {
    let mut rig = Rig::new(Config::default(), 1);
    rig.store(&["a"]);
    let (_, guard) = rig.lookup(&["a"]);
    let put = rig.send(OTHER_CLIENT, Call::PutStart(upsert_of(&["a"])));
    assert_eq!(statuses_of(&rig.lookup(&["a"]).0), [Status::Loading]);
    let keys = ["a"].iter().collect();
    let reader = rig.send(CLIENT, Call::AwaitLookup(Lookup::of(keys)));

    rig.tell(Call::Release, guard);
    let new = rig.located(put).objects[0].version;
    assert_eq!(rig.answer(reader), None);
    rig.end_put(put, Vec::new());
    assert_eq!(rig.located(reader).objects[0].version, new);
}

#[test]
fn readers_that_never_let_go_hold_an_upsert_up_for_one_guard_and_no_less() {
    for (config, disk_bytes) in [
        (Config::default(), 0),
        (Config::default(), 8 * PAGE),
        (no_lease(), 0),
    ] {
        let mut rig = Rig::without_donors(config);
        rig.join(Join {
            disk_bytes,
            ..offer(DONOR, 2 * PAGE)
        });
        rig.store(&["a"]);
        rig.store_as(pinned(&["other"], Pinning::Hard));
        let (_, first) = rig.lookup(&["a"]);
        rig.tell(Call::Renew, first);

        let put = rig.send(OTHER_CLIENT, Call::PutStart(upsert_of(&["a"])));
        let waited = outlast_readers(&mut rig, put, "a");
        assert!((8 * TICK..=10 * TICK).contains(&waited), "{waited:?}");
    }
}

#[test]
fn an_upsert_does_not_wait_long_for_room_that_others_hold() {
    let mut rig = Rig::new(Config::default(), 3);
    rig.store(&["a", "leased"]);
    rig.exists(&["a", "leased"]);
    rig.start_put(CLIENT, &["unfinished"], PAGE);

    let put = rig.send(OTHER_CLIENT, Call::PutStart(upsert_of(&["a"])));
    rig.wait(2 * TICK);
    assert_eq!(statuses_of(&rig.located(put)), [Status::Done]);
}

#[test]
fn readers_wait_a_second_for_an_upsert_that_is_given_up_or_stalls() {
    let mut rig = Rig::new(Config::default(), 1);
    rig.store(&["a"]);
    let (_, guard) = rig.lookup(&["a"]);
    let put = rig.send(OTHER_CLIENT, Call::PutStart(upsert_of(&["a"])));
    rig.tell(Call::Release, put);
    rig.tell(Call::Release, guard);
    rig.wait(5 * TICK);
    let (located, guard) = rig.lookup(&["a"]);
    assert_eq!(statuses_of(&located), [Status::Done]);

    rig.tell(Call::Release, guard);
    assert_eq!(rig.try_put(upsert_of(&["a"])), [Status::Done]);
    rig.wait(5 * TICK);
    assert_eq!(statuses_of(&rig.lookup(&["a"]).0), [Status::NotFound]);
}

#[test]
fn pin_group_and_copies_outlive_a_stalled_writer_and_the_master() {
    for pinning in [Pinning::Hard, Pinning::Soft] {
        for restarts in [false, true] {
            let mut rig = Rig::new(no_lease(), 1);
            rig.join(offer(OTHER_DONOR, PAGE));
            let mut first = put_on(&["a"], |params| {
                params.set_pinning(pinning);
                params.groups = Some(["group"].iter().collect());
            });
            let mut upsert = Upsert::of("a");
            (first.replicas, upsert.0.replicas) = (2, 2);
            rig.store_as(first);

            upsert.reserve(&mut rig);
            assert!(rig.manifests.values().all(BTreeMap::is_empty));
            rig.wait(Duration::from_millis(6500));
            if restarts {
                rig.restart();
                _ = [DONOR, OTHER_DONOR].map(|it| rig.rejoin(it, 1));
                rig.wait(Duration::from_secs(1));
            }
            let put = upsert.reserve(&mut rig);
            rig.end_put(put, Vec::new());

            for donor in [DONOR, OTHER_DONOR] {
                let copy = rig.manifests[&donor].values().next().unwrap();
                let pin_and_group = copy.pin_and_group.as_deref().unwrap();
                assert_eq!(
                    (pin_and_group.pinning(), &pin_and_group.group[..]),
                    (pinning, &b"group"[..])
                );
                assert_eq!(copy.replicas, 2);
            }
        }
    }
}

#[test]
fn an_upsert_inherits_from_the_latest_value_and_not_from_one_that_it_saw_before() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store_as(pinned(&["a"], Pinning::Hard));
    let mut upsert = Upsert::of("a");
    let stalled = upsert.reserve(&mut rig);
    rig.tell(Call::Release, stalled);
    rig.store(&["a"]);

    let stalled = upsert.reserve(&mut rig);
    rig.tell(Call::Release, stalled);
    let put = upsert.reserve(&mut rig);
    rig.end_put(put, Vec::new());
    assert_eq!(
        rig.manifests[&DONOR].values().next().unwrap().pin_and_group,
        None
    );
}
