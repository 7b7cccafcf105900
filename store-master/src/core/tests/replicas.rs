use store_protocol::{
    ClearReplicas, ClientInfo, Leave, Reason, StartTask, TaskQuery, TaskState, WithdrawDisk,
};

use super::disks::{take_loads, with_disk};
use super::repair::{take_fetches, tell_fetched};
use super::*;
use crate::TaskLimits;

const TICK: Duration = Duration::from_millis(250);

pub(super) fn segment(donor: SessionId) -> String {
    format!("segment-{}", donor.0)
}

fn named(join: Join) -> Join {
    let name = segment(SessionId(join.donor));
    Join { name, ..join }
}

pub(super) fn task(key: &[u8], source: Option<SessionId>, targets: &[SessionId]) -> Call {
    Call::StartTask(StartTask {
        key: key.into(),
        targets: targets.iter().copied().map(segment).collect(),
        source: source.map(segment),
    })
}

pub(super) fn clear(keys: &[impl AsRef<[u8]>], donor: SessionId) -> Call {
    let (keys, segment) = (keys.iter().collect(), segment(donor));
    Call::ClearReplicas(ClearReplicas { keys, segment })
}

/// Three donors of `pages` each. The first has what `put` stores, and the second its other copies.
fn store(config: Config, pages: u64, put: PutStart) -> Rig {
    let mut rig = Rig::without_donors(config);
    let donors = [DONOR, OTHER_DONOR, THIRD_DONOR];
    let (holders, others) = donors.split_at(put.replicas as usize);
    holders
        .iter()
        .for_each(|&it| rig.join(named(offer(it, pages * PAGE))));
    rig.store_as(put);
    others
        .iter()
        .for_each(|&it| rig.join(named(offer(it, pages * PAGE))));
    rig
}

fn quota_of(pages: u64) -> Config {
    Config {
        quotas: Some([(crate::Tenant::default(), pages * PAGE)].into()),
        ..no_lease()
    }
}

fn limited(set: impl FnOnce(&mut TaskLimits)) -> Rig {
    let mut config = no_lease();
    set(&mut config.tasks);
    store(config, 4, put_of(&["a", "b"], PAGE))
}

impl Rig {
    fn start(&mut self, task: Call) -> Result<Id, Reason> {
        self.ask_of_task(CLIENT, task).map(|it| it.id)
    }

    fn start_move(&mut self, key: &str) -> Id {
        self.start(task(key.as_bytes(), Some(DONOR), &[THIRD_DONOR]))
            .unwrap()
    }

    fn state(&mut self, id: Id) -> Result<TaskState, Reason> {
        let query = Call::QueryTask(TaskQuery { id });
        self.ask_of_task(CLIENT, query).map(|it| it.state())
    }

    fn ask_of_task(
        &mut self,
        client: SessionId,
        call: Call,
    ) -> Result<store_protocol::TaskReport, Reason> {
        let call = self.send(client, call);
        match self.answer(call) {
            Some(Reply::Task(report)) => Ok(report),
            Some(Reply::Refusal(refusal)) => Err(refusal.reason()),
            other => panic!("expected a task, got {other:?}"),
        }
    }

    fn land_on(&mut self, donor: SessionId) {
        let fetches = take_fetches(self, donor);
        assert!(!fetches.is_empty());
        tell_fetched(self, donor, fetches, Vec::new());
    }

    fn holders(&mut self, key: &str) -> Vec<SessionId> {
        let (located, guard) = self.lookup(&[key]);
        self.tell(Call::Release, guard);
        donors_of(&located)
    }

    fn repairs(&mut self) -> usize {
        self.wait(Duration::from_secs(2));
        self.obeyed.iter().map(|(_, it)| it.fetches.len()).sum()
    }
}

#[test]
fn a_copy_reaches_each_target_once() {
    let mut rig = store(no_lease(), 1, put_of(&["a"], PAGE));
    let targets = [DONOR, OTHER_DONOR, THIRD_DONOR, OTHER_DONOR];
    let id = rig.start(task(b"a", None, &targets)).unwrap();
    rig.land_on(OTHER_DONOR);
    assert_eq!(rig.state(id), Ok(TaskState::Processing));
    rig.land_on(THIRD_DONOR);
    assert_eq!(rig.state(id), Ok(TaskState::Succeeded));
    assert_eq!(rig.holders("a"), [DONOR, OTHER_DONOR, THIRD_DONOR]);
}

#[test]
fn a_move_keeps_its_source_until_the_target_has_listed_its_copy() {
    let mut rig = store(no_lease(), 1, put_of(&["a"], PAGE));
    let id = rig.start_move("a");
    rig.stalled.insert(THIRD_DONOR);
    rig.land_on(THIRD_DONOR);
    rig.event(Event::Closed(THIRD_DONOR));
    assert_eq!(rig.holders("a"), [DONOR]);

    rig.wait(Duration::from_secs(11));
    assert_eq!(rig.state(id), Ok(TaskState::Failed));
    assert_eq!(rig.holders("a"), [DONOR]);
}

#[test]
fn opposite_moves_leave_a_copy() {
    let mut rig = store(no_lease(), 1, twice(&["a"]));
    rig.stalled.extend([DONOR, OTHER_DONOR]);
    rig.start(task(b"a", Some(DONOR), &[OTHER_DONOR])).unwrap();
    rig.start(task(b"a", Some(OTHER_DONOR), &[DONOR])).unwrap();
    rig.thaw(OTHER_DONOR);
    rig.thaw(DONOR);
    assert_eq!(rig.holders("a"), [OTHER_DONOR]);
    rig.wait(TICK);
    rig.land_on(DONOR);
    assert_eq!(rig.holders("a"), [DONOR]);
}

#[test]
fn a_move_waits_for_no_reader_but_its_source_keeps_its_bytes_for_them() {
    let mut rig = store(Config::default(), 1, put_of(&["a"], PAGE));
    let (_, guard) = rig.lookup(&["a"]);
    let id = rig.start_move("a");
    rig.land_on(THIRD_DONOR);
    assert_eq!(rig.state(id), Ok(TaskState::Succeeded));
    assert_eq!(rig.holders("a"), [THIRD_DONOR]);
    assert_eq!(rig.core.usage().used_bytes, 2 * PAGE);
    rig.tell(Call::Release, guard);
    assert_eq!(rig.core.usage().used_bytes, PAGE);
}

#[test]
fn moves_of_an_object_that_is_being_read_do_not_pile_up_its_copies() {
    let mut rig = store(no_lease(), 4, put_of(&["a"], PAGE));
    let (_, guard) = rig.lookup(&["a"]);
    rig.start_move("a");
    rig.land_on(THIRD_DONOR);
    let back = rig.start(task(b"a", Some(THIRD_DONOR), &[DONOR])).unwrap();
    assert_eq!(rig.core.usage().used_bytes, 2 * PAGE);
    rig.tell(Call::Release, guard);
    rig.wait(TICK);
    rig.land_on(DONOR);
    assert_eq!(rig.state(back), Ok(TaskState::Succeeded));
}

#[test]
fn a_task_does_not_outlive_its_value() {
    let mut rig = store(no_lease(), 2, put_of(&["a"], PAGE));
    let id = rig.start_move("a");
    let new = rig.store_as(upsert_of(&["a"]));
    rig.land_on(THIRD_DONOR);
    rig.wait(TICK);
    assert_eq!(rig.state(id), Ok(TaskState::Failed));
    assert_eq!(rig.holders("a"), donors_of(&new));
    assert_eq!(rig.core.usage().used_bytes, PAGE);
}

#[test]
fn an_object_on_disk_is_loaded_and_then_leaves_the_disk_too() {
    let mut rig = Rig::without_donors(no_lease());
    rig.join(named(with_disk(1, 8)));
    rig.store(&["a"]);
    rig.store(&["b"]);
    rig.join(named(offer(THIRD_DONOR, PAGE)));
    let id = rig.start_move("a");
    let loads = take_loads(&mut rig);
    tell_fetched(&mut rig, DONOR, loads, Vec::new());
    rig.wait(TICK);
    rig.land_on(THIRD_DONOR);
    assert_eq!(rig.state(id), Ok(TaskState::Succeeded));
    assert!(rig.manifests[&DONOR].values().all(|it| it.key == "b"));
}

#[test]
fn no_repair_undoes_a_clear_or_a_move_even_under_the_next_master() {
    for call in [
        clear(&["a"], DONOR),
        task(b"a", Some(DONOR), &[OTHER_DONOR]),
    ] {
        let mut rig = store(no_lease(), 1, twice(&["a"]));
        rig.send(CLIENT, call);
        rig.join(offer(SessionId(13), PAGE));
        assert_eq!(rig.repairs(), 0);
        rig.restart();
        for donor in [DONOR, OTHER_DONOR, THIRD_DONOR, SessionId(13)] {
            rig.rejoin(donor, 1);
        }
        assert_eq!(rig.repairs(), 0);
        assert_eq!(rig.holders("a"), [OTHER_DONOR]);
    }
}

#[test]
fn a_copy_whose_donor_missed_its_clear_does_not_return_after_a_remove() {
    for last in [
        clear(&["a"], OTHER_DONOR),
        Call::Remove(Remove {
            keys: ["a"].iter().collect(),
            force: false,
        }),
    ] {
        let mut rig = store(no_lease(), 1, twice(&["a"]));
        rig.event(Event::Closed(DONOR));
        for call in [clear(&["a"], DONOR), last] {
            let call = rig.send(CLIENT, call);
            assert_eq!(rig.statuses(call), [Status::Done]);
        }
        rig.restart();
        assert_eq!(rig.manifests[&DONOR].len(), 1);
        for donor in [DONOR, OTHER_DONOR, THIRD_DONOR] {
            rig.rejoin(donor, 1);
        }
        rig.wait(Duration::from_secs(1));
        assert_eq!(rig.probe(&["a"]), [false]);
    }
}

#[test]
fn a_tenant_reaches_neither_the_objects_nor_the_tasks_of_another() {
    let mut rig = store(no_lease(), 1, put_of(&["a"], PAGE));
    let caller = ClientInfo {
        tenant: "blue".into(),
        ..ClientInfo::default()
    };
    rig.core.open(OTHER_CLIENT, &caller).unwrap();
    let id = rig.start_move("a");
    let query = rig.ask_of_task(OTHER_CLIENT, Call::QueryTask(TaskQuery { id }));
    let copy = rig.ask_of_task(OTHER_CLIENT, task(b"a", None, &[OTHER_DONOR]));
    assert_eq!(
        (query, copy),
        (Err(Reason::NoSuchTask), Err(Reason::NoSuchKey))
    );
    let cleared = rig.send(OTHER_CLIENT, clear(&["a"], DONOR));
    assert_eq!(rig.statuses(cleared), [Status::NotFound]);
}

#[test]
fn copies_that_are_under_way_together_keep_to_the_quota() {
    let mut rig = store(quota_of(3), 2, pinned(&["a", "b"], Pinning::Hard));
    let copies = [b"a", b"b"].map(|it| rig.start(task(it, None, &[OTHER_DONOR])).unwrap());
    rig.land_on(OTHER_DONOR);
    rig.wait(12 * TICK);
    assert_eq!(
        copies.map(|it| rig.state(it)),
        [TaskState::Succeeded, TaskState::Failed].map(Ok)
    );
    assert_eq!(rig.core.usage().used_bytes, 3 * PAGE);
}

#[test]
fn a_move_whose_source_has_gone_keeps_to_the_quota() {
    let mut rig = store(quota_of(1), 1, pinned(&["a"], Pinning::Hard));
    rig.start_move("a");
    let second = rig.start(task(b"a", Some(DONOR), &[OTHER_DONOR])).unwrap();
    rig.land_on(THIRD_DONOR);
    rig.wait(12 * TICK);
    assert_eq!(rig.state(second), Ok(TaskState::Failed));
    assert_eq!(rig.core.usage().used_bytes, PAGE);
}

#[test]
fn a_copy_keeps_to_the_quota_and_a_move_needs_none() {
    let mut rig = store(quota_of(1), 1, pinned(&["a"], Pinning::Hard));
    let copy = rig.start(task(b"a", None, &[OTHER_DONOR])).unwrap();
    rig.wait(12 * TICK);
    let moved = rig.start_move("a");
    rig.land_on(THIRD_DONOR);
    assert_eq!(rig.state(copy), Ok(TaskState::Failed));
    assert_eq!(rig.state(moved), Ok(TaskState::Succeeded));
}

#[test]
fn the_tables_of_tasks_keep_to_their_limits() {
    let mut rig = limited(|it| (it.max_pending, it.max_processing, it.max_finished) = (1, 1, 1));
    let (first, second) = (rig.start_move("a"), rig.start_move("b"));
    assert_eq!(rig.state(second), Ok(TaskState::Pending));
    assert_eq!(
        rig.start(task(b"a", None, &[DONOR])),
        Err(Reason::TooManyTasks)
    );
    rig.land_on(THIRD_DONOR);
    assert_eq!(rig.state(first), Ok(TaskState::Succeeded));
    rig.land_on(THIRD_DONOR);
    assert_eq!(rig.state(first), Err(Reason::NoSuchTask));
}

#[test]
fn a_task_that_has_timed_out_drops_nothing() {
    let mut rig = limited(|it| {
        (it.pending_timeout, it.processing_timeout) = (Some(TICK), Some(3 * TICK));
        it.max_processing = 1;
    });
    let tasks = [rig.start_move("a"), rig.start_move("b")];
    rig.wait(2 * TICK);
    assert_eq!(
        tasks.map(|it| rig.state(it)),
        [TaskState::Processing, TaskState::Failed].map(Ok)
    );
    rig.wait(2 * TICK);
    rig.land_on(THIRD_DONOR);
    assert_eq!(rig.state(tasks[0]), Ok(TaskState::Failed));
    assert_eq!(rig.holders("a"), [DONOR, THIRD_DONOR]);
}

#[test]
fn a_failed_fetch_is_tried_again_as_often_as_allowed() {
    let mut rig = limited(|it| it.max_retries = 1);
    let id = rig.start_move("a");
    for state in [TaskState::Processing, TaskState::Failed] {
        let fetches = take_fetches(&mut rig, THIRD_DONOR);
        tell_fetched(&mut rig, THIRD_DONOR, Vec::new(), fetches);
        rig.wait(TICK);
        assert_eq!(rig.state(id), Ok(state));
    }
}

#[test]
fn a_donor_that_lingers_serves_what_has_nowhere_to_go_until_its_deadline() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["a"]);
    let leave = Leave {
        hand_over_micros: store_protocol::micros(4 * TICK),
        lingers: true,
    };
    rig.send(DONOR, Call::Leave(leave));
    rig.wait(3 * TICK);
    assert_eq!(rig.probe(&["a"]), [true]);
    rig.wait(TICK);
    assert_eq!(rig.probe(&["a"]), [false]);
}

#[test]
fn a_withdrawn_disk_takes_no_more() {
    let mut rig = Rig::without_donors(no_lease());
    rig.join(with_disk(1, 8));
    rig.send(DONOR, Call::WithdrawDisk(WithdrawDisk {}));
    rig.store(&["a"]);
    rig.store(&["b"]);
    assert_eq!(rig.core.usage().disk_used_bytes, 0);
}
