//! The hits and bytes that the master has served, in all and lately.

use std::collections::VecDeque;
use std::time::Duration;

use store_protocol::{Traffic, micros};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// With the interval, how far back "lately" goes.
const SAMPLES: usize = 10;

pub(super) struct Meter {
    counts: Traffic,
    /// Earlier totals, oldest first. Never empty.
    samples: VecDeque<Traffic>,
}

impl Meter {
    pub(super) fn new() -> Self {
        Self {
            counts: Traffic::default(),
            samples: [Traffic::default()].into(),
        }
    }

    pub(super) fn count_exists(&mut self, keys: usize, hits: usize) {
        self.counts.exists_keys += keys as u64;
        self.counts.exists_hits += hits as u64;
    }

    /// Counts a get of `keys` keys, given the length of each value found.
    pub(super) fn count_get(&mut self, keys: usize, lens: impl Iterator<Item = u64>) {
        self.counts.get_keys += keys as u64;
        for len in lens {
            self.counts.get_hits += 1;
            self.counts.get_bytes = self.counts.get_bytes.wrapping_add(len);
        }
    }

    pub(super) fn count_put(&mut self, len: u64) {
        self.counts.put_bytes = self.counts.put_bytes.wrapping_add(len);
    }

    pub(super) fn sample_if_due(&mut self, now: Duration) {
        let is_due = |latest: &Traffic| now >= latest.duration() + SAMPLE_INTERVAL;
        if self.samples.back().is_some_and(is_due) {
            if self.samples.len() == SAMPLES {
                self.samples.pop_front();
            }
            self.samples.push_back(self.total(now));
        }
    }

    pub(super) fn total(&self, now: Duration) -> Traffic {
        let mut total = self.counts;
        total.micros = micros(now);
        total
    }

    pub(super) fn recent(&self, now: Duration) -> Traffic {
        self.total(now).since(&self.samples[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_leaves_the_recent_traffic_after_ten_seconds_and_stays_in_the_total() {
        let (mut meter, at) = (Meter::new(), Duration::from_secs);
        meter.count_get(4, [1000, 3000].into_iter());
        assert_eq!(meter.recent(at(2)).get_bytes_per_second(), 2000.0);
        assert_eq!(meter.recent(at(2)).get_hit_rate(), Some(0.5));

        for quarter in 8..=48 {
            meter.sample_if_due(at(quarter) / 4);
        }
        meter.count_put(900);
        let recent = meter.recent(at(12));
        assert_eq!(recent.get_hit_rate(), None);
        assert_eq!(recent.put_bytes_per_second(), 100.0);
        assert_eq!(meter.total(at(12)).get_bytes, 4000);
    }
}
