//! A detector against a scripted master, a millisecond at a time.

use std::mem;

use proptest::prelude::*;

use super::*;

const TIMEOUT: Duration = ms(10_000);

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Master {
    Ready,
    Busy,
    Rebuilding,
    Frozen,
    Dead,
}

struct Rig {
    detector: FailureDetector,
    now: Duration,
    master: Master,
    has_unanswered_ping: bool,
    dials: usize,
}

impl Rig {
    /// A client that has been connected, and idle, for so long.
    fn idle_for(time: Duration) -> Self {
        let mut rig = Self {
            detector: FailureDetector::new(Duration::ZERO, &Config::default()),
            now: Duration::ZERO,
            master: Master::Ready,
            has_unanswered_ping: false,
            dials: 0,
        };
        rig.idle(time + ms(5));
        rig
    }

    fn idle(&mut self, time: Duration) {
        (0..time.as_millis()).for_each(|_| self.step());
    }

    fn step(&mut self) {
        self.now += ms(1);
        let (detector, now) = (&mut self.detector, self.now);
        let readiness = match self.master {
            Master::Ready => Some(Readiness::Ready),
            Master::Rebuilding => Some(Readiness::Rebuilding),
            Master::Busy => Some(Readiness::Busy),
            Master::Frozen | Master::Dead => None,
        };
        loop {
            match detector.poll_action(now) {
                DetectorAction::Dial => self.dials += 1,
                DetectorAction::Ping(_) => self.has_unanswered_ping = true,
                DetectorAction::Sleep(_) => break,
            }
        }
        if self.master == Master::Dead {
            if detector.is_connected {
                detector.handle_close(now);
            }
            (0..mem::take(&mut self.dials)).for_each(|_| detector.handle_dial_failure(now, false));
        } else if let Some(readiness) = readiness {
            if mem::take(&mut self.dials) > 0 {
                let welcome = Welcome {
                    is_rebuilding: readiness == Readiness::Rebuilding,
                    ..Welcome::default()
                };
                detector.handle_welcome(now, &welcome);
            } else if detector.is_connected && mem::take(&mut self.has_unanswered_ping) {
                detector.handle_reply(now, Some(&Reply::Pong(readiness.into())));
            }
        }
    }

    /// How a call ends, and how long that takes. The master turns `Ready` after `recovery`.
    fn call_until(&mut self, kind: CallKind, recovery: Duration) -> (Result<(), Expiry>, Duration) {
        let (began, wait) = (self.now, self.detector.begin(self.now, kind));
        let mut is_blocked = false;
        loop {
            if !self.detector.admits(self.now, &wait) && !mem::replace(&mut is_blocked, true) {
                self.detector.handle_blocked_call(self.now, &wait);
            }
            if self.now - began >= recovery {
                self.master = Master::Ready;
            }
            if self.master == Master::Ready && self.detector.admits(self.now, &wait) {
                return (Ok(()), self.now - began);
            } else if let Err(expiry) = self.detector.poll_wait(self.now, &wait) {
                return (Err(expiry), self.now - began);
            }
            self.step();
        }
    }

    fn call(&mut self, kind: CallKind) -> (Result<(), Expiry>, Duration) {
        self.call_until(kind, Duration::MAX)
    }
}

fn outage() -> impl Strategy<Value = (Master, Expiry)> {
    prop::sample::select(vec![
        (Master::Dead, Expiry::Disconnected),
        (Master::Frozen, Expiry::Silent),
        (Master::Rebuilding, Expiry::Rebuilding),
    ])
}

fn up_to(millis: u64) -> impl Strategy<Value = Duration> {
    (0..millis).prop_map(ms)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn an_outage_is_waited_for_once_and_the_first_call_after_it_works(
        (outage, expiry) in outage(),
        before in up_to(600),
        idle in up_to(2000),
        idle_at_the_end in up_to(3000),
    ) {
        let mut rig = Rig::idle_for(before);
        let began = rig.now;
        rig.master = outage;
        rig.idle(idle);
        let at_once = if outage == Master::Frozen { GRACE_PERIOD } else { ms(2) };

        prop_assert_eq!(rig.call(CallKind::Urgent).0, Err(expiry));
        prop_assert!(rig.now - began <= ms(950).max(idle + at_once));
        prop_assert!(rig.call(CallKind::Urgent).1 <= at_once);

        prop_assert!(rig.call(CallKind::Index).0.is_err());
        prop_assert!((TIMEOUT..TIMEOUT + ms(300)).contains(&(rig.now - began)));
        rig.idle(ms(300));
        for kind in [CallKind::Index, CallKind::Urgent] {
            let (result, took) = rig.call(kind);
            prop_assert_eq!((result, took <= at_once), (Err(expiry), true));
        }

        rig.idle(idle_at_the_end);
        prop_assert_eq!(rig.call_until(CallKind::Urgent, Duration::ZERO).0, Ok(()));
    }

    #[test]
    fn a_master_that_has_been_refusing_has_time_for_a_slow_welcome(
        outage in prop::sample::select(vec![Master::Dead, Master::Rebuilding]),
        idle in up_to(600),
        delay in up_to(240),
    ) {
        let mut rig = Rig::idle_for(ms(100));
        rig.master = outage;
        rig.idle(ms(2000) + idle);
        rig.master = Master::Frozen;
        prop_assert_eq!(rig.call_until(CallKind::Urgent, delay).0, Ok(()));
    }

    #[test]
    fn other_calls_ride_out_a_takeover((outage, _) in outage(), length in up_to(9900)) {
        let mut rig = Rig::idle_for(ms(100));
        rig.master = outage;
        let (result, took) = rig.call_until(CallKind::Index, length);
        prop_assert_eq!((result, took <= length + ms(60)), (Ok(()), true));
    }

    #[test]
    fn a_pause_of_this_process_is_no_outage(before in up_to(600), pause in up_to(60_000)) {
        let mut rig = Rig::idle_for(before);
        rig.master = Master::Frozen;
        rig.idle(ms(250));
        let wait = rig.detector.begin(rig.now, CallKind::Urgent);
        rig.now += pause;
        for _ in 0..100 {
            prop_assert!(rig.detector.poll_wait(rig.now, &wait).is_ok());
            rig.step();
        }
    }
}

#[test]
fn refusals_that_give_way_to_silence_hold_up_one_call() {
    let mut rig = Rig::idle_for(ms(100));
    rig.master = Master::Dead;
    rig.idle(ms(2000));
    rig.master = Master::Frozen;
    let waits = [(); 3].map(|()| rig.call(CallKind::Urgent).1);
    assert_eq!(waits, [ms(250), GRACE_PERIOD, GRACE_PERIOD]);
}

#[test]
fn a_connection_that_speaks_again_is_kept() {
    let mut rig = Rig::idle_for(ms(100));
    rig.master = Master::Frozen;
    rig.idle(ms(2000));
    assert!(rig.dials > 0 && rig.detector.needs_connection(rig.now));
    rig.detector.handle_reply(rig.now, None);
    assert!(!rig.detector.needs_connection(rig.now));
}

#[test]
fn a_busy_master_has_the_whole_timeout() {
    let mut rig = Rig::idle_for(ms(100));
    rig.master = Master::Busy;
    assert_eq!(
        rig.call(CallKind::Urgent),
        (Err(Expiry::Unanswered), TIMEOUT)
    );
    assert_eq!(
        rig.call_until(CallKind::Urgent, ms(5000)),
        (Ok(()), ms(5000))
    );
}

#[test]
fn a_long_answer_that_keeps_arriving_is_no_outage() {
    let mut rig = Rig::idle_for(ms(100));
    let wait = rig.detector.begin(rig.now, CallKind::Urgent);
    rig.master = Master::Frozen;
    for _ in 0..10 {
        rig.idle(ms(500));
        assert!(rig.detector.poll_wait(rig.now, &wait).is_ok());
        rig.detector.handle_reply(rig.now, None);
    }
}

#[test]
fn a_rebuild_holds_up_no_call_that_needs_no_index() {
    let mut rig = Rig::idle_for(ms(100));
    rig.master = Master::Rebuilding;
    rig.idle(2 * TIMEOUT);
    let admits = |kind| {
        rig.detector
            .admits(rig.now, &rig.detector.begin(rig.now, kind))
    };
    assert_eq!(
        (admits(CallKind::Contact), admits(CallKind::Index)),
        (true, false)
    );
}
