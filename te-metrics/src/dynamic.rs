//! Metrics whose series come and go, such as those of each segment or tenant.
//!
//! A recorder cannot forget a series, so these are kept here and added to kvferry's own page.

use parking_lot::Mutex;

/// A name with `LABELS` labels, and the series that it was last given.
#[cfg_attr(not(feature = "exporter"), expect(dead_code))]
pub(crate) struct DynamicMetric<const LABELS: usize = 1> {
    name: &'static str,
    kind: &'static str,
    labels: [&'static str; LABELS],
    help: &'static str,
    series: Mutex<Vec<([String; LABELS], f64)>>,
}

impl<const LABELS: usize> DynamicMetric<LABELS> {
    pub(crate) const fn gauge(
        name: &'static str,
        labels: [&'static str; LABELS],
        help: &'static str,
    ) -> Self {
        Self {
            name,
            kind: "gauge",
            labels,
            help,
            series: Mutex::new(Vec::new()),
        }
    }

    pub(crate) const fn counter(
        name: &'static str,
        labels: [&'static str; LABELS],
        help: &'static str,
    ) -> Self {
        let mut metric = Self::gauge(name, labels, help);
        metric.kind = "counter";
        metric
    }

    /// Replaces every series. No two may have the same label values.
    pub(crate) fn set(&self, series: impl IntoIterator<Item = ([impl ToString; LABELS], f64)>) {
        let own = |(values, level): ([_; LABELS], f64)| {
            (values.each_ref().map(ToString::to_string), level)
        };
        let series = series.into_iter().map(own).collect();
        *self.series.lock() = series;
    }

    /// Adds the series to a page in Prometheus's text format.
    #[cfg(feature = "exporter")]
    pub(crate) fn render(&self, page: &mut String) {
        let Self {
            name, kind, help, ..
        } = self;
        let series = self.series.lock().clone();
        if !series.is_empty() {
            *page += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        }
        for (values, level) in series {
            let labels = self.labels.iter().zip(&values);
            let labels = labels.map(|(label, value)| format!("{label}=\"{}\"", escaped(value)));
            *page += &format!("{name}{{{}}} {level}\n", Vec::from_iter(labels).join(","));
        }
    }
}

/// The exporter's own escaping takes a backslash for an escape, and so merges some names.
#[cfg(feature = "exporter")]
fn escaped(value: &str) -> String {
    (value.replace('\\', r"\\").replace('"', r#"\""#)).replace('\n', r"\n")
}
