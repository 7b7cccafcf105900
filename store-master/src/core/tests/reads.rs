use super::*;

#[test]
fn a_lease_keeps_an_object_from_eviction_and_unforced_removal_until_it_ends() {
    let mut rig = Rig::new(Config::default(), 2);
    rig.store(&["a", "b"]);
    assert_eq!(rig.exists(&["a", "b", "c"]), [true, true, false]);

    rig.wait(Duration::from_secs(9));
    let put = rig.start_put(CLIENT, &["c"], PAGE);
    assert_eq!(statuses_of(&rig.located(put)), [Status::NoSpace]);
    let remove = rig.remove(&["a"], false);
    assert_eq!(rig.statuses(remove), [Status::Leased]);

    rig.exists(&["a"]);
    rig.wait(Duration::from_secs(1));
    rig.store(&["c"]);
    let remove = rig.remove(&["a", "a", "b"], true);
    let expected = [Status::Done, Status::NotFound, Status::NotFound];
    assert_eq!(rig.statuses(remove), expected);
}

#[test]
fn the_end_of_an_unused_prefix_is_evicted_first() {
    let mut rig = Rig::new(no_lease(), 4);
    rig.store(&["a", "b", "c", "d"]);
    rig.exists(&["a"]);
    let (_, guard) = rig.lookup(&["b"]);
    rig.tell(Call::Release, guard);

    rig.store(&["e"]);
    assert_eq!(rig.exists(&["a", "b", "c", "d"]), [true, true, true, false]);
    assert_eq!(rig.core.usage().evictions, 1);
}

#[test]
fn a_guard_keeps_the_space_of_a_removed_object_until_the_read_ends() {
    let mut rig = Rig::new(Config::default(), 1);
    let first = rig.store(&["a"]);
    let (_, guard) = rig.lookup(&["a", "a"]);
    let remove = rig.remove(&["a"], true);
    assert_eq!(rig.statuses(remove), [Status::Done]);

    let put = rig.start_put(CLIENT, &["a"], PAGE);
    assert_eq!(rig.answer(put), None);
    rig.tell(Call::Release, guard);
    let (first, second) = (&first.objects[0], &rig.located(put).objects[0]);
    assert_eq!(first.placements[0].extents, second.placements[0].extents);
    assert!(first.version < second.version && first.placements[0].id < second.placements[0].id);
}

#[test]
fn a_guard_outlasts_its_connection_and_ends_on_time_unless_renewed() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["a"]);
    let (_, guard) = rig.lookup(&["a"]);
    let put = rig.start_put(OTHER_CLIENT, &["b"], PAGE);

    rig.wait(Duration::from_millis(1500));
    rig.tell(Call::Renew, guard);
    rig.event(Event::Closed(CLIENT));
    rig.wait(Duration::from_millis(1750));
    assert_eq!(rig.answer(put), None);
    rig.wait(Duration::from_millis(250));
    assert_eq!(statuses_of(&rig.located(put)), [Status::Done]);
}

#[test]
fn a_remove_waits_only_for_donors_that_may_still_list_its_keys() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["evicted"]);
    rig.stalled.insert(DONOR);
    rig.start_put(CLIENT, &["new"], PAGE);

    let unrelated = rig.remove(&["unrelated"], false);
    assert_eq!(rig.statuses(unrelated), [Status::NotFound]);
    let evicted = rig.remove(&["evicted"], false);
    assert_eq!(rig.answer(evicted), None);
    rig.thaw(DONOR);
    assert_eq!(rig.statuses(evicted), [Status::NotFound]);
}

#[test]
fn a_probe_leases_nothing_and_is_no_use() {
    let mut rig = Rig::new(Config::default(), 2);
    rig.store(&["a", "b"]);
    assert_eq!(rig.probe(&["b", "c"]), [true, false]);
    rig.store(&["c"]);
    assert_eq!(rig.probe(&["a", "b", "c"]), [true, false, true]);
    assert_eq!(rig.try_remove(&["a"]), [Status::Done]);
}

#[test]
fn only_the_leading_run_of_hits_is_counted_and_leased() {
    let mut rig = Rig::new(Config::default(), 3);
    rig.store(&["a", "b", "d"]);
    assert_eq!(rig.ask(Call::LeadingHits, &["a", "b", "c", "d"]).len(), 2);
    let expected = [Status::Leased, Status::Leased, Status::Done];
    assert_eq!(rig.try_remove(&["a", "b", "d"]), expected);
}
