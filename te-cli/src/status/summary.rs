//! A store's report in words, as the terminal and the status page both show it.

use std::time::Duration;

use bytesize::ByteSize;
use store_client::{Report, Traffic};

/// What is said of a store, with names as their owners gave them.
pub(crate) struct Summary {
    pub(crate) facts: Vec<(&'static str, String)>,
    pub(crate) tables: [Table; 2],
}

pub(crate) struct Table {
    pub(crate) heading: [&'static str; 3],
    pub(crate) rows: Vec<[String; 3]>,
}

impl Summary {
    pub(crate) fn new(master: &str, report: &Report) -> Self {
        let (version, recent) = (&report.version, &report.recent);
        let term = Duration::from_secs(report.total.duration().as_secs());
        let term = humantime::format_duration(term);
        let rate = |bytes: f64| format!("{}/s", ByteSize(bytes as u64));
        let throughput = format!(
            "get {}, put {}",
            rate(recent.get_bytes_per_second()),
            rate(recent.put_bytes_per_second())
        );
        let facts = vec![
            (
                "Master",
                format!("{master}, version {version}, leading for {term}"),
            ),
            (
                "Memory",
                fullness(report.used_bytes(), report.capacity_bytes()),
            ),
            (
                "Keys",
                format!("{} held, {} evicted", report.keys, report.evictions),
            ),
            ("Hit rate, in all", hit_rates(&report.total)),
            ("Hit rate, last 10 s", hit_rates(recent)),
            ("Throughput, last 10 s", throughput),
        ];
        let tables = [donors(report), clients(report)];
        Self { facts, tables }
    }
}

fn donors(report: &Report) -> Table {
    let rows = report.donors.iter().map(|donor| {
        let memory = fullness(donor.used_bytes, donor.capacity_bytes);
        [donor.name.clone(), donor.address.clone(), memory]
    });
    Table {
        heading: ["Donor", "Address", "Memory"],
        rows: rows.collect(),
    }
}

fn clients(report: &Report) -> Table {
    let rows = report.clients.iter().map(|client| {
        let metrics = client.metrics_address.as_deref().unwrap_or("-");
        [
            client.name.clone(),
            metrics.to_owned(),
            client.queue_pairs.to_string(),
        ]
    });
    Table {
        heading: ["Client", "Metrics", "Queue pairs"],
        rows: rows.collect(),
    }
}

fn fullness(used: u64, capacity: u64) -> String {
    if capacity == 0 {
        return "none; start a `kvferry node`".to_owned();
    }
    let percent = 100.0 * used as f64 / capacity as f64;
    format!(
        "{} of {} ({percent:.1}%)",
        ByteSize(used),
        ByteSize(capacity)
    )
}

fn hit_rates(traffic: &Traffic) -> String {
    let share = |rate: Option<f64>, keys| match rate {
        Some(rate) => format!("{:.1}% of {keys}", 100.0 * rate),
        None => "-".to_owned(),
    };
    format!(
        "exists {}, get {}",
        share(traffic.exists_hit_rate(), traffic.exists_keys),
        share(traffic.get_hit_rate(), traffic.get_keys)
    )
}
