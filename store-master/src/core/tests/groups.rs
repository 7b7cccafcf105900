use store_protocol::limits::MAX_GROUP_MEMBERS;

use super::*;

fn grouped(keys: &[impl AsRef<[u8]>], ids: &[&str]) -> PutStart {
    put_on(keys, |params| params.groups = Some(ids.iter().collect()))
}

#[test]
fn a_lease_covers_the_whole_group_and_nothing_else() {
    let mut rig = Rig::new(Config::default(), 8);
    rig.store_as(grouped(
        &["gone", "k", "other", "alone"],
        &["p", "p", "q", ""],
    ));
    rig.store_as(grouped(&["v", "lone"], &["p", ""]));
    rig.store_as(upsert_of(&["v"]));
    rig.try_remove(&["gone"]);
    rig.store(&["in its slot"]);

    rig.exists(&["k", "alone"]);
    assert_eq!(rig.try_remove(&["v"]), [Status::Leased]);
    let others = rig.try_remove(&["other", "lone", "in its slot"]);
    assert_eq!(others, [Status::Done; 3]);
}

#[test]
fn a_group_is_evicted_together_but_for_its_pinned_members() {
    let mut rig = Rig::new(no_lease(), 4);
    rig.store_as(grouped(&["k", "other", "v"], &["p", "q", "p"]));
    let mut start = grouped(&["pinned"], &["p"]);
    start.params.as_mut().unwrap().set_pinning(Pinning::Soft);
    rig.store_as(start);

    rig.store(&["new"]);
    let left = rig.probe(&["k", "v", "other", "pinned"]);
    assert_eq!(left, [false, false, true, true]);
}

#[test]
fn a_full_group_takes_no_new_key_but_its_members_can_be_replaced() {
    let mut rig = Rig::new(no_lease(), 2 * MAX_GROUP_MEMBERS as u64);
    let keys = numbered("key", MAX_GROUP_MEMBERS);
    rig.store_as(grouped(&keys, &vec!["p"; keys.len()]));
    let mut start = grouped(&["new", "key0"], &["p", "p"]);
    start.params.as_mut().unwrap().replace = true;
    assert_eq!(rig.try_put(start), [Status::GroupFull, Status::Done]);
}
