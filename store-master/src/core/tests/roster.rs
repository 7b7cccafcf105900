use store_protocol::{Reason, Sweep};

use super::*;

pub(super) const RECOVERY: Duration = Duration::from_millis(500);

/// Longer than a donor's copies stay in the index.
pub(super) const LONG: Duration = Duration::from_secs(12);

/// A master with a roster, `a` and `b` on its first donor, and a second donor.
pub(super) fn with_roster() -> Rig {
    let mut rig = Rig::around(Core::new(
        no_lease(),
        EPOCH,
        StoredRoster::Blank,
        Duration::MAX,
    ));
    rig.join(offer(DONOR, 2 * PAGE));
    rig.store(&["a", "b"]);
    rig.join(offer(OTHER_DONOR, 2 * PAGE));
    rig
}

pub(super) fn is_unconfirmed(reply: Option<Reply>) -> bool {
    matches!(reply, Some(Reply::Refusal(it)) if it.reason() == Reason::Unconfirmed)
}

fn sweep(rig: &mut Rig, sweep: Sweep) -> Option<Reply> {
    let call = rig.send(CLIENT, Call::Sweep(sweep));
    rig.answer(call)
}

#[test]
fn a_new_master_serves_as_soon_as_the_roster_has_reported() {
    let mut rig = with_roster();
    rig.restart();
    rig.rejoin(DONOR, 2);
    rig.rejoin(OTHER_DONOR, 2);
    assert_eq!(donors_of(&rig.lookup(&["a"]).0), [DONOR]);
}

#[test]
fn a_new_master_waits_for_a_donor_that_has_reported_and_must_connect_again() {
    let mut rig = with_roster();
    rig.restart();
    rig.stalled
        .insert(SessionId(OTHER_DONOR.0 + (rig.last_call + 1) * REDIAL));
    let other = rig.rejoin(OTHER_DONOR, 2);
    let first = rig.rejoin(DONOR, 2);
    rig.event(Event::Closed(first));
    rig.thaw(other);
    let keys = ["a"].iter().collect();
    let lookup = rig.send(CLIENT, Call::Lookup(Lookup::of(keys)));
    assert_eq!(rig.answer(lookup), None);
    rig.rejoin_with(Join {
        seen_epoch: rig.core.catalog.ids.epoch(),
        ..offer(DONOR, 2 * PAGE)
    });
    assert_eq!(donors_of(&rig.located(lookup)), [DONOR]);
}

#[test]
fn a_remove_that_skips_a_donor_is_answered_once_the_roster_says_so() {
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
    rig.wait(RECOVERY);
    assert_eq!(rig.probe(&["a", "b"]), [false, true]);
}

#[test]
fn a_write_that_skips_nobody_waits_for_no_save() {
    let mut rig = with_roster();
    rig.event(Event::Closed(DONOR));
    rig.wait(LONG);
    rig.is_roster_slow = true;
    rig.store(&["new"]);
    assert_eq!(rig.try_remove(&["new"]), [Status::Done]);
}

#[test]
fn a_donor_that_has_left_the_index_loses_only_the_keys_that_it_missed() {
    for is_replaced in [false, true] {
        let mut rig = with_roster();
        rig.event(Event::Closed(DONOR));
        rig.wait(LONG);
        if is_replaced {
            rig.store(&["a"]);
            rig.store(&["pushes", "it out"]);
        } else {
            rig.try_remove(&["a"]);
        }
        rig.rejoin(DONOR, 2);
        assert_eq!(rig.probe(&["a", "b"]), [false, true]);
        assert!(rig.roster.unwrap().keys.is_empty());
    }
}

#[test]
fn a_donor_that_missed_a_sweep_loses_the_keys_that_it_was_for() {
    for (pattern, kept) in [("", [false, false]), ("^a", [false, true])] {
        let mut rig = with_roster();
        rig.event(Event::Closed(DONOR));
        rig.wait(LONG);
        let prepared = Sweep {
            prepares_removal: true,
            pattern: pattern.into(),
            ..Sweep::default()
        };
        assert!(matches!(sweep(&mut rig, prepared), Some(Reply::Swept(_))));
        rig.restart();
        rig.rejoin(OTHER_DONOR, 2);
        rig.rejoin(DONOR, 2);
        assert_eq!(rig.probe(&["a", "b"]), kept);
    }
}

#[test]
fn a_sweep_that_a_donor_has_left_and_rejoined_in_is_not_taken_for_done() {
    let mut rig = with_roster();
    rig.core.open(CLIENT, &Default::default()).unwrap();
    let step = |from| Sweep {
        from,
        prepares_removal: true,
        ..Sweep::default()
    };
    sweep(&mut rig, step(0));
    rig.event(Event::Closed(DONOR));
    rig.wait(LONG);
    rig.rejoin(DONOR, 2);
    assert!(is_unconfirmed(sweep(&mut rig, step(1))));
    assert!(matches!(sweep(&mut rig, step(0)), Some(Reply::Swept(_))));
}

#[test]
fn a_donor_that_has_missed_too_much_is_wiped() {
    let mut rig = with_roster();
    rig.restart();
    rig.rejoin(OTHER_DONOR, 2);
    rig.wait(RECOVERY);
    for batch in 0..5 {
        let remove = rig.remove(&numbered(&format!("{batch}-"), 1 << 17), false);
        rig.statuses(remove);
    }
    rig.rejoin(DONOR, 2);
    assert_eq!(rig.probe(&["a", "b"]), [false, false]);
    assert!(rig.roster.unwrap().keys.is_empty());
}

#[test]
fn a_donor_takes_no_put_before_it_is_on_the_roster() {
    let mut rig = Rig::around(Core::new(
        no_lease(),
        EPOCH,
        StoredRoster::Blank,
        Duration::MAX,
    ));
    rig.is_roster_slow = true;
    rig.send(DONOR, Call::Join(offer(DONOR, PAGE)));
    rig.wait(Duration::from_secs(1));
    let put = rig.start_put(CLIENT, &["a"], PAGE);
    assert_eq!(rig.answer(put), None);
    rig.is_roster_slow = false;
    rig.event(Event::RosterSaved);
    assert_eq!(statuses_of(&rig.located(put)), [Status::Done]);
}
