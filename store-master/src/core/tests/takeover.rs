use super::*;

const SUCCESSOR: SessionId = SessionId(DONOR.0 + REDIAL);
const OLD_ENGINE: u64 = 7;
const NEW_ENGINE: u64 = 8;

fn serving(keys: &[&str]) -> Rig {
    let mut rig = Rig::without_donors(no_lease());
    rig.join(Join {
        incarnation: OLD_ENGINE,
        ..offer(DONOR, 2 * PAGE)
    });
    rig.store(keys);
    rig
}

fn successor_of(predecessor: u64) -> Call {
    Call::Join(Join {
        incarnation: NEW_ENGINE,
        predecessor,
        seen_epoch: EPOCH,
        attempt: 1,
        ..offer(DONOR, 2 * PAGE)
    })
}

#[test]
fn readers_are_sent_to_a_successor_at_once_and_it_reports_nothing() {
    let mut rig = serving(&["a"]);
    let (before, _) = rig.lookup(&["a"]);
    rig.stalled.insert(SUCCESSOR);
    let join = rig.send(SUCCESSOR, successor_of(OLD_ENGINE));

    let (after, _) = rig.lookup(&["a"]);
    assert_eq!(after.objects, before.objects);
    assert_eq!(after.sites[0].incarnation, NEW_ENGINE);
    assert_eq!(after.sites[0].guard_micros, before.sites[0].guard_micros);
    assert_eq!(rig.closed, [DONOR]);

    rig.thaw(SUCCESSOR);
    assert!(matches!(rig.answer(join), Some(Reply::Joined(_))));
    let mut orders = rig.obeyed.iter().filter(|(to, _)| *to == SUCCESSOR);
    assert!(orders.all(|(_, it)| !it.report && !it.wipe));
}

#[test]
fn a_successor_gets_what_its_predecessor_owed_before_any_space_is_reused() {
    let mut rig = serving(&["kept", "removed"]);
    rig.stalled.extend([DONOR, SUCCESSOR]);
    rig.remove(&["removed"], true);
    rig.send(SUCCESSOR, successor_of(OLD_ENGINE));
    let put = rig.start_put(CLIENT, &["new"], PAGE);
    assert_eq!(rig.answer(put), None);

    rig.thaw(SUCCESSOR);
    assert_eq!(rig.located(put).sites[0].incarnation, NEW_ENGINE);
    let keys = rig.manifests[&DONOR].values().map(|it| &it.key[..]);
    assert!(keys.eq([b"kept"]));
}

#[test]
fn the_successor_of_another_engine_starts_with_a_report() {
    let mut rig = serving(&["a"]);
    rig.stalled.insert(SUCCESSOR);
    rig.send(SUCCESSOR, successor_of(OLD_ENGINE + 100));
    assert_eq!(rig.exists(&["a"]), [false]);
}
