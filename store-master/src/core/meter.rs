//! What the master has served: in all, lately, and over the last hour.

use std::array;
use std::collections::VecDeque;
use std::time::Duration;

use store_protocol::{Blocks, Estimate, Traffic, micros};

use super::policy::{Misses, OWN_SIZE, SIZES};

/// With fewer blocks than this, an estimate from a sample of them would be noise.
const MIN_ESTIMATED_BLOCKS: u64 = 4096;

pub(crate) struct Meter {
    counts: Traffic,
    lately: Series,
    hour: Series,
}

/// Earlier totals, oldest first. Never empty.
struct Series {
    samples: VecDeque<(Traffic, Misses)>,
    interval: Duration,
    len: usize,
}

impl Meter {
    pub(crate) fn new() -> Self {
        Self {
            counts: Traffic::default(),
            lately: Series::new(Duration::from_secs(1), 10),
            hour: Series::new(Duration::from_secs(30), 120),
        }
    }

    pub(crate) fn blocks(&mut self) -> &mut Blocks {
        &mut self.counts.blocks
    }

    pub(crate) fn count_exists(&mut self, keys: usize, hits: usize) {
        self.counts.exists_keys += keys as u64;
        self.counts.exists_hits += hits as u64;
    }

    /// Counts a get of `keys` keys, given the length of each value found.
    pub(crate) fn count_get(&mut self, keys: usize, lens: impl Iterator<Item = u64>) {
        self.counts.get_keys += keys as u64;
        for len in lens {
            self.counts.get_hits += 1;
            self.counts.get_bytes = self.counts.get_bytes.wrapping_add(len);
        }
    }

    pub(crate) fn count_put(&mut self, len: u64) {
        self.counts.put_bytes = self.counts.put_bytes.wrapping_add(len);
    }

    pub(crate) fn sample_if_due(&mut self, now: Duration, misses: Misses) {
        let total = self.total(now);
        self.lately.sample_if_due(total, misses);
        self.hour.sample_if_due(total, misses);
    }

    pub(crate) fn total(&self, now: Duration) -> Traffic {
        let mut total = self.counts;
        total.micros = micros(now);
        total
    }

    pub(crate) fn recent(&self, now: Duration) -> Traffic {
        self.total(now).since(&self.lately.samples[0].0)
    }

    pub(crate) fn history(&self, now: Duration) -> Vec<Traffic> {
        let starts = self.hour.samples.iter().map(|(total, _)| *total);
        let ends = starts.clone().skip(1).chain([self.total(now)]);
        starts
            .zip(ends)
            .map(|(start, end)| end.since(&start))
            .collect()
    }

    /// The true hits of the last hour, and what each shadow had more or fewer than the one of the
    /// store's own size.
    pub(crate) fn capacity_curve(&self, misses: Misses, capacity: u64) -> Vec<Estimate> {
        let (start, missed_before) = &self.hour.samples[0];
        let blocks = self.counts.blocks.since(&start.blocks);
        if blocks.needed() < MIN_ESTIMATED_BLOCKS {
            return Vec::new();
        }
        let missed: Misses = array::from_fn(|size| misses[size] - missed_before[size]);
        let estimate = |size: usize| {
            // More room never serves less, whatever the sample says.
            let missed_there = match size < OWN_SIZE {
                true => missed[size..=OWN_SIZE].iter().max(),
                false => missed[OWN_SIZE..=size].iter().min(),
            };
            let served =
                (blocks.served + missed[OWN_SIZE]).saturating_sub(*missed_there.unwrap_or(&0));
            let mut estimate = Estimate::default();
            estimate.percent_of_capacity = SIZES[size];
            estimate.capacity_bytes = (capacity / 2).saturating_mul((SIZES[size] / 50).into());
            estimate.needed = blocks.needed();
            estimate.served = served.min(estimate.needed);
            estimate
        };
        (0..SIZES.len()).map(estimate).collect()
    }
}

impl Series {
    fn new(interval: Duration, len: usize) -> Self {
        let samples = [Default::default()].into();
        Self {
            samples,
            interval,
            len,
        }
    }

    fn sample_if_due(&mut self, total: Traffic, misses: Misses) {
        let is_due =
            |(latest, _): &(Traffic, _)| total.duration() >= latest.duration() + self.interval;
        if self.samples.back().is_some_and(is_due) {
            if self.samples.len() == self.len {
                self.samples.pop_front();
            }
            self.samples.push_back((total, misses));
        }
    }
}

#[cfg(test)]
mod tests {
    use store_protocol::Miss;

    use super::*;

    #[test]
    fn a_burst_leaves_the_recent_traffic_after_ten_seconds_and_stays_in_the_total() {
        let (mut meter, at) = (Meter::new(), Duration::from_secs);
        meter.count_get(4, [1000, 3000].into_iter());
        assert_eq!(meter.recent(at(2)).get_bytes_per_second(), 2000.0);
        assert_eq!(meter.recent(at(2)).get_hit_rate(), Some(0.5));

        for quarter in 8..=48 {
            meter.sample_if_due(at(quarter) / 4, Misses::default());
        }
        meter.count_put(900);
        let recent = meter.recent(at(12));
        assert_eq!(recent.get_hit_rate(), None);
        assert_eq!(recent.put_bytes_per_second(), 100.0);
        assert_eq!(meter.total(at(12)).get_bytes, 4000);
    }

    #[test]
    fn the_history_and_the_curve_cover_the_last_hour() {
        let (mut meter, at) = (Meter::new(), Duration::from_secs);
        meter.blocks().served = 1 << 40;
        let misses_by = |second: u64| [9, 6, 2, 3].map(|rate| rate * second);
        for second in 1..=7200 {
            meter.blocks().served += 5;
            meter.blocks().add_missed(Miss::Evicted, 5);
            meter.sample_if_due(at(second), misses_by(second));
        }
        let history = meter.history(at(7200));
        assert_eq!((history.len(), history[0].blocks.served), (120, 150));
        let curve = meter.capacity_curve(misses_by(7200), 1000);
        let points = curve.iter().map(|it| (it.capacity_bytes, it.hit_rate()));
        assert_eq!(
            Vec::from_iter(points),
            [(500, 0.2), (1000, 0.5), (2000, 0.9), (4000, 0.9)]
        );
    }
}
