//! The exporter, and what reaches it. A test that needs a fresh recorder runs in a child process.

mod exporter;
mod recording;
mod tenants;

/// The value of `series`, spelled as on the page.
fn value(page: &str, series: &str) -> Option<f64> {
    page.lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}
