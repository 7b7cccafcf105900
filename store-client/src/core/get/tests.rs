use store_protocol::{Extent, Id, Located, Placement, Welcome};

use super::*;

const GUARD: Duration = Duration::from_secs(2);

#[test]
fn a_donor_that_the_master_is_about_to_hide_is_waited_for_once() {
    let (mut get, mut now) = stalled_get();
    assert_eq!(look_up(&mut get, now, Some(Duration::ZERO)), 0);
    assert!(matches!(get.poll_action(now), Action::Wait(_)));
    now += DOUBT_PAUSE;
    assert_eq!(look_up(&mut get, now, None), 0);
    assert!(matches!(get.result(0), Some(Err(Error::NotFound))));
}

#[test]
fn a_donor_that_the_master_hears_again_is_read_again() {
    let (mut get, now) = stalled_get();
    assert_eq!(look_up(&mut get, now, Some(GUARD / 8)), 0);
    assert!(matches!(get.poll_action(now), Action::Wait(_)));
    assert_eq!(look_up(&mut get, now + DOUBT_PAUSE, Some(GUARD)), 1);
}

/// A get of one key whose only donor has been silent for a guard, and the time.
fn stalled_get() -> (Get, Duration) {
    let (keys, targets) = (Keys::from_iter(["key"]), [Ok(ReadTarget::Whole(1))]);
    let mut get = Get::new(Duration::ZERO, keys, targets, 5 * GUARD);
    assert_eq!(look_up(&mut get, Duration::ZERO, Some(GUARD)), 1);
    let (peer, after) = ("donor".into(), GUARD);
    let stall = transport_core::Error::TimedOut { peer, after };
    get.handle_transfer(GUARD, 0, Err(stall));
    assert!(matches!(get.poll_action(GUARD), Action::MarkUnhealthy(..)));
    (get, GUARD)
}

/// Answers a lookup with a copy under `guard`, or with none, and counts the reads that follow.
fn look_up(get: &mut Get, now: Duration, guard: Option<Duration>) -> usize {
    assert!(matches!(get.poll_action(now), Action::Call(_)));
    let micros = |it: Duration| it.as_micros() as u64;
    let mut object = Object::from(guard.map_or(Status::NotFound, |_| Status::Done));
    object.placements.extend(guard.map(|_| Placement {
        id: Id::default(),
        site: 0,
        extents: [Extent { addr: 0, len: 1 }].into(),
    }));
    let site = Site {
        guard_micros: guard.map_or(0, micros),
        ..Site::default()
    };
    let located = Located {
        objects: [object].into_iter().collect(),
        sites: vec![site],
        ..Located::default()
    };
    let welcome = Welcome {
        guard_micros: micros(GUARD),
        renew_micros: micros(GUARD / 4),
        ..Welcome::default()
    };
    let hold = HoldTiming::new(now, 0, &welcome);
    get.handle_reply(now, Ok((Reply::Located(located), hold)));
    let reads = get.poll_transfers([Distance::Elsewhere], &UnhealthyDonors::new(), |_, _| false);
    reads.len()
}
