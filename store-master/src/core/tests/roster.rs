use super::*;

/// A master with a roster, and `a` and `b` on both its donors.
fn with_roster() -> Rig {
    let mut rig = Rig::around(Core::new(no_lease(), EPOCH, Records::Blank, Duration::MAX));
    rig.join(offer(DONOR, 2 * PAGE));
    rig.join(offer(OTHER_DONOR, 2 * PAGE));
    rig.wait(Duration::from_millis(500));
    rig.store_as(twice(&["a", "b"]));
    rig
}

#[test]
fn a_new_master_serves_as_soon_as_the_roster_has_reported() {
    let mut rig = with_roster();
    rig.restart();
    rig.rejoin(DONOR, 2);
    rig.rejoin(OTHER_DONOR, 2);
    assert_eq!(donors_of(&rig.lookup(&["a"]).0), [DONOR, OTHER_DONOR]);
}

#[test]
fn a_new_master_waits_for_a_donor_that_has_reported_and_must_connect_again() {
    let mut rig = with_roster();
    rig.restart();
    let first = rig.rejoin(DONOR, 2);
    rig.event(Event::Closed(first));
    rig.rejoin(OTHER_DONOR, 2);
    let keys = ["a"].iter().collect();
    let lookup = rig.send(CLIENT, Call::Lookup(Lookup::of(keys)));
    assert_eq!(rig.answer(lookup), None);
    let again = Join {
        seen_epoch: rig.core.ids.epoch(),
        attempt: 100,
        ..offer(DONOR, 2 * PAGE)
    };
    rig.send(SessionId(first.0 + REDIAL), Call::Join(again));
    assert_eq!(donors_of(&rig.located(lookup)), [DONOR, OTHER_DONOR]);
}

#[test]
fn a_remove_that_skips_a_donor_is_answered_once_that_is_off_the_roster() {
    let mut rig = with_roster();
    rig.event(Event::Closed(DONOR));
    rig.is_roster_slow = true;
    let remove = rig.remove(&["a"], false);
    assert_eq!(rig.answer(remove), None);
    rig.event(Event::RosterSaved);
    assert_eq!(rig.statuses(remove), [Status::Done]);

    rig.restart();
    rig.rejoin(DONOR, 2);
    rig.rejoin(OTHER_DONOR, 2);
    assert_eq!(rig.probe(&["a", "b"]), [false, true]);
}

#[test]
fn a_donor_that_has_caught_up_is_on_the_roster_again() {
    let mut rig = with_roster();
    rig.event(Event::Closed(DONOR));
    rig.try_remove(&["a"]);
    rig.rejoin(DONOR, 2);

    rig.restart();
    rig.rejoin(DONOR, 2);
    rig.wait(Duration::from_millis(500));
    assert_eq!(rig.probe(&["a", "b"]), [false, true]);
}

#[test]
fn a_donor_takes_no_put_before_it_is_on_the_roster() {
    let mut rig = Rig::around(Core::new(no_lease(), EPOCH, Records::Blank, Duration::MAX));
    rig.is_roster_slow = true;
    rig.send(DONOR, Call::Join(offer(DONOR, PAGE)));
    rig.wait(Duration::from_secs(1));
    let put = rig.start_put(CLIENT, &["a"], PAGE);
    assert_eq!(rig.answer(put), None);
    rig.event(Event::RosterSaved);
    assert_eq!(statuses_of(&rig.located(put)), [Status::Done]);
}
