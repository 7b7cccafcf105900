use std::{fmt, time::Duration};

use hdrhistogram::Histogram;
use serde::Serialize;

/// Durations, kept to three significant figures.
#[derive(Debug)]
pub(crate) struct Latencies(Histogram<u64>);

impl Latencies {
    pub(crate) fn record(&mut self, latency: Duration) {
        self.0
            .saturating_record(latency.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.0 += &other.0;
    }

    pub(crate) fn percentiles(&self) -> Percentiles {
        let micros = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e3;
        Percentiles {
            p50: micros(0.5),
            p90: micros(0.9),
            p99: micros(0.99),
            max: micros(1.0),
        }
    }
}

impl Default for Latencies {
    fn default() -> Self {
        const HOUR_IN_NANOS: u64 = 3_600_000_000_000;
        Self(Histogram::new_with_max(HOUR_IN_NANOS, 3).expect("the bounds are valid"))
    }
}

/// In microseconds.
#[derive(Debug, Serialize)]
pub(crate) struct Percentiles {
    p50: f64,
    p90: f64,
    p99: f64,
    max: f64,
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50, p90, p99, max } = self;
        write!(
            f,
            "p50 {p50:.0} us, p90 {p90:.0} us, p99 {p99:.0} us, max {max:.0} us"
        )
    }
}

/// A time as reports give it, to a tenth.
pub(crate) fn microseconds(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e7).round() / 10.0
}
