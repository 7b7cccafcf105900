use store_protocol::Sweep;

use super::*;

fn removal(from: u32) -> Call {
    Call::Sweep(Sweep {
        from,
        remove: true,
        ..Sweep::default()
    })
}

#[test]
fn a_sweep_takes_short_steps_and_spares_leased_and_unfinished_objects() {
    let mut rig = Rig::new(Config::default(), 4000);
    rig.store(&numbered("key", 3000));
    rig.exists(&["key7"]);
    rig.start_put(OTHER_CLIENT, &["unfinished"], PAGE);

    let (mut steps, mut next) = (Vec::new(), Some(0));
    while let Some(from) = next {
        let call = rig.send(CLIENT, removal(from));
        let Some(Reply::Swept(swept)) = rig.answer(call) else {
            panic!("the step from {from} was not answered");
        };
        steps.push(swept.removed);
        next = swept.next;
    }
    assert_eq!(steps.iter().sum::<u64>(), 2999);
    assert_eq!(steps.iter().max(), Some(&1024));
    assert_eq!(rig.core.usage().objects, 2);
}

#[test]
fn a_step_is_answered_once_the_donors_have_forgotten() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store(&["a"]);
    rig.stalled.insert(DONOR);
    let call = rig.send(CLIENT, removal(0));
    assert_eq!(rig.answer(call), None);
    rig.thaw(DONOR);
    assert!(matches!(rig.answer(call), Some(Reply::Swept(it)) if it.removed == 1));
}

#[test]
fn a_listing_of_long_keys_stays_small() {
    let mut rig = Rig::new(no_lease(), 8);
    rig.store(&numbered(&"k".repeat(200 << 10), 8));
    let listed = rig.core.list_of(&Default::default(), 0);
    assert_eq!((listed.keys.len(), listed.next), (2, Some(2)));
}
