//! Metrics that are declared as statics and remember their values.
//!
//! A handle of the `metrics` crate stays dead if it was made before the recorder, and its macros
//! allocate for labels that are not literals. So each series keeps its key and its value here, and
//! tells whichever recorder is current.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use metrics::{Key, Label, Level, Metadata, Recorder, Unit, with_recorder};
use parking_lot::Mutex;

static METADATA: Metadata<'static> = Metadata::new("kvferry", Level::INFO, None);

static EVERY_SERIES: Mutex<Vec<&'static dyn Announce>> = Mutex::new(Vec::new());

/// Hands the help texts and the present counters and gauges to the process's recorder.
///
/// Call it after installing a recorder of your own in a process where kvferry already runs.
pub fn republish() {
    crate::engine::start_at_zero();
    let every_series = EVERY_SERIES.lock().clone();
    for series in every_series {
        series.announce();
    }
}

/// A name with `LABELS` labels, and a series for each set of label values that has been used.
pub(crate) struct Metric<K: 'static, const LABELS: usize = 0> {
    name: &'static str,
    unit: Unit,
    labels: [&'static str; LABELS],
    help: &'static str,
    first: Link<K, LABELS>,
}

/// Label values are static, so the list is short, only grows, and is read without a lock.
type Link<K, const LABELS: usize> = OnceLock<&'static Series<K, LABELS>>;

impl<K: Kind, const LABELS: usize> Metric<K, LABELS> {
    pub(crate) const fn new(
        name: &'static str,
        unit: Unit,
        labels: [&'static str; LABELS],
        help: &'static str,
    ) -> Self {
        Self {
            name,
            unit,
            labels,
            help,
            first: OnceLock::new(),
        }
    }

    /// The series with these label values. Only its first use allocates.
    pub(crate) fn with(
        &'static self,
        values: [&'static str; LABELS],
    ) -> &'static Series<K, LABELS> {
        let mut link = &self.first;
        loop {
            let series = link.get_or_init(|| self.new_series(values));
            if series.values == values {
                return series;
            }
            link = &series.next;
        }
    }

    fn new_series(&'static self, values: [&'static str; LABELS]) -> &'static Series<K, LABELS> {
        let labels = self.labels.into_iter().zip(values);
        let labels: Vec<_> = labels
            .map(|(name, value)| Label::from_static_parts(name, value))
            .collect();
        let series = Box::leak(Box::new(Series {
            metric: self,
            values,
            key: Key::from_parts(self.name, labels),
            state: K::default(),
            next: OnceLock::new(),
        }));
        EVERY_SERIES.lock().push(series);
        series.announce();
        series
    }
}

pub(crate) struct Series<K: 'static, const LABELS: usize> {
    metric: &'static Metric<K, LABELS>,
    values: [&'static str; LABELS],
    key: Key,
    state: K,
    next: Link<K, LABELS>,
}

impl<const LABELS: usize> Series<Counter, LABELS> {
    pub(crate) fn add(&self, amount: u64) {
        if amount > 0 {
            let total = self.state.0.fetch_add(amount, Relaxed).wrapping_add(amount);
            with_recorder(|recorder| {
                recorder
                    .register_counter(&self.key, &METADATA)
                    .absolute(total)
            });
        }
    }
}

impl<const LABELS: usize> Series<Gauge, LABELS> {
    pub(crate) fn set(&self, level: f64) {
        self.update(|_| level);
    }

    pub(crate) fn add(&self, change: f64) {
        self.update(|level| level + change);
    }

    fn update(&self, change: impl FnOnce(f64) -> f64) {
        let mut level = self.state.0.lock();
        *level = change(*level);
        with_recorder(|recorder| recorder.register_gauge(&self.key, &METADATA).set(*level));
    }
}

impl<const LABELS: usize> Series<Histogram, LABELS> {
    pub(crate) fn record(&self, latency: Duration) {
        with_recorder(|recorder| {
            recorder
                .register_histogram(&self.key, &METADATA)
                .record(latency)
        });
    }
}

/// A total that only rises.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

/// A level. The lock is held while the recorder is told, so that the last level told is the latest.
#[derive(Default)]
pub(crate) struct Gauge(Mutex<f64>);

/// Latencies, which only the recorder keeps.
#[derive(Default)]
pub(crate) struct Histogram;

pub(crate) trait Kind: Default + Send + Sync {
    fn announce(&self, recorder: &dyn Recorder, key: &Key, unit: Unit, help: &'static str);
}

impl Kind for Counter {
    fn announce(&self, recorder: &dyn Recorder, key: &Key, unit: Unit, help: &'static str) {
        recorder.describe_counter(key.name_shared(), Some(unit), help.into());
        recorder
            .register_counter(key, &METADATA)
            .absolute(self.0.load(Relaxed));
    }
}

impl Kind for Gauge {
    fn announce(&self, recorder: &dyn Recorder, key: &Key, unit: Unit, help: &'static str) {
        recorder.describe_gauge(key.name_shared(), Some(unit), help.into());
        let level = self.0.lock();
        recorder.register_gauge(key, &METADATA).set(*level);
    }
}

impl Kind for Histogram {
    fn announce(&self, recorder: &dyn Recorder, key: &Key, unit: Unit, help: &'static str) {
        recorder.describe_histogram(key.name_shared(), Some(unit), help.into());
    }
}

/// A series of any kind and any number of labels.
trait Announce: Sync {
    fn announce(&self);
}

impl<K: Kind, const LABELS: usize> Announce for Series<K, LABELS> {
    fn announce(&self) {
        let Metric { unit, help, .. } = *self.metric;
        with_recorder(|recorder| self.state.announce(recorder, &self.key, unit, help));
    }
}
