//! Metrics whose series come and go, such as those of each segment or tenant.
//!
//! A recorder cannot forget a series, so these are kept here and added to kvferry's own page.

use parking_lot::Mutex;

/// Declares such metrics as `ITEM: kind = "name" by "label";`, each below its help text.
macro_rules! declare_dynamic {
    ($(#[doc = $help:literal] $item:ident: $kind:ident = $name:literal by $($label:literal),+;)+) => {$(
        static $item: $crate::dynamic::DynamicMetric<{ [$($label),+].len() }> =
            $crate::dynamic::DynamicMetric::new($name, stringify!($kind), [$($label),+], $help);
    )+};
}
pub(crate) use declare_dynamic;

/// A name with `LABELS` labels, and the series that it was last given.
#[cfg_attr(not(feature = "exporter"), expect(dead_code))]
pub(crate) struct DynamicMetric<const LABELS: usize> {
    name: &'static str,
    kind: &'static str,
    labels: [&'static str; LABELS],
    help: &'static str,
    series: Mutex<Vec<([String; LABELS], f64)>>,
}

impl<const LABELS: usize> DynamicMetric<LABELS> {
    pub(crate) const fn new(
        name: &'static str,
        kind: &'static str,
        labels: [&'static str; LABELS],
        help: &'static str,
    ) -> Self {
        Self {
            name,
            kind,
            labels,
            help: help.trim_ascii_start(),
            series: Mutex::new(Vec::new()),
        }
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
            let labels = labels.map(|(label, value)| format!("{label}=\"{}\"", label_value(value)));
            *page += &format!("{name}{{{}}} {level}\n", Vec::from_iter(labels).join(","));
        }
    }
}

/// The exporter's own escaping takes a backslash for an escape, and so merges some names.
///
/// The format has an escape for a line feed alone, so a name with another control is spelt out. So is
/// a name that looks like such a spelling, lest two series get one label.
#[cfg(feature = "exporter")]
fn label_value(name: &str) -> String {
    use te_net::text::{escaped, is_unprintable};

    let has_no_escape = |it| it != '\n' && is_unprintable(it);
    let value = match name.contains(has_no_escape) || name.contains(r"\x") {
        true => &escaped(name),
        false => name,
    };
    value
        .replace('\\', r"\\")
        .replace('"', r#"\""#)
        .replace('\n', r"\n")
}
