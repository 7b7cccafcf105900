//! Telling a dead path from a fabric that has paused.
//!
//! Both are silent. But while a fabric pauses no path answers, so new connections would gain
//! nothing. A silent queue pair is therefore given up early only if the peer answers on another.

use std::time::{Duration, Instant};

use crate::RdmaConfig;

/// Longer than a link in use goes without trying a path. After such a gap, silence counts afresh.
const LONGEST_GAP: Duration = Duration::from_secs(5);

/// How long a queue pair may be silent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// Before it is in doubt, and the link looks for other signs of life.
    pub doubt: Duration,
    /// After such a sign. That covers a retransmission, by which each queue pair finds in its own
    /// time that a pause is over.
    pub grace: Duration,
    /// With no such sign.
    pub limit: Duration,
    /// The NIC sends a packet again after 4.096 µs times two to this power.
    pub ack_exponent: u8,
}

impl Timeouts {
    pub(crate) fn new(config: &RdmaConfig) -> Self {
        let limit = config.longest_silence();
        let ack_timeout = |exponent: u8| Duration::from_nanos(4096 << exponent);
        let tries = u32::from(config.retry_count) + 1;
        // A NIC that gave up first would break the queue pair.
        let outlasts = |&exponent: &u8| ack_timeout(exponent) * tries >= limit;
        let ack_exponent = (1..31).find(outlasts).unwrap_or(31);
        Self {
            doubt: limit / 32,
            // Few retries are far apart, and the other paths need their verdict within `timeout`.
            grace: (ack_timeout(ack_exponent) * 5 / 4).min(limit / 8 * 3),
            limit,
            ack_exponent,
        }
    }
}

/// What is known against one silent queue pair.
#[derive(Debug)]
pub(crate) struct Doubt {
    raised: Instant,
    /// When the peer was found to answer on another.
    confirmed: Option<Instant>,
}

impl Doubt {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            raised: now,
            confirmed: None,
        }
    }
}

/// What a link has heard of its peer's NICs.
#[derive(Debug)]
pub(crate) struct Silence {
    timeouts: Timeouts,
    answered: Instant,
    /// Since when queue pairs have been waiting with no answer on any, and when one last said so.
    stall: Option<(Instant, Instant)>,
}

/// A time in which no path of a link has answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stall {
    pub since: Instant,
    pub length: Duration,
}

impl Silence {
    pub(crate) fn new(timeouts: Timeouts, now: Instant) -> Self {
        Self {
            timeouts,
            answered: now,
            stall: None,
        }
    }

    pub(crate) fn note_answer(&mut self, at: Instant) {
        (self.answered, self.stall) = (self.answered.max(at), None);
    }

    /// Whether to give up a queue pair that is in `doubt`, and was last `heard` then.
    pub(crate) fn is_dead(&mut self, heard: Instant, doubt: &mut Doubt, now: Instant) -> bool {
        let Timeouts { grace, limit, .. } = self.timeouts;
        // An earlier answer may have been the last before a pause.
        if self.answered > doubt.raised {
            doubt.confirmed.get_or_insert(now);
        }
        let is_overdue = match doubt.confirmed {
            Some(at) => now - at >= grace,
            None => {
                let since = (self.stall(now)).map_or(heard.max(self.answered), |it| it.since);
                self.stall = Some((since, now));
                // A link waits out a pause once, and not again on each path.
                now - since >= limit && now - heard >= grace
            }
        };
        is_overdue || now - heard >= limit
    }

    pub(crate) fn stall(&self, now: Instant) -> Option<Stall> {
        let (since, reported) = self.stall?;
        let length = reported - since;
        (now - reported < LONGEST_GAP + self.timeouts.doubt).then_some(Stall { since, length })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(20);

    /// For how many milliseconds a queue pair lasts that is silent from `from` on, while others
    /// answer at the times that `answers` picks.
    fn lasts(silence: &mut Silence, from: Instant, answers: impl Fn(u128) -> bool) -> u128 {
        let (mut doubt, mut now) = (None, from);
        loop {
            now += TICK;
            if answers((now - from).as_millis()) {
                silence.note_answer(now);
            }
            if now - from >= silence.timeouts.doubt
                && silence.is_dead(from, doubt.get_or_insert(Doubt::new(now)), now)
            {
                return (now - from).as_millis();
            }
        }
    }

    fn by_default(now: Instant) -> Silence {
        Silence::new(Timeouts::new(&RdmaConfig::default()), now)
    }

    #[test]
    fn a_queue_pair_is_given_up_early_only_if_another_answers() {
        let now = Instant::now();
        assert_eq!(lasts(&mut by_default(now), now, |_| true), 1600);
        assert_eq!(lasts(&mut by_default(now), now, |_| false), 7000);
        assert_eq!(lasts(&mut by_default(now), now, |ms| ms <= 20), 7000);
    }

    #[test]
    fn the_first_answer_after_a_pause_leaves_the_others_time_to_retransmit() {
        let now = Instant::now();
        assert!(lasts(&mut by_default(now), now, |ms| ms >= 5000) > 5000 + 1074);
    }

    #[test]
    fn a_link_waits_out_one_silence_once() {
        let (start, after) = (Instant::now(), Duration::from_secs);
        let mut silence = by_default(start);
        assert_eq!(lasts(&mut silence, start, |_| false), 7000);
        assert_eq!(lasts(&mut silence, start + after(7), |_| false), 1360);
        assert_eq!(lasts(&mut silence, start + after(60), |_| false), 7000);
    }

    #[test]
    fn every_path_has_its_verdict_before_requests_time_out_whatever_the_retry_count() {
        for retry_count in 0..=7 {
            let config = RdmaConfig {
                retry_count,
                ..RdmaConfig::default()
            };
            let Timeouts { grace, limit, .. } = Timeouts::new(&config);
            assert!(limit + grace < config.timeout, "{retry_count}");
        }
    }

    #[test]
    fn the_nic_retransmits_for_as_long_as_a_path_may_be_silent() {
        for (path_timeout, timeout, retry_count, expected) in [
            (7, 10, 6, (7000, 18)),
            (7, 10, 0, (7000, 21)),
            (7, 1, 6, (700, 15)),
            (30, 60, 7, (30_000, 20)),
        ] {
            let timeouts = Timeouts::new(&RdmaConfig {
                path_timeout: Duration::from_secs(path_timeout),
                timeout: Duration::from_secs(timeout),
                retry_count,
                ..RdmaConfig::default()
            });
            assert_eq!(
                (timeouts.limit.as_millis(), timeouts.ack_exponent),
                expected
            );
        }
    }
}
