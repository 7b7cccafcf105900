use super::*;

#[test]
fn soft_pins_are_evicted_last_and_hard_pins_never() {
    let mut rig = Rig::new(no_lease(), 3);
    rig.store_as(pinned(&["hard"], Pinning::Hard));
    rig.store_as(pinned(&["soft"], Pinning::Soft));
    rig.store(&["plain"]);
    rig.store_as(pinned(&["second"], Pinning::Hard));
    assert_eq!(rig.probe(&["hard", "soft", "plain"]), [true, true, false]);
    rig.store_as(pinned(&["third"], Pinning::Hard));
    assert_eq!(rig.probe(&["hard", "soft"]), [true, false]);

    assert_eq!(rig.try_put(put_of(&["more"], PAGE)), [Status::NoSpace]);
    assert_eq!(rig.try_remove(&["hard"]), [Status::Done]);
}

#[test]
fn a_soft_pin_ends_on_time_whatever_reads_and_upserts_it() {
    let config = Config {
        soft_pin_ttl: Duration::from_secs(4),
        evict_soft_pinned: false,
        ..no_lease()
    };
    let mut rig = Rig::new(config, 2);
    rig.store_as(put_on(&["long"], |params| {
        params.set_pinning(Pinning::Soft);
        params.soft_pin_micros = Some(60_000_000);
    }));
    rig.store_as(pinned(&["short"], Pinning::Soft));
    rig.wait(Duration::from_secs(3));
    rig.exists(&["short"]);
    rig.store_as(upsert_of(&["short"]));
    assert_eq!(rig.try_put(put_of(&["new"], PAGE)), [Status::NoSpace]);
    assert_eq!(rig.core.soft_pins(), 2);

    rig.wait(Duration::from_secs(1));
    rig.store(&["new"]);
    assert_eq!(rig.probe(&["long", "short"]), [true, false]);
    assert_eq!(rig.core.soft_pins(), 1);
}

#[test]
fn an_upsert_can_take_a_pin_away() {
    let mut rig = Rig::new(no_lease(), 1);
    rig.store_as(pinned(&["a"], Pinning::Hard));
    rig.store_as(put_on(&["a"], |params| {
        params.replace = true;
        params.set_pinning(Pinning::Unpinned);
    }));
    rig.store(&["b"]);
    assert_eq!(rig.probe(&["a"]), [false]);
}
