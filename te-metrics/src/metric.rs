//! Metrics that are declared as statics and remember their values.
//!
//! A handle of the `metrics` crate stays dead if it was made before the recorder, and getting one
//! for each use allocates. So each series keeps its value beside its handle, and gets a new handle
//! when a recorder arrives.

use std::sync::OnceLock;
use std::time::Duration;

use metrics::{Key, Label, Level, Metadata, Recorder, Unit, with_recorder};
use parking_lot::Mutex;

static METADATA: Metadata<'static> = Metadata::new("kvferry", Level::INFO, None);

static EVERY_SERIES: Mutex<Vec<&'static dyn Bind>> = Mutex::new(Vec::new());

/// Directs every metric to the process's recorder, with the present counters and gauges.
///
/// Call it after installing a recorder of your own in a process where kvferry already runs.
pub fn republish() {
    crate::engine::start_at_zero();
    let every_series = EVERY_SERIES.lock().clone();
    for series in every_series {
        series.bind();
    }
}

/// Declares metrics as `ITEM: Kind of Unit = "name" by "label";`, each below its help text.
macro_rules! declare {
    ($(
        #[doc = $help:literal]
        $item:ident: $kind:ident of $unit:ident = $name:literal $(by $($label:literal),+)?;
    )+) => {$(
        static $item: $crate::metric::Metric<
            $crate::metric::$kind,
            { <[&str]>::len(&[$($($label),+)?]) },
        > = $crate::metric::Metric::new(
            $name,
            metrics::Unit::$unit,
            [$($($label),+)?],
            $help.trim_ascii_start(),
        );
    )+};
}
pub(crate) use declare;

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
            state: Mutex::new(K::unbound()),
            next: OnceLock::new(),
        }));
        EVERY_SERIES.lock().push(series);
        series.bind();
        series
    }
}

pub(crate) struct Series<K: 'static, const LABELS: usize> {
    metric: &'static Metric<K, LABELS>,
    values: [&'static str; LABELS],
    key: Key,
    state: Mutex<K>,
    next: Link<K, LABELS>,
}

impl<const LABELS: usize> Series<Counter, LABELS> {
    pub(crate) fn add(&self, amount: u64) {
        let mut counter = self.state.lock();
        counter.total = counter.total.wrapping_add(amount);
        counter.handle.increment(amount);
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
        let mut gauge = self.state.lock();
        gauge.level = change(gauge.level);
        gauge.handle.set(gauge.level);
    }
}

impl<const LABELS: usize> Series<Histogram, LABELS> {
    pub(crate) fn record(&self, latency: Duration) {
        self.state.lock().handle.record(latency);
    }
}

/// A series of any kind and any number of labels.
trait Bind: Sync {
    fn bind(&self);
}

impl<K: Kind, const LABELS: usize> Bind for Series<K, LABELS> {
    fn bind(&self) {
        let Metric { unit, help, .. } = *self.metric;
        // Locked first: a thread that saw no recorder must not undo the work of one that did.
        let mut state = self.state.lock();
        with_recorder(|recorder| state.bind(recorder, &self.key, unit, help));
    }
}

pub(crate) trait Kind: Send {
    fn unbound() -> Self;
    fn bind(&mut self, recorder: &dyn Recorder, key: &Key, unit: Unit, help: &'static str);
}

/// A total that only rises.
pub(crate) struct Counter {
    total: u64,
    handle: metrics::Counter,
}

impl Kind for Counter {
    fn unbound() -> Self {
        Self {
            total: 0,
            handle: metrics::Counter::noop(),
        }
    }

    fn bind(&mut self, recorder: &dyn Recorder, key: &Key, unit: Unit, help: &'static str) {
        recorder.describe_counter(key.name_shared(), Some(unit), help.into());
        self.handle = recorder.register_counter(key, &METADATA);
        self.handle.absolute(self.total);
    }
}

/// A level that rises and falls.
pub(crate) struct Gauge {
    level: f64,
    handle: metrics::Gauge,
}

impl Kind for Gauge {
    fn unbound() -> Self {
        Self {
            level: 0.0,
            handle: metrics::Gauge::noop(),
        }
    }

    fn bind(&mut self, recorder: &dyn Recorder, key: &Key, unit: Unit, help: &'static str) {
        recorder.describe_gauge(key.name_shared(), Some(unit), help.into());
        self.handle = recorder.register_gauge(key, &METADATA);
        self.handle.set(self.level);
    }
}

/// Latencies, which only the recorder keeps.
pub(crate) struct Histogram {
    handle: metrics::Histogram,
}

impl Kind for Histogram {
    fn unbound() -> Self {
        Self {
            handle: metrics::Histogram::noop(),
        }
    }

    fn bind(&mut self, recorder: &dyn Recorder, key: &Key, unit: Unit, help: &'static str) {
        recorder.describe_histogram(key.name_shared(), Some(unit), help.into());
        self.handle = recorder.register_histogram(key, &METADATA);
    }
}
