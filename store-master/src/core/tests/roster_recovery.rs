//! Masters that have lost their state, or find an old one.

use store_protocol::limits::TESTIMONY_LIFETIME;

use super::roster::{LONG, RECOVERY, is_unconfirmed, with_roster};
use super::*;

fn restart_with_no_state(rig: &mut Rig) {
    rig.roster = None;
    rig.restart();
}

/// `a` and `b` on a donor that is cut off, as is the other, and a third that has joined since.
fn cut_off() -> Rig {
    let mut rig = with_roster();
    rig.stalled.extend([DONOR, OTHER_DONOR]);
    rig.wait(Duration::from_secs(3));
    rig.join(offer(THIRD_DONOR, PAGE));
    rig
}

#[test]
fn a_master_with_no_state_learns_from_the_donors_what_one_of_them_missed() {
    for order in [[DONOR, OTHER_DONOR], [OTHER_DONOR, DONOR]] {
        let mut rig = with_roster();
        rig.event(Event::Closed(DONOR));
        rig.try_remove(&["a"]);
        restart_with_no_state(&mut rig);
        for donor in order {
            rig.rejoin(donor, 2);
            rig.wait(2 * RECOVERY);
        }
        assert_eq!(rig.probe(&["a", "b"]), [false, true]);
    }
}

#[test]
fn a_donor_that_nobody_vouches_for_is_hidden_and_then_wiped() {
    let mut rig = with_roster();
    rig.event(Event::Closed(DONOR));
    rig.try_remove(&["a"]);
    restart_with_no_state(&mut rig);
    rig.rejoin(DONOR, 2);
    for donors in [0, 1] {
        rig.wait(Duration::from_secs(4));
        assert_eq!(rig.probe(&["a", "b"]), [false, false]);
        assert_eq!(rig.core.usage().donors, donors);
    }
}

#[test]
fn late_donors_keep_all_but_what_a_master_with_no_state_has_written_meanwhile() {
    let mut rig = with_roster();
    restart_with_no_state(&mut rig);
    rig.join(offer(THIRD_DONOR, PAGE));
    assert_eq!(rig.try_remove(&["a"]), [Status::NotFound]);
    rig.wait(LONG);
    rig.rejoin(DONOR, 2);
    rig.rejoin(OTHER_DONOR, 2);
    assert_eq!(rig.probe(&["a", "b"]), [false, true]);
}

#[test]
fn a_master_that_ends_while_it_awaits_a_quorum_leaves_the_decision_to_the_next() {
    let mut rig = with_roster();
    restart_with_no_state(&mut rig);
    rig.core = Core::new(no_lease(), EPOCH + 1, StoredRoster::Blank, Duration::MAX);
    rig.rejoin(DONOR, 2);
    rig.wait(2 * RECOVERY);
    rig.restart();
    rig.rejoin(DONOR, 2);
    rig.rejoin(OTHER_DONOR, 2);
    rig.wait(RECOVERY);
    assert_eq!(rig.probe(&["a", "b"]), [true, true]);
}

#[test]
fn a_donor_that_awaits_a_quorum_learns_that_the_store_has_gone_on_without_it() {
    let mut rig = with_roster();
    restart_with_no_state(&mut rig);
    rig.join(offer(THIRD_DONOR, PAGE));
    rig.rejoin(DONOR, 2);
    rig.store(&["a"]);

    restart_with_no_state(&mut rig);
    rig.rejoin(DONOR, 2);
    rig.rejoin(OTHER_DONOR, 2);
    rig.wait(LONG);
    assert_eq!(rig.probe(&["a"]), [false]);
}

#[test]
fn a_master_with_no_state_and_no_donor_confirms_no_remove() {
    let mut rig = with_roster();
    restart_with_no_state(&mut rig);
    let remove = rig.remove(&["a"], false);
    rig.wait(LONG);
    assert!(is_unconfirmed(rig.answer(remove)));
}

#[test]
fn a_master_that_is_cut_off_from_its_witnesses_takes_puts_and_confirms_no_remove() {
    let mut rig = cut_off();
    rig.store(&["b"]);
    let remove = rig.remove(&["a"], false);
    assert_eq!(rig.answer(remove), None);
    rig.wait(Duration::from_secs(5));
    assert!(is_unconfirmed(rig.answer(remove)));
    let again = rig.remove(&["a"], false);
    assert!(is_unconfirmed(rig.answer(again)), "it waits only once");
}

#[test]
fn removes_go_on_once_a_witness_is_back_or_dead_or_testifies_no_more() {
    let endings: [fn(&mut Rig); 3] = [
        |rig| _ = rig.rejoin(OTHER_DONOR, 2),
        |rig| {
            rig.wait(rig.core.tick());
            rig.event(Event::Refused(rig.probed[0].clone()));
        },
        |rig| rig.wait(TESTIMONY_LIFETIME * 5 / 4),
    ];
    for ending in endings {
        let mut rig = cut_off();
        ending(&mut rig);
        let remove = rig.remove(&["a"], false);
        assert!(matches!(rig.answer(remove), Some(Reply::Statuses(_))));
    }
}

#[test]
fn a_stored_roster_gives_way_to_the_donors_later_one() {
    for delay in [Duration::ZERO, 2 * RECOVERY] {
        let mut rig = with_roster();
        let backup = rig.roster.clone();
        rig.event(Event::Closed(DONOR));
        rig.try_remove(&["a"]);
        rig.roster = backup;
        rig.restart();
        rig.wait(delay);
        rig.rejoin(OTHER_DONOR, 2);
        rig.rejoin(DONOR, 2);
        rig.wait(RECOVERY);
        assert_eq!(rig.probe(&["a", "b"]), [false, true]);
    }
}

#[test]
fn a_quarter_of_the_witnesses_may_be_lost_with_the_master() {
    for (survivors, is_kept) in [(6, true), (5, false)] {
        let mut rig = with_roster();
        let donors: Vec<_> = (DONOR.0..).take(10).map(SessionId).collect();
        donors[2..]
            .iter()
            .for_each(|&it| rig.join(offer(it, 2 * PAGE)));
        rig.wait(RECOVERY);
        let witnesses = rig.roster.as_ref().unwrap().view.witnesses.len();
        restart_with_no_state(&mut rig);
        donors[..survivors]
            .iter()
            .for_each(|&it| _ = rig.rejoin(it, 2));
        rig.wait(LONG);
        assert_eq!((witnesses, rig.probe(&["a"])), (8, vec![is_kept]));
    }
}

#[test]
fn a_dead_donor_of_an_earlier_master_stops_costing_each_put_a_save() {
    let mut rig = with_roster();
    rig.restart();
    rig.rejoin(OTHER_DONOR, 2);
    rig.wait(2 * LONG);
    let dead = rig.probed.pop().unwrap();
    rig.event(Event::Refused(dead));
    rig.is_roster_slow = true;
    rig.store(&["new"]);
}

#[test]
fn a_disk_of_the_first_format_is_believed_by_a_master_with_no_roster_and_by_its_successors() {
    let mut rig = with_roster();
    rig.copies.clear();
    restart_with_no_state(&mut rig);
    let migrated = |donor| Join {
        is_migrated: true,
        start_count: 2,
        ..offer(donor, 2 * PAGE)
    };
    rig.rejoin_with(migrated(OTHER_DONOR));
    rig.wait(RECOVERY);
    assert_eq!(rig.try_remove(&["a"]), [Status::NotFound]);

    rig.restart();
    rig.rejoin_with(migrated(OTHER_DONOR));
    rig.rejoin_with(migrated(DONOR));
    rig.wait(RECOVERY);
    assert_eq!(rig.probe(&["a", "b"]), [false, true]);
}
