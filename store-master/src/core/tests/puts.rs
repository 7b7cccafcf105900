use store_protocol::Reason;
use store_protocol::limits::MAX_BATCH_KEYS;

use super::*;

fn reason(reply: Option<Reply>) -> Reason {
    match reply {
        Some(Reply::Refusal(refusal)) => refusal.reason(),
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[test]
fn an_object_appears_only_once_its_donor_has_committed() {
    let mut rig = Rig::new(no_lease(), 4);
    let put = rig.start_put(CLIENT, &["a"], PAGE);
    rig.stalled.insert(DONOR);
    let end = rig.end_put(put, Vec::new());
    assert_eq!((rig.answer(end), rig.exists(&["a"])), (None, vec![false]));

    rig.thaw(DONOR);
    assert_eq!(rig.statuses(end), [Status::Done]);
    assert_eq!(rig.exists(&["a"]), [true]);
}

#[test]
fn evicted_space_is_handed_out_only_once_its_donor_has_forgotten() {
    let mut rig = Rig::new(no_lease(), 3);
    rig.store(&["a", "b", "c"]);
    rig.stalled.insert(DONOR);
    let put = rig.start_put(CLIENT, &["d", "e", "f"], PAGE);
    assert_eq!(rig.answer(put), None);
    let forgets: Vec<_> = rig.unanswered.iter().map(|it| it.1.forgets.len()).collect();
    assert_eq!(forgets, [3], "one message for the whole batch");

    rig.thaw(DONOR);
    assert_eq!(statuses_of(&rig.located(put)), [Status::Done; 3]);
}

#[test]
fn a_stalled_writers_space_is_reused_only_after_a_fence_and_its_commit_is_refused() {
    let mut rig = Rig::new(no_lease(), 1);
    let stalled = rig.start_put(CLIENT, &["a"], PAGE);
    let token = rig.located(stalled).token.unwrap();
    let put = rig.start_put(OTHER_CLIENT, &["b"], PAGE);

    rig.wait(Duration::from_secs(4));
    rig.stalled.insert(DONOR);
    rig.wait(Duration::from_secs(1));
    assert_eq!(rig.answer(put), None);
    rig.thaw(DONOR);
    assert!(rig.is_fenced(DONOR, token));
    assert_eq!(statuses_of(&rig.located(put)), [Status::Done]);

    let late = rig.end_put(stalled, Vec::new());
    assert_eq!(reason(rig.answer(late)), Reason::Revoked);
    rig.end_put(put, Vec::new());
    assert!(rig.store(&["a"]).token > Some(token));
}

#[test]
fn a_second_put_of_a_key_waits_for_the_first_or_takes_over() {
    let mut rig = Rig::new(no_lease(), 4);
    let first = rig.start_put(CLIENT, &["finished"], PAGE);
    let second = rig.start_put(OTHER_CLIENT, &["finished"], PAGE);
    for _ in 0..3 {
        rig.wait(Duration::from_secs(4));
        rig.tell(Call::Renew, first);
    }
    assert_eq!(rig.answer(second), None);
    rig.end_put(first, Vec::new());
    assert_eq!(statuses_of(&rig.located(second)), [Status::Exists]);

    rig.start_put(CLIENT, &["abandoned"], PAGE);
    let second = rig.start_put(OTHER_CLIENT, &["abandoned"], PAGE);
    rig.event(Event::Closed(CLIENT));
    assert_eq!(statuses_of(&rig.located(second)), [Status::Done]);
}

#[test]
fn each_key_of_a_batch_has_its_own_status() {
    let mut rig = Rig::new(no_lease(), 2);
    rig.store(&["old"]);
    let start = PutStart {
        lens: vec![1, 0, 3 * PAGE, u64::MAX, PAGE, PAGE, PAGE],
        ..put_of(&["", "empty", "large", "absurd", "new", "new", "old"], 0)
    };
    let put = rig.send(CLIENT, Call::PutStart(start));
    use Status::*;
    let expected = [
        InvalidKey, EmptyValue, NoSpace, NoSpace, Done, Again, Exists,
    ];
    assert_eq!(statuses_of(&rig.located(put)), expected);
    assert_eq!(rig.core.usage().evictions, 0);
}

#[test]
fn a_put_that_cannot_succeed_evicts_nothing() {
    let mut rig = Rig::new(Config::default(), 3);
    rig.store(&["leased", "b", "c"]);
    rig.exists(&["leased"]);
    let put = rig.start_put(CLIENT, &["large"], 3 * PAGE);
    assert_eq!(statuses_of(&rig.located(put)), [Status::NoSpace]);
    assert_eq!(rig.exists(&["b", "c"]), [true, true]);
}

#[test]
fn a_large_object_fits_into_the_holes_of_small_ones() {
    let mut rig = Rig::new(no_lease(), 1000);
    let keys = numbered("small", 1000);
    rig.store(&keys);
    rig.remove(&keys.iter().step_by(2).collect::<Vec<_>>(), false);

    let large = rig.store_as(put_of(&["large"], 500 * PAGE));
    assert_eq!(large.objects[0].placements[0].extents.len(), 500);
    assert_eq!(rig.core.usage().evictions, 0);
}

#[test]
fn nearly_all_memory_holds_values_at_any_mix_of_sizes() {
    let mixes: [&[u64]; 4] = [&[1, 65], &[4097], &[33, 70_001, 513], &[131_073, 7]];
    for lens in mixes {
        let capacity = 200 * lens.iter().sum::<u64>();
        let mut rig = Rig::without_donors(no_lease());
        rig.join(offer(DONOR, capacity));
        let mut stored = 0;
        for (key, &len) in numbered("key", 1000).iter().zip(lens.iter().cycle()) {
            rig.store_as(put_of(&[key], len));
            stored += len * u64::from(rig.core.usage().evictions == 0);
        }
        assert!(
            stored * 100 >= capacity * 95,
            "{stored} of {capacity} with {lens:?}"
        );
    }
}

#[test]
fn a_put_behind_many_that_wait_for_something_else_goes_on_at_the_next_tick() {
    let mut rig = Rig::new(no_lease(), 2);
    rig.start_put(CLIENT, &["contested"], PAGE);
    let in_the_way = rig.start_put(CLIENT, &["a"], PAGE);
    for _ in 0..100 {
        rig.start_put(OTHER_CLIENT, &["contested"], PAGE);
    }
    let last = rig.start_put(OTHER_CLIENT, &["a"], PAGE);

    rig.tell(Call::Release, in_the_way);
    assert_eq!(rig.answer(last), None, "an event does not try them all");
    rig.wait(rig.core.tick());
    assert_eq!(statuses_of(&rig.located(last)), [Status::Done]);
}

#[test]
fn a_failed_copy_is_fenced_and_the_other_is_kept() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.join(offer(OTHER_DONOR, PAGE));
    let start = PutStart {
        replicas: 3,
        ..put_of(&["a"], PAGE)
    };
    let put = rig.send(CLIENT, Call::PutStart(start));
    let located = rig.located(put);
    let [failed, kept] = &located.objects[0].placements[..] else {
        panic!("expected a copy on each donor: {located:?}");
    };

    let end = rig.end_put(put, vec![failed.id]);
    assert_eq!(rig.statuses(end), [Status::Done]);
    let failed_donor = SessionId(located.sites[failed.site as usize].donor);
    assert!(rig.is_fenced(failed_donor, located.token.unwrap()));
    assert_eq!(rig.lookup(&["a"]).0.objects[0].placements[0].id, kept.id);
    assert_eq!(rig.core.usage().used_bytes, PAGE);
}

#[test]
fn calls_past_a_limit_or_at_odds_with_themselves_are_refused() {
    let config = Config {
        index_budget: 300,
        ..no_lease()
    };
    let mut rig = Rig::new(config, 4);
    let put = rig.start_put(CLIENT, &["a", "b"], PAGE);
    assert_eq!(
        statuses_of(&rig.located(put)),
        [Status::Done, Status::IndexFull]
    );

    let put = rig.start_put(CLIENT, &vec!["key"; MAX_BATCH_KEYS + 1], PAGE);
    assert_eq!(reason(rig.answer(put)), Reason::OverLimit);
    let malformed = [
        Call::PutStart(PutStart {
            lens: Vec::new(),
            ..put_of(&["a"], PAGE)
        }),
        Call::PutStart(PutStart {
            replicas: 0,
            ..put_of(&["a"], PAGE)
        }),
        Call::PutStart(put_on(&["a"], |it| it.soft_pin_micros = Some(u64::MAX))),
        Call::PutStart(put_on(&["a"], |it| it.groups = Some(Default::default()))),
        Call::PutStart(put_on(&["a"], |it| it.prefer = numbered("segment", 65))),
        Call::Join(offer(OTHER_DONOR, 0)),
        Call::Join(offer(OTHER_DONOR, u64::MAX)),
    ];
    for call in malformed {
        let call = rig.send(CLIENT, call);
        assert_eq!(reason(rig.answer(call)), Reason::Malformed);
    }
}
