//! The work of one event does not grow with the index, or with the calls that it cannot help.

use super::*;
use crate::core::objects::TenantId;

const KEYS: usize = 5000;

impl Rig {
    /// Takes one event, and none of the background work that follows it.
    fn step(&mut self, event: Event) -> Vec<Output> {
        self.core.handle(self.now, event).collect()
    }

    fn lease_and_lapse(&mut self, keys: &[String]) {
        self.exists(&Vec::from_iter(keys.iter().map(String::as_str)));
        self.now += self.core.config.lease;
    }

    fn kept_pages(&self) -> u64 {
        let donors = self.core.catalog.donors.iter();
        donors.map(|(_, it)| it.kept_bytes / PAGE).sum()
    }
}

/// A full store whose leases have all just run out.
fn with_lapsed_leases() -> Rig {
    let config = Config {
        lease: Duration::from_millis(100),
        ..Config::default()
    };
    let (mut rig, keys) = (Rig::new(config, KEYS as u64), numbered("key", KEYS));
    rig.store(&keys);
    rig.lease_and_lapse(&keys);
    rig
}

#[test]
fn leases_that_run_out_together_end_in_short_steps() {
    let mut rig = with_lapsed_leases();
    rig.step(Event::Tick);
    let mut kept = vec![rig.kept_pages()];
    while rig.core.has_background_work() {
        rig.step(Event::Background);
        kept.push(rig.kept_pages());
    }
    assert_eq!(kept, [3976, 2952, 1928, 904, 0]);
}

#[test]
fn a_put_waits_for_the_end_of_leases_that_have_run_out() {
    let mut rig = with_lapsed_leases();
    let whole = put_of(&["whole"], KEYS as u64 * PAGE);
    assert_eq!(rig.try_put(whole), [Status::Done]);
}

#[test]
fn an_upsert_keeps_the_old_value_where_leases_that_have_run_out_leave_room_beside_it() {
    let mut rig = with_lapsed_leases();
    rig.join(offer(OTHER_DONOR, 2000 * PAGE));
    rig.store_as(put_of(&["large"], 2000 * PAGE));
    rig.lease_and_lapse(&numbered("key", KEYS));
    rig.exists(&["large"]);
    let upsert = PutStart {
        lens: vec![2000 * PAGE],
        ..upsert_of(&["large"])
    };
    assert_eq!(rig.try_put(upsert), [Status::Done]);
    assert_eq!(rig.probe(&["large"]), [true]);
}

#[test]
fn a_released_guard_reaches_the_put_that_it_helps_behind_many_that_it_does_not() {
    let mut rig = Rig::new(no_lease(), 2);
    rig.store(&["a", "b"]);
    let ((_, first), _) = (rig.lookup(&["a"]), rig.lookup(&["b"]));
    for key in numbered("long", 100) {
        rig.start_put(OTHER_CLIENT, &[key], 2 * PAGE);
    }
    let short = rig.start_put(CLIENT, &["short"], PAGE);
    assert_eq!(rig.answer(short), None);

    rig.tell(Call::Release, first);
    assert_eq!(statuses_of(&rig.located(short)), [Status::Done]);
    assert_eq!(rig.core.puts.waiting.len(), 100);
}

#[test]
fn a_released_guard_that_frees_no_room_has_no_put_tried_again() {
    let mut rig = Rig::new(Config::default(), 2);
    rig.store(&["leased"]);
    let (_, guard) = rig.lookup(&["leased"]);
    rig.start_put(OTHER_CLIENT, &["unfinished"], PAGE);
    rig.start_put(CLIENT, &["waiting"], PAGE);
    // A try would find this out, and refuse it.
    rig.core.puts.waiting[0].start.lens.clear();

    rig.tell(Call::Release, guard);
    assert_eq!(rig.core.puts.waiting.len(), 1);
    rig.event(Event::Tick);
    assert_eq!(rig.core.puts.waiting.len(), 0);
}

#[test]
fn a_donor_that_missed_many_orders_reports_anew_and_keeps_the_rest() {
    let (mut rig, keys) = (Rig::new(no_lease(), 1 << 20), numbered("key", 33_000));
    rig.store(&keys);
    rig.event(Event::Closed(DONOR));
    rig.remove(&keys[1..], true);
    let session = SessionId(DONOR.0 + (rig.last_call + 1) * REDIAL);
    rig.stalled.insert(session);
    assert_eq!(rig.rejoin(DONOR, 1 << 20), session);
    let mut orders = rig.unanswered.iter().map(|(_, it)| it);
    assert!(orders.all(|it| it.forgets.is_empty() && !it.wipe));

    // The rig's donors take too long over so many forgets.
    rig.manifests
        .get_mut(&DONOR)
        .unwrap()
        .retain(|_, it| it.key.len() == "key0".len());
    rig.thaw(session);
    assert_eq!(rig.probe(&["key0", "key1"]), [true, false]);
}

#[test]
fn a_dead_donor_leaves_in_short_steps_and_is_freed_outside_the_core() {
    let (mut rig, keys) = (Rig::new(no_lease(), 1 << 20), numbered("key", 2 * KEYS));
    rig.store(&keys);
    rig.event(Event::Closed(DONOR));
    rig.remove(&keys[..KEYS], true);
    while rig.core.purged_to.is_none() {
        rig.now += rig.core.tick();
        rig.step(Event::Tick);
    }
    assert!(rig.core.catalog.donors.left_behind.has_backlog());
    assert!(rig.core.take_garbage().is_some());

    let mut left = rig.core.usage().objects;
    while rig.core.has_background_work() {
        rig.step(Event::Background);
        let before = std::mem::replace(&mut left, rig.core.usage().objects);
        assert!(before - left <= 2048);
    }
    assert_eq!(left, 0);
    assert!(rig.core.take_garbage().is_some());

    let catalog = &rig.core.catalog;
    let is_left_behind = |key: &str| {
        let hash = catalog.index.hash(TenantId::default().key(key.as_bytes()));
        catalog.donors.left_behind.may_contain(hash)
    };
    assert!(keys.iter().all(|it| is_left_behind(it)) && !is_left_behind("other"));
}
