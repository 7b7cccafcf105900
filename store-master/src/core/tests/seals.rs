//! Puts that are prepared on their donors and sealed by their writers.

use super::roster::{LONG, RECOVERY, with_roster};
use super::*;

const SEALS: u64 = 1 << 20;

fn with_seals(len: u64) -> Join {
    Join {
        seals: Extent { addr: SEALS, len },
        ..offer(DONOR, 8 * PAGE)
    }
}

impl Rig {
    fn sealing(seals: u64) -> Self {
        let mut rig = Self::without_donors(no_lease());
        rig.join(with_seals(seals));
        rig.obeyed.clear();
        rig
    }

    fn publish(&mut self, put: CallId) -> CallId {
        self.send(put.session, Call::Publish(CallRef { call: put.id }))
    }

    /// A put that has been published, and whose writer has said nothing of its seal.
    #[track_caller]
    fn published(&mut self, key: &str) -> (CallId, Located) {
        let put = self.start_put(CLIENT, &[key], PAGE);
        let (located, publish) = (self.located(put), self.publish(put));
        assert_eq!(self.statuses(publish), [Status::Done]);
        (put, located)
    }

    fn seals_for(&mut self, start: PutStart) -> Vec<u64> {
        let put = self.send_put(CLIENT, start);
        self.located(put).seals
    }
}

#[test]
fn a_put_costs_its_donor_one_message_which_also_settles_the_put_before() {
    let mut rig = Rig::sealing(2);
    for key in ["a", "b", "c"] {
        let (put, _) = rig.published(key);
        assert_eq!(rig.probe(&[key]), [true]);
        rig.tell(Call::Sealed, put);
    }
    let steps =
        |(_, it): &(_, Orders)| (it.prepares[0].seal, it.confirms.clone(), it.clears.clone());
    let expected = [
        (0, vec![], vec![]),
        (1, vec![0], vec![0]),
        (0, vec![1], vec![1]),
    ];
    assert_eq!(Vec::from_iter(rig.obeyed.iter().map(steps)), expected);
}

#[test]
fn a_prepared_copy_is_listed_just_as_a_committed_one() {
    let mut rig = Rig::sealing(1);
    rig.store_as(put_on(&["a", "b"], |params| {
        params.groups = Some(["", "group"].into_iter().collect());
    }));
    let [(_, first), (_, second)] = &rig.obeyed[..] else {
        panic!("{:?}", rig.obeyed);
    };
    assert_eq!(Vec::from_iter(first.prepares[0].commits()), second.commits);
    assert_eq!(
        (&second.confirms[..], &second.clears[..]),
        (&[][..], &[0][..])
    );
}

#[test]
fn a_put_is_published_only_once_its_donor_has_it() {
    let mut rig = Rig::sealing(1);
    rig.stalled.insert(DONOR);
    let put = rig.start_put(CLIENT, &["a"], PAGE);
    assert_eq!(rig.located(put).seals, [SEALS]);
    let publish = rig.publish(put);
    assert_eq!(
        (rig.answer(publish), rig.probe(&["a"])),
        (None, vec![false])
    );
    rig.thaw(DONOR);
    assert_eq!(rig.statuses(publish), [Status::Done]);
}

#[test]
fn a_key_is_said_to_exist_only_once_it_is_sealed_or_confirmed() {
    let mut rig = Rig::sealing(2);
    let (sealed, _) = rig.published("a");
    rig.published("b");
    rig.tell(Call::Sealed, sealed);
    rig.stalled.insert(DONOR);
    assert_eq!(rig.try_put(put_of(&["a"], PAGE)), [Status::Exists]);
    let again = rig.start_put(OTHER_CLIENT, &["b"], PAGE);
    assert_eq!(rig.answer(again), None);
    rig.thaw(DONOR);
    assert_eq!(statuses_of(&rig.located(again)), [Status::Exists]);
}

#[test]
fn a_seal_that_may_yet_land_is_fenced_before_it_is_used_again() {
    let mut rig = Rig::sealing(1);
    let (put, located) = rig.published("a");
    rig.stalled.insert(DONOR);
    rig.tell(Call::Release, put);
    assert!(rig.seals_for(put_of(&["b"], PAGE)).is_empty());
    rig.thaw(DONOR);
    assert!(rig.is_fenced(DONOR, located.token.unwrap()));
    assert_eq!(rig.seals_for(put_of(&["c"], PAGE)), [SEALS]);
    assert_eq!(rig.probe(&["a"]), [true]);
}

#[test]
fn a_remove_waits_until_a_revoked_put_of_its_key_is_dropped() {
    let mut rig = Rig::sealing(1);
    let put = rig.start_put(CLIENT, &["a"], PAGE);
    rig.stalled.insert(DONOR);
    rig.tell(Call::Release, put);
    let remove = rig.remove(&["a"], true);
    assert_eq!(rig.answer(remove), None);
    rig.thaw(DONOR);
    assert_eq!(rig.statuses(remove), [Status::NotFound]);
}

#[test]
fn a_donor_that_joins_again_is_first_told_what_was_published() {
    let mut rig = Rig::sealing(2);
    rig.start_put(OTHER_CLIENT, &["unfinished"], PAGE);
    rig.published("a");
    let session = rig.rejoin_with(with_seals(2));
    let (_, first) = rig.obeyed.iter().find(|it| it.0 == session).unwrap();
    assert!(first.fence_below.is_some());
    assert_eq!(first.confirms, [1]);
    assert_eq!(rig.probe(&["unfinished", "a"]), [false, true]);
}

#[test]
fn an_upsert_gets_no_seal_and_cannot_be_published_without_a_commit() {
    let mut rig = Rig::sealing(1);
    let put = rig.send_put(CLIENT, upsert_of(&["a"]));
    assert!(rig.located(put).seals.is_empty());
    let publish = rig.publish(put);
    assert!(matches!(rig.answer(publish), Some(Reply::Refusal(_))));
}

#[test]
fn a_put_over_the_value_of_an_absent_donor_gets_no_seal() {
    // After the long absence, the value has left the index.
    for absence in [Duration::ZERO, LONG] {
        let mut rig = Rig::sealing(1);
        rig.store(&["a"]);
        rig.join(Join {
            seals: with_seals(2).seals,
            ..offer(OTHER_DONOR, 8 * PAGE)
        });
        rig.event(Event::Closed(DONOR));
        rig.wait(absence);
        let put = rig.start_put(CLIENT, &["a"], PAGE);
        let located = rig.located(put);
        assert_eq!(donors_of(&located), [OTHER_DONOR]);
        assert!(located.seals.is_empty());
        assert_eq!(rig.seals_for(put_of(&["b"], PAGE)), [SEALS]);
    }
}

#[test]
fn no_put_gets_a_seal_while_a_donor_of_the_last_master_has_yet_to_report() {
    let mut rig = with_roster();
    rig.restart();
    rig.rejoin_with(Join {
        seals: with_seals(2).seals,
        ..offer(OTHER_DONOR, 2 * PAGE)
    });
    rig.wait(RECOVERY);
    let put = rig.start_put(CLIENT, &["a"], PAGE);
    let located = rig.located(put);
    assert_eq!(statuses_of(&located), [Status::Done]);
    assert!(located.seals.is_empty());
}
