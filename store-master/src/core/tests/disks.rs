use store_protocol::{DiskOffer, Fetched, Leave};

use super::repair::tell_fetched;
use super::*;

pub(super) fn with_disk(pages: u64, disk_pages: u64) -> Join {
    Join {
        disk_bytes: disk_pages * PAGE,
        start_count: 1,
        ..offer(DONOR, pages * PAGE)
    }
}

/// A store to which each of `keys` was put in turn.
fn filled(config: Config, donor: Join, keys: &[&str]) -> Rig {
    let mut rig = Rig::without_donors(config);
    rig.join(donor);
    keys.iter().for_each(|key| _ = rig.store(&[key]));
    rig
}

pub(super) fn take_loads(rig: &mut Rig) -> Vec<Id> {
    let loads = rig.obeyed.iter_mut().flat_map(|(_, it)| it.loads.drain(..));
    loads.map(|it| it.placement).collect()
}

fn await_lookup(rig: &mut Rig, keys: &[&str]) -> CallId {
    let keys = keys.iter().collect();
    rig.send(CLIENT, Call::AwaitLookup(Lookup::of(keys)))
}

/// Starts the donor's second incarnation, whose manifest has `copies`.
fn start_again(rig: &mut Rig, copies: BTreeMap<Id, Commit>) {
    rig.manifests.insert(DONOR, copies);
    rig.copies.remove(&DONOR);
    rig.rejoin_with(Join {
        start_count: 2,
        ..with_disk(1, 8)
    });
}

fn on_disk(rig: &Rig) -> BTreeMap<Id, Commit> {
    let mut copies = rig.manifests[&DONOR].clone();
    copies.retain(|_, copy| copy.is_on_disk);
    copies
}

#[test]
fn what_a_leaver_saved_unasked_comes_back_unless_it_was_removed_or_put_again() {
    let keys = ["kept", "removed", "replaced"];
    let mut rig = filled(no_lease(), with_disk(3, 8), &keys);
    let mut saved = rig.manifests[&DONOR].clone();
    for (copy, addr) in saved.values_mut().zip([0, PAGE, 2 * PAGE]) {
        (copy.is_on_disk, copy.extents) = (true, vec![Extent { addr, len: PAGE }]);
    }
    rig.send(DONOR, Call::Leave(Leave::default()));
    rig.join(offer(OTHER_DONOR, PAGE));
    rig.store(&["replaced"]);
    rig.store(&["evicts it"]);
    assert_eq!(rig.try_remove(&["removed"]), [Status::NotFound]);

    start_again(&mut rig, saved);
    assert_eq!(rig.probe(&keys), [true, false, false]);
}

#[test]
fn a_load_that_never_ends_holds_up_only_the_lookups_that_want_nothing_else() {
    let mut rig = filled(no_lease(), with_disk(2, 8), &["a", "b", "c", "d"]);
    assert_eq!(
        statuses_of(&rig.lookup(&["a", "d"]).0),
        [Status::Loading, Status::Done]
    );
    let waiting = await_lookup(&mut rig, &["a"]);
    assert_eq!(rig.answer(waiting), None);
    assert_eq!(statuses_of(&rig.lookup(&["d"]).0), [Status::Done]);

    rig.wait(rig.core.tick());
    assert_eq!(statuses_of(&rig.located(waiting)), [Status::Loading]);
    let waiting = await_lookup(&mut rig, &["a"]);
    let loads = take_loads(&mut rig);
    assert_eq!(loads.len(), 1);
    tell_fetched(&mut rig, DONOR, loads.clone(), Vec::new());
    assert_eq!(rig.located(waiting).objects[0].placements[0].id, loads[0]);
}

#[test]
fn an_object_that_came_back_is_not_written_again() {
    let mut rig = filled(no_lease(), with_disk(1, 8), &["a", "b"]);
    for key in ["a", "b", "a", "b"] {
        let lookup = await_lookup(&mut rig, &[key]);
        let loads = take_loads(&mut rig);
        tell_fetched(&mut rig, DONOR, loads, Vec::new());
        assert_eq!(statuses_of(&rig.located(lookup)), [Status::Done]);
        rig.tell(Call::Release, lookup);
    }
    assert_eq!(rig.obeyed.iter().flat_map(|(_, it)| &it.spills).count(), 2);
}

#[test]
fn a_lease_holds_on_disk_too_and_a_put_is_refused_only_when_both_are_held() {
    let mut rig = filled(Config::default(), with_disk(1, 2), &["a", "b"]);
    assert_eq!(rig.exists(&["a", "b"]), [true, true]);
    rig.store(&["c"]);
    assert_eq!(rig.exists(&["a", "b", "c"]), [true; 3]);
    assert_eq!(rig.try_put(put_of(&["d"], PAGE)), [Status::NoSpace]);

    rig.wait(rig.core.config.lease);
    rig.store(&["d"]);
    assert_eq!(
        rig.probe(&["a", "b", "c", "d"])
            .iter()
            .filter(|&&it| it)
            .count(),
        3
    );
    assert_eq!(rig.core.usage().evictions, 1);
}

#[test]
fn a_copy_that_cannot_be_written_or_read_becomes_a_miss_and_frees_its_space() {
    let mut rig = filled(no_lease(), with_disk(1, 8), &["a", "b", "c"]);
    let unwritten = on_disk(&rig).into_values().take(1).collect();
    rig.send(
        DONOR,
        Call::Fetched(Fetched {
            unwritten,
            ..Fetched::default()
        }),
    );
    let lookup = await_lookup(&mut rig, &["b"]);
    let loads = take_loads(&mut rig);
    tell_fetched(&mut rig, DONOR, Vec::new(), loads);

    assert_eq!(statuses_of(&rig.located(lookup)), [Status::NotFound]);
    assert_eq!(rig.probe(&["a", "b", "c"]), [false, false, true]);
    let usage = rig.core.usage();
    assert_eq!((usage.used_bytes, usage.disk_used_bytes), (0, PAGE));
}

#[test]
fn after_a_crash_a_disk_keeps_what_reached_it_and_was_not_removed() {
    let mut rig = filled(
        no_lease(),
        with_disk(1, 8),
        &["kept", "early", "late", "torn", "warm"],
    );
    let mut found = on_disk(&rig);
    found.retain(|_, copy| copy.key != "torn");
    rig.join(offer(OTHER_DONOR, PAGE));
    rig.are_disks_slow = true;
    let unsynced = rig.remove(&["early"], false);
    assert_eq!(rig.answer(unsynced), None);
    rig.event(Event::Closed(DONOR));
    assert_eq!(rig.statuses(unsynced), [Status::Done]);
    rig.are_disks_slow = false;
    rig.wait(2 * rig.core.config.donor_timeout);
    rig.try_remove(&["late"]);

    start_again(&mut rig, found);
    assert_eq!(
        rig.probe(&["kept", "early", "late", "torn", "warm"]),
        [true, false, false, false, false]
    );
    let usage = rig.core.usage();
    assert_eq!(
        (
            usage.objects,
            usage.disk_used_bytes,
            rig.manifests[&DONOR].len()
        ),
        (1, PAGE, 1)
    );
}

#[test]
fn an_eviction_waits_for_no_sync_but_a_later_write_of_that_key_does() {
    let mut rig = filled(no_lease(), with_disk(1, 1), &["a", "b"]);
    rig.are_disks_slow = true;
    rig.store(&["c"]);
    let remove = rig.remove(&["a"], false);
    assert_eq!(rig.answer(remove), None);
    rig.tell_synced(DONOR, u64::MAX);
    assert_eq!(rig.statuses(remove), [Status::NotFound]);
}

#[test]
fn a_disk_syncs_what_an_earlier_master_had_it_forget_before_it_is_believed_to_be_up_to_date() {
    let mut rig = filled(no_lease(), with_disk(1, 8), &["a", "b"]);
    rig.restart();
    rig.are_disks_slow = true;
    let session = rig.rejoin_with(with_disk(1, 8));
    let is_away = |rig: &Rig| rig.copies[&DONOR].oldest_absence().is_some();
    rig.wait(Duration::from_secs(1));
    assert!(is_away(&rig));
    rig.tell_synced(session, u64::MAX);
    assert!(!is_away(&rig));
}

#[test]
fn a_disk_that_does_not_sync_holds_up_a_remove_only_for_a_while() {
    let mut rig = filled(no_lease(), with_disk(1, 8), &["a", "b"]);
    rig.join(offer(OTHER_DONOR, PAGE));
    rig.are_disks_slow = true;
    let remove = rig.remove(&["a"], false);
    rig.wait(Duration::from_secs(6));
    assert_eq!(rig.statuses(remove), [Status::Done]);
    assert_eq!(rig.closed, [DONOR]);
}

#[test]
fn a_disk_that_was_put_back_to_an_earlier_state_is_wiped() {
    for start_count in [2, 3] {
        let last_seen = Join {
            start_count,
            incarnation: 7,
            ..with_disk(1, 8)
        };
        let mut rig = filled(no_lease(), last_seen, &["a", "b"]);
        let found = on_disk(&rig);
        rig.send(DONOR, Call::Leave(Leave::default()));
        start_again(&mut rig, found);
        assert_eq!(
            (rig.probe(&["a"]), rig.core.usage().donors),
            (vec![false], 1)
        );
    }
}

#[test]
fn an_incarnation_whose_report_is_cut_short_brings_no_removed_value_back() {
    let mut rig = Rig::around(Core::new(
        no_lease(),
        EPOCH,
        StoredRoster::Blank,
        Duration::MAX,
    ));
    rig.join(with_disk(1, 8));
    rig.wait(rig.core.config.recovery_wait);
    rig.store(&["a"]);
    rig.store(&["b"]);
    let found = on_disk(&rig);
    rig.join(offer(OTHER_DONOR, PAGE));
    rig.send(DONOR, Call::Leave(Leave::default()));

    let session = SessionId(DONOR.0 + REDIAL);
    rig.stalled.insert(session);
    let join = Join {
        start_count: 2,
        ..with_disk(1, 8)
    };
    rig.send(session, Call::Join(join));
    let ack = Ack {
        sequence: 1,
        sent_at_micros: 0,
        round: 0,
        page: Some(ManifestPage {
            copies: found.values().cloned().collect(),
            is_last: false,
        }),
        ..Ack::default()
    };
    rig.send(session, Call::Ack(ack));
    rig.event(Event::Closed(session));
    rig.try_remove(&["a"]);

    rig.restart();
    start_again(&mut rig, found);
    rig.wait(rig.core.config.recovery_wait);
    assert_eq!(rig.probe(&["a"]), [false]);
}

#[test]
fn a_load_waits_for_readers_but_not_for_pins_or_leases() {
    let mut rig = filled(no_lease(), with_disk(1, 8), &["a"]);
    rig.store_as(pinned(&["b"], Pinning::Hard));
    assert_eq!(statuses_of(&rig.lookup(&["a"]).0), [Status::NoSpace]);

    for (disk_pages, status) in [(1, Status::NoSpace), (2, Status::Loading)] {
        let mut rig = filled(Config::default(), with_disk(1, disk_pages), &["a", "b"]);
        let (_, guard) = rig.lookup(&["b"]);
        let waiting = await_lookup(&mut rig, &["a"]);
        assert_eq!(rig.answer(waiting), None);
        rig.tell(Call::Release, guard);
        assert_eq!(take_loads(&mut rig).len() as u64, disk_pages - 1);
        rig.wait(rig.core.tick());
        assert_eq!(statuses_of(&rig.located(waiting)), [status]);
    }
}

#[test]
fn a_load_goes_to_a_second_disk_if_the_first_has_no_memory() {
    let mut rig = filled(no_lease(), with_disk(1, 8), &[]);
    rig.join(Join {
        disk_bytes: PAGE,
        ..offer(OTHER_DONOR, PAGE)
    });
    let first = donors_of(&rig.store_as(twice(&["a"])))[0];
    let pin = rig.store_as(pinned(&["b"], Pinning::Hard));
    assert_eq!(donors_of(&pin), [first]);

    let lookup = await_lookup(&mut rig, &["a"]);
    let loads = take_loads(&mut rig);
    tell_fetched(&mut rig, OTHER_DONOR, loads, Vec::new());
    assert_eq!(donors_of(&rig.located(lookup)), [OTHER_DONOR]);
}

#[test]
fn a_disk_is_awaited_for_an_hour() {
    for (minutes, is_kept) in [(59, true), (61, false)] {
        let mut rig = filled(no_lease(), with_disk(1, 8), &["a", "b"]);
        let found = on_disk(&rig);
        rig.event(Event::Closed(DONOR));
        rig.wait(Duration::from_secs(minutes * 60));
        start_again(&mut rig, found);
        assert_eq!(rig.probe(&["a"]), [is_kept]);
    }
}

fn spills(rig: &Rig) -> usize {
    rig.obeyed.iter().map(|(_, it)| it.spills.len()).sum()
}

#[test]
fn a_load_that_lacks_memory_moves_nothing_on_other_donors() {
    let mut rig = filled(Config::default(), with_disk(1, 8), &["cold", "read"]);
    rig.join(Join {
        disk_bytes: 8 * PAGE,
        ..offer(OTHER_DONOR, 2 * PAGE)
    });
    assert_eq!(donors_of(&rig.store(&["a", "b"])), [OTHER_DONOR]);
    assert_eq!(rig.exists(&["a", "b"]), [true; 2]);
    rig.lookup(&["read"]);

    let before = spills(&rig);
    assert_eq!(statuses_of(&rig.lookup(&["cold"]).0), [Status::Loading]);
    assert_eq!(spills(&rig), before);
}

#[test]
fn a_pinned_object_that_found_the_disk_full_goes_there_once_it_has_room() {
    let config = Config {
        evict_soft_pinned: false,
        ..Config::default()
    };
    let mut rig = filled(config, with_disk(1, 1), &["leased"]);
    rig.store_as(pinned(&["pinned"], Pinning::Soft));
    assert_eq!(rig.exists(&["leased"]), [true]);
    assert_eq!(rig.try_put(put_of(&["new"], PAGE)), [Status::NoSpace]);

    rig.wait(rig.core.config.lease);
    rig.store(&["new"]);
    assert_eq!(rig.probe(&["leased", "pinned"]), [false, true]);
}

#[test]
fn a_put_waits_for_the_readers_of_leased_memory_that_can_go_to_disk() {
    let mut rig = filled(Config::default(), with_disk(1, 8), &["a"]);
    let (_, guard) = rig.lookup(&["a"]);
    let put = rig.start_put(CLIENT, &["b"], PAGE);
    assert_eq!(rig.answer(put), None);
    rig.tell(Call::Release, guard);
    assert_eq!(statuses_of(&rig.located(put)), [Status::Done]);
}

#[test]
fn a_donor_that_is_handing_over_still_loads() {
    let mut rig = filled(no_lease(), with_disk(2, 8), &["cold", "b", "c"]);
    rig.try_remove(&["c"]);
    rig.join(offer(OTHER_DONOR, PAGE));
    let hand_over_micros = 1_000_000;
    rig.send(
        DONOR,
        Call::Leave(Leave {
            hand_over_micros,
            lingers: false,
        }),
    );

    let lookup = await_lookup(&mut rig, &["cold"]);
    let loads = take_loads(&mut rig);
    tell_fetched(&mut rig, DONOR, loads, Vec::new());
    assert_eq!(statuses_of(&rig.located(lookup)), [Status::Done]);
}

#[test]
fn eviction_leaves_an_absent_donor_the_copy_on_its_disk() {
    let mut rig = filled(no_lease(), with_disk(1, 8), &["a", "b"]);
    let lookup = await_lookup(&mut rig, &["a"]);
    let loads = take_loads(&mut rig);
    tell_fetched(&mut rig, DONOR, loads, Vec::new());
    rig.tell(Call::Release, lookup);
    let found = on_disk(&rig);
    rig.event(Event::Closed(DONOR));

    rig.join(offer(OTHER_DONOR, PAGE));
    for key in numbered("new", 4) {
        rig.store(&[key]);
    }
    start_again(&mut rig, found);
    assert_eq!(rig.probe(&["a", "b"]), [true; 2]);
}

/// Has the donor answer a heartbeat with this offer, and returns the pages that its disk then has.
fn offer_disk(rig: &mut Rig, pages: u64, objects: Option<u64>) -> u64 {
    let bytes = pages * PAGE;
    rig.disk_offer = Some(DiskOffer { bytes, objects });
    rig.wait(rig.core.tick());
    rig.core.usage().disk_capacity_bytes / PAGE
}

#[test]
fn a_disk_that_shrinks_evicts_what_lies_past_its_offer_and_may_grow_again() {
    let keys = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let mut rig = filled(no_lease(), with_disk(1, 8), &keys[..5]);
    assert_eq!(offer_disk(&mut rig, 2, None), 2);
    assert_eq!(rig.probe(&keys[..5]), [true, true, false, false, true]);
    rig.store(&["f"]);
    let mut copies = on_disk(&rig).into_values();
    assert!(copies.all(|it| it.extents[0].addr < 2 * PAGE));

    assert_eq!(offer_disk(&mut rig, 12, Some(3)), 12);
    rig.store(&["g"]);
    rig.store(&["h"]);
    assert_eq!(rig.probe(&keys), [[false; 4], [true; 4]].concat());
}

#[test]
fn a_disk_that_drops_nothing_shrinks_only_as_its_objects_are_removed() {
    let config = Config {
        evict_from_disk: false,
        ..no_lease()
    };
    let mut rig = filled(config, with_disk(1, 8), &["a", "b", "c", "d"]);
    assert_eq!(offer_disk(&mut rig, 1, None), 3);
    assert_eq!(rig.probe(&["a", "b", "c"]), [true; 3]);
    rig.try_remove(&["c"]);
    assert_eq!(offer_disk(&mut rig, 1, None), 2);
}
