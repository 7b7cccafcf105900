use store_protocol::{DiskOffer, Fetched, Leave};

use super::repair::{take_fetches, tell_fetched};
use super::*;

const DEADLINE: Duration = Duration::from_secs(20);
const TICK: Duration = Duration::from_millis(250);
const MIB: u64 = 1 << 20;

fn with_disk(donor: SessionId, bytes: u64, disk_bytes: u64) -> Join {
    Join {
        disk_bytes,
        start_count: 1,
        ..offer(donor, bytes)
    }
}

fn store_on(donor: Join) -> Rig {
    let mut rig = Rig::without_donors(no_lease());
    rig.join(donor);
    rig
}

impl Rig {
    fn leave(&mut self, donor: SessionId) -> CallId {
        let hand_over_micros = store_protocol::micros(DEADLINE);
        self.send(
            donor,
            Call::Leave(Leave {
                hand_over_micros,
                lingers: false,
            }),
        )
    }

    /// Has every fetch and flush succeed, with no time passing, until no more are ordered.
    fn cooperate(&mut self) {
        let take = |(donor, orders): &mut (SessionId, Orders)| {
            let fetches = orders.fetches.drain(..).map(|it| it.placement);
            let ids = Vec::from_iter(fetches.chain(orders.flush.take()));
            (!ids.is_empty()).then_some((*donor, ids))
        };
        while let Some((donor, landed)) = self.obeyed.iter_mut().find_map(take) {
            tell_fetched(self, donor, landed, Vec::new());
        }
    }

    /// The objects that a donor lost, if it has been let go.
    fn lost_by(&mut self, leave: CallId) -> Option<u64> {
        match self.answer(leave)? {
            Reply::Left(left) => Some(left.lost_objects),
            other => panic!("expected a farewell, got {other:?}"),
        }
    }

    fn stop(&mut self, donor: SessionId) -> Option<u64> {
        let leave = self.leave(donor);
        self.cooperate();
        self.lost_by(leave)
    }

    /// The keys in a donor's manifest, in the order of their arrival.
    fn listed(&self, donor: SessionId, is_on_disk: bool) -> Vec<String> {
        let copies = self.manifests[&donor].values();
        let copies = copies.filter(|it| it.is_on_disk == is_on_disk);
        Vec::from_iter(copies.map(|it| String::from_utf8_lossy(&it.key).into()))
    }
}

#[test]
fn a_leaver_hands_over_what_it_can_within_its_deadline() {
    let mut rig = Rig::new(no_lease(), 3);
    rig.store(&["moved", "stuck"]);
    rig.join(offer(OTHER_DONOR, 3 * PAGE));
    rig.store_as(twice(&["double"]));

    let leave = rig.leave(DONOR);
    let fetches = take_fetches(&mut rig, OTHER_DONOR);
    assert_eq!(fetches.len(), 2);
    tell_fetched(&mut rig, OTHER_DONOR, fetches[..1].to_vec(), Vec::new());
    rig.wait(DEADLINE - TICK);
    assert_eq!(rig.lost_by(leave), None);

    rig.wait(TICK);
    assert_eq!(rig.lost_by(leave), Some(1));
    let found = rig.probe(&["moved", "stuck", "double"]);
    assert_eq!(found, [true, false, true]);
}

#[test]
fn pins_go_first_then_the_latest_prompt_and_heads_before_tails() {
    let mut rig = Rig::new(no_lease(), 8);
    rig.store_as(pinned(&["soft"], Pinning::Soft));
    rig.store_as(pinned(&["hard"], Pinning::Hard));
    // The slots of the prompt are not in the order of its blocks.
    rig.store(&["gone0", "gone1", "gone2"]);
    rig.store(&["old0", "old1"]);
    rig.try_remove(&["gone0", "gone1", "gone2"]);
    rig.store(&["new0", "new1", "new2"]);
    rig.join(offer(OTHER_DONOR, 6 * PAGE));

    assert_eq!(rig.stop(DONOR), Some(1));
    let expected = ["hard", "soft", "new0", "new1", "new2", "old0"];
    assert_eq!(rig.listed(OTHER_DONOR, false), expected);
}

#[test]
fn each_prompt_goes_to_one_donor_and_all_donors_get_some() {
    let mut rig = Rig::new(no_lease(), 64);
    for prompt in 0..8 {
        rig.store(&numbered(&format!("{prompt}/"), 8));
    }
    rig.join(offer(OTHER_DONOR, 64 * PAGE));
    rig.join(offer(THIRD_DONOR, 64 * PAGE));

    assert_eq!(rig.stop(DONOR), Some(0));
    for donor in [OTHER_DONOR, THIRD_DONOR] {
        let keys = rig.listed(donor, false);
        let prompts = BTreeSet::from_iter(keys.iter().map(|it| &it[..1]));
        assert_eq!((prompts.len(), keys.len()), (4, 32));
    }
}

#[test]
fn a_handover_evicts_only_what_is_worth_less() {
    let mut rig = Rig::new(no_lease(), 2);
    rig.join(offer(OTHER_DONOR, 3 * PAGE));
    let on = |donor: SessionId, key| {
        let others = [DONOR, OTHER_DONOR].into_iter().filter(|it| *it != donor);
        PutStart {
            avoid: others.map(|it| it.0).collect(),
            ..put_of(&[key], PAGE)
        }
    };
    rig.store_as(on(OTHER_DONOR, "oldest"));
    rig.store_as(on(DONOR, "old"));
    rig.store_as(on(OTHER_DONOR, "middling"));
    rig.store_as(on(DONOR, "new"));
    rig.store_as(on(OTHER_DONOR, "newest"));

    assert_eq!(rig.stop(DONOR), Some(1));
    let mut kept = rig.listed(OTHER_DONOR, false);
    kept.sort();
    assert_eq!(kept, ["middling", "new", "newest"]);
}

#[test]
fn with_nowhere_to_go_a_leaver_goes_at_once() {
    let mut rig = Rig::new(no_lease(), 2);
    rig.store_as(pinned(&["held", "too"], Pinning::Hard));
    rig.join(offer(OTHER_DONOR, 2 * PAGE));
    rig.store(&["a", "b"]);
    assert_eq!(rig.stop(OTHER_DONOR), Some(2));
    assert_eq!(rig.stop(DONOR), Some(2));
}

#[test]
fn a_leaver_does_not_wait_for_another() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["slow"]);
    rig.join(offer(OTHER_DONOR, PAGE));
    rig.store(&["quick"]);
    rig.join(offer(THIRD_DONOR, 2 * PAGE));

    let slow = rig.leave(DONOR);
    assert_eq!(take_fetches(&mut rig, THIRD_DONOR).len(), 1);
    assert_eq!(rig.stop(OTHER_DONOR), Some(0));
    assert_eq!(rig.lost_by(slow), None);
}

#[test]
fn donors_that_stop_together_give_each_other_nothing() {
    let mut rig = Rig::new(no_lease(), 4);
    rig.store(&["a"]);
    rig.join(offer(OTHER_DONOR, 4 * PAGE));
    rig.store(&["b"]);

    let leaves = [DONOR, OTHER_DONOR].map(|it| rig.leave(it));
    assert_eq!(take_fetches(&mut rig, DONOR), []);
    assert_eq!(leaves.map(|it| rig.lost_by(it)), [Some(1); 2]);
}

#[test]
fn what_went_to_a_donor_that_stops_too_is_saved_again() {
    let mut rig = store_on(with_disk(DONOR, 2 * PAGE, 2 * PAGE));
    rig.store(&["a", "b"]);
    rig.join(offer(OTHER_DONOR, 2 * PAGE));
    let leave = rig.leave(DONOR);
    let fetches = take_fetches(&mut rig, OTHER_DONOR);
    tell_fetched(&mut rig, OTHER_DONOR, fetches[..1].to_vec(), Vec::new());

    assert_eq!(rig.stop(OTHER_DONOR), Some(0));
    assert_eq!(rig.lost_by(leave), Some(0));
    assert_eq!(rig.listed(DONOR, true), ["a", "b"]);
}

#[test]
fn a_leaver_waits_until_its_receiver_lists_the_new_copies() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["a"]);
    rig.join(offer(OTHER_DONOR, PAGE));
    let leave = rig.leave(DONOR);
    rig.stalled.insert(OTHER_DONOR);
    rig.cooperate();
    assert_eq!(rig.lost_by(leave), None);
    rig.thaw(OTHER_DONOR);
    assert_eq!(rig.lost_by(leave), Some(0));
}

#[test]
fn a_donor_that_cannot_reach_the_leaver_is_soon_given_up() {
    let mut rig = Rig::new(no_lease(), 2);
    rig.store(&["a", "b"]);
    rig.join(offer(OTHER_DONOR, 2 * PAGE));
    let leave = rig.leave(DONOR);
    for _ in 0..3 {
        let failed = take_fetches(&mut rig, OTHER_DONOR);
        assert_eq!(failed.len(), 2);
        tell_fetched(&mut rig, OTHER_DONOR, Vec::new(), failed);
        rig.wait(TICK);
    }
    assert_eq!(rig.lost_by(leave), Some(2));
}

#[test]
fn a_put_that_ends_during_the_handover_is_handed_over_too() {
    let mut rig = Rig::new(no_lease(), 2);
    rig.store(&["early"]);
    let put = rig.start_put(CLIENT, &["late"], PAGE);
    rig.join(offer(OTHER_DONOR, 2 * PAGE));
    let leave = rig.leave(DONOR);
    let end = rig.end_put(put, Vec::new());
    assert_eq!(rig.statuses(end), [Status::Done]);

    rig.cooperate();
    assert_eq!(rig.lost_by(leave), Some(0));
    assert_eq!(rig.probe(&["early", "late"]), [true; 2]);
}

#[test]
fn free_memory_is_used_first_then_the_own_disk_and_nothing_is_evicted() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["theirs"]);
    rig.join(with_disk(OTHER_DONOR, 3 * PAGE, 8 * PAGE));
    rig.store(&["a", "b", "c"]);
    rig.join(offer(THIRD_DONOR, PAGE));

    assert_eq!(rig.stop(OTHER_DONOR), Some(0));
    assert_eq!(rig.listed(THIRD_DONOR, false), ["a"]);
    assert_eq!(rig.listed(OTHER_DONOR, true), ["b", "c"]);
    assert_eq!(rig.probe(&["theirs"]), [true]);
}

#[test]
fn a_full_disk_gives_up_its_old_objects_and_none_that_was_just_saved() {
    let mut rig = store_on(with_disk(DONOR, 3 * PAGE, 2 * PAGE));
    for key in ["cold", "cool", "warm", "hot", "hottest"] {
        rig.store(&[key]);
    }
    assert_eq!(rig.listed(DONOR, true), ["cold", "cool"]);
    assert_eq!(rig.stop(DONOR), Some(1));
    assert_eq!(rig.listed(DONOR, true), ["hottest", "hot"]);
}

#[test]
fn a_disk_that_grows_during_the_handover_is_used_in_full() {
    let mut rig = store_on(with_disk(DONOR, 3 * PAGE, 3 * PAGE));
    rig.store(&["a", "b", "c"]);
    let offer_pages = |rig: &mut Rig, pages| {
        let (bytes, objects) = (pages * PAGE, None);
        rig.disk_offer = Some(DiskOffer { bytes, objects });
        rig.wait(TICK);
    };
    offer_pages(&mut rig, 1);
    let leave = rig.leave(DONOR);
    offer_pages(&mut rig, 3);
    rig.cooperate();
    assert_eq!(rig.lost_by(leave), Some(0));
}

/// Has the donor say that it could not write the copies that it lists on its disk.
fn fail_spills(rig: &mut Rig) {
    let spilled = rig.manifests[&DONOR].values().filter(|it| it.is_on_disk);
    let unwritten = Vec::from_iter(spilled.cloned());
    assert!(!unwritten.is_empty());
    let fetched = Fetched {
        unwritten,
        ..Fetched::default()
    };
    rig.send(DONOR, Call::Fetched(fetched));
}

#[test]
fn a_disk_that_fails_is_tried_three_times() {
    for (failures, lost) in [(1, 0), (2, 0), (3, 1)] {
        let mut rig = store_on(with_disk(DONOR, PAGE, PAGE));
        rig.store(&["a"]);
        let leave = rig.leave(DONOR);
        for _ in 0..failures {
            let flush = rig.obeyed.iter_mut().find_map(|(_, it)| it.flush.take());
            tell_fetched(&mut rig, DONOR, Vec::from_iter(flush), Vec::new());
            fail_spills(&mut rig);
        }
        rig.cooperate();
        assert_eq!(rig.lost_by(leave), Some(lost));
    }
}

#[test]
fn a_disk_that_fell_behind_the_last_puts_still_takes_the_memory() {
    let mut rig = store_on(with_disk(DONOR, 2 * PAGE, 20 * PAGE));
    for key in ["dropped", "a", "b"] {
        rig.store(&[key]);
    }
    let leave = rig.leave(DONOR);
    fail_spills(&mut rig);
    rig.cooperate();
    assert_eq!(rig.lost_by(leave), Some(0));
    assert_eq!(rig.listed(DONOR, true), ["b", "a"]);
}

#[test]
fn a_fetch_does_not_count_if_its_source_has_come_back_on_disk() {
    let mut rig = store_on(with_disk(DONOR, PAGE, PAGE));
    rig.join(with_disk(OTHER_DONOR, PAGE, PAGE));
    rig.store_as(PutStart {
        replicas: 3,
        ..put_of(&["a"], PAGE)
    });
    rig.join(offer(THIRD_DONOR, PAGE));
    let fetch = rig.obeyed.iter_mut().find_map(|(_, it)| it.fetches.pop());
    let fetch = fetch.unwrap();

    let source = SessionId(fetch.source.donor);
    for copy in rig.manifests.get_mut(&source).unwrap().values_mut() {
        (copy.is_on_disk, copy.extents[0].addr) = (true, 0);
    }
    rig.rejoin_with(Join {
        start_count: 2,
        ..with_disk(source, PAGE, PAGE)
    });
    assert_eq!(rig.listed(source, true), ["a"]);
    tell_fetched(&mut rig, THIRD_DONOR, vec![fetch.placement], Vec::new());
    assert!(rig.manifests[&THIRD_DONOR].is_empty());
}

/// The most MiB that a donor was told to spill between two flushes.
fn longest_round(rig: &mut Rig, donor: SessionId) -> u64 {
    let mut longest = 0;
    loop {
        let orders = rig.obeyed.iter_mut().filter(|(to, _)| *to == donor);
        let (mut bytes, mut flush) = (0, None);
        for (_, orders) in orders {
            bytes += orders.spills.drain(..).map(|it| it.copy.len).sum::<u64>();
            flush = flush.or(orders.flush.take());
        }
        longest = longest.max(bytes / MIB);
        match flush {
            Some(flush) => tell_fetched(rig, donor, vec![flush], Vec::new()),
            None => return longest,
        }
    }
}

#[test]
fn spills_keep_to_the_pace_of_the_leavers_disk() {
    let mut rig = store_on(with_disk(DONOR, 1000 * MIB, 1000 * MIB));
    rig.store_as(put_of(&numbered("key", 1000), MIB));
    let leave = rig.leave(DONOR);
    rig.wait(4 * TICK);
    assert_eq!(rig.listed(DONOR, true).len(), 0);

    assert_eq!(longest_round(&mut rig, DONOR), 64);
    assert_eq!(rig.lost_by(leave), Some(0));
    assert_eq!(rig.listed(DONOR, true).len(), 1000);
}

#[test]
fn a_full_receiver_makes_room_on_its_disk_at_that_disks_pace() {
    let mut rig = Rig::new(no_lease(), 200 * MIB / PAGE);
    rig.store_as(put_of(&numbered("old", 200), MIB));
    rig.join(with_disk(OTHER_DONOR, 200 * MIB, 200 * MIB));
    rig.store_as(put_of(&numbered("new", 200), MIB));

    let leave = rig.leave(DONOR);
    assert_eq!(longest_round(&mut rig, OTHER_DONOR), 64);
    rig.cooperate();
    assert_eq!(rig.lost_by(leave), Some(0));
    assert_eq!(rig.core.usage().objects, 400);
}

#[test]
fn a_tenant_is_not_cut_down_to_its_quota_for_the_copies_of_a_handover() {
    let config = Config {
        quotas: Some([(Default::default(), 4 * PAGE)].into()),
        ..no_lease()
    };
    let mut rig = Rig::new(config, 4);
    rig.store(&["a", "b", "c", "d"]);
    rig.join(offer(OTHER_DONOR, 4 * PAGE));
    let leave = rig.leave(DONOR);
    let mut fetches = take_fetches(&mut rig, OTHER_DONOR);
    let last = fetches.split_off(3);
    tell_fetched(&mut rig, OTHER_DONOR, fetches, Vec::new());
    rig.wait(2 * TICK);
    tell_fetched(&mut rig, OTHER_DONOR, last, Vec::new());

    rig.wait(2 * TICK);
    assert_eq!(rig.lost_by(leave), Some(0));
    assert_eq!(rig.probe(&["a", "b", "c", "d"]), [true; 4]);
}
