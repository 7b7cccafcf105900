use super::*;

#[test]
fn calls_to_a_new_master_wait_for_the_manifests() {
    let mut rig = Rig::new(no_lease(), 3);
    let before = rig.store(&["a", "removed"]);
    rig.try_remove(&["removed"]);

    rig.restart();
    let keys = ["a", "removed"].iter().collect();
    let lookup = rig.send(CLIENT, Call::Lookup(Lookup::of(keys)));
    rig.rejoin(DONOR, 3);
    assert_eq!(rig.answer(lookup), None, "more donors may come");
    rig.wait(Duration::from_millis(500));
    let after = rig.located(lookup);
    assert_eq!(after.objects[0], before.objects[0]);
    assert_eq!(after.objects[1].status, Status::NotFound);
    assert_eq!(rig.core.usage().used_bytes, PAGE);
}

#[test]
fn pins_and_groups_outlive_the_master() {
    let mut rig = Rig::new(no_lease(), 3);
    rig.store_as(pinned(&["pinned"], Pinning::Hard));
    let groups = Some(["g", "g"].iter().collect());
    rig.store_as(put_on(&["one", "two"], |params| params.groups = groups));

    rig.restart();
    rig.rejoin(DONOR, 3);
    rig.wait(Duration::from_millis(500));
    rig.store(&["new"]);
    assert_eq!(rig.probe(&["pinned", "one", "two"]), [true, false, false]);
}

#[test]
fn of_two_values_the_later_wins_whichever_is_reported_first() {
    for order in [[DONOR, OTHER_DONOR], [OTHER_DONOR, DONOR]] {
        let mut rig = Rig::new(no_lease(), 1);
        rig.store(&["a"]);
        rig.event(Event::Closed(DONOR));
        rig.join(offer(OTHER_DONOR, PAGE));
        let later = rig.store(&["a"]).objects[0].version;

        rig.restart();
        order.into_iter().for_each(|donor| _ = rig.rejoin(donor, 1));
        rig.wait(Duration::from_millis(500));
        assert_eq!(rig.version_of("a"), later);
        assert!(rig.manifests[&DONOR].is_empty());
        assert_eq!(rig.core.usage().used_bytes, PAGE);
    }
}

#[test]
fn a_remove_that_a_lease_refuses_costs_a_latecomer_nothing() {
    let mut rig = Rig::around(Core::new(
        no_lease(),
        EPOCH,
        StoredRoster::Blank,
        Duration::MAX,
    ));
    rig.join(offer(DONOR, PAGE));
    rig.join(offer(OTHER_DONOR, PAGE));
    rig.store_as(twice(&["a"]));

    rig.restart();
    let stored = StoredRoster::Kept(rig.roster.clone().unwrap().into());
    rig.core = Core::new(Config::default(), EPOCH + 1, stored, Duration::MAX);
    rig.rejoin(DONOR, 1);
    rig.wait(Duration::from_secs(1));
    assert_eq!(rig.exists(&["a"]), [true]);
    assert_eq!(rig.try_remove(&["a"]), [Status::Leased]);
    rig.rejoin(OTHER_DONOR, 1);
    assert_eq!(donors_of(&rig.lookup(&["a"]).0), [DONOR, OTHER_DONOR]);
}

#[test]
fn a_donor_whose_manifest_gives_one_place_to_two_objects_is_not_believed() {
    let mut rig = Rig::new(no_lease(), 2);
    let place = rig.store(&["a", "b"]).objects[0].placements[0].clone();
    for copy in rig.manifests.get_mut(&DONOR).unwrap().values_mut() {
        copy.extents = place.extents.to_vec();
    }

    rig.restart();
    let session = rig.rejoin(DONOR, 2);
    rig.wait(Duration::from_millis(500));
    assert_eq!(rig.closed, [session]);
    assert_eq!(rig.probe(&["a", "b"]), [false, false]);
}

#[test]
fn a_master_whose_lease_has_run_out_does_nothing_even_if_it_is_renewed() {
    let lease = Duration::from_secs(2);
    let mut rig = Rig::around(Core::new(no_lease(), EPOCH, StoredRoster::Blank, lease));
    rig.join(offer(DONOR, PAGE));
    rig.wait(Duration::from_secs(1));
    rig.store(&["a"]);

    let obeyed = rig.obeyed.len();
    rig.now = lease;
    let keys = ["a"].iter().collect();
    let lookup = rig.send(CLIENT, Call::Lookup(Lookup::of(keys)));
    rig.event(Event::Leads { until: 10 * lease });
    rig.wait(lease);
    assert!(rig.is_deposed);
    assert_eq!((rig.answer(lookup), rig.obeyed.len()), (None, obeyed));
}
