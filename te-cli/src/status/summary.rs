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
    pub(crate) heading: Vec<&'static str>,
    pub(crate) rows: Vec<Vec<String>>,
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
        let memory = fullness(report.used_bytes(), report.capacity_bytes());
        let (disk_used, disk_capacity) = disk_bytes(report);
        let facts = vec![
            (
                "Master",
                format!("{master}, version {version}, leading for {term}"),
            ),
            (
                "Memory",
                memory.unwrap_or_else(|| "none; start a `kvferry node`".to_owned()),
            ),
            (
                "Disk",
                fullness(disk_used, disk_capacity).unwrap_or_else(|| "none".to_owned()),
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

/// What is used of all the donors' disks, and their capacity.
pub(super) fn disk_bytes(report: &Report) -> (u64, u64) {
    report.donors.iter().fold((0, 0), |(used, capacity), it| {
        (
            used.saturating_add(it.disk_used_bytes),
            capacity.saturating_add(it.disk_capacity_bytes),
        )
    })
}

fn donors(report: &Report) -> Table {
    let rows = report.donors.iter().map(|donor| {
        let memory = fullness(donor.used_bytes, donor.capacity_bytes);
        let disk = fullness(donor.disk_used_bytes, donor.disk_capacity_bytes);
        let [memory, disk] = [memory, disk].map(|it| it.unwrap_or_else(|| "-".to_owned()));
        vec![donor.name.clone(), donor.address.clone(), memory, disk]
    });
    Table {
        heading: vec!["Donor", "Address", "Memory", "Disk"],
        rows: rows.collect(),
    }
}

fn clients(report: &Report) -> Table {
    let rows = report.clients.iter().map(|client| {
        let metrics = client.metrics_address.as_deref().unwrap_or("-");
        vec![
            client.name.clone(),
            metrics.to_owned(),
            client.queue_pairs.to_string(),
        ]
    });
    Table {
        heading: vec!["Client", "Metrics", "Queue pairs"],
        rows: rows.collect(),
    }
}

fn fullness(used: u64, capacity: u64) -> Option<String> {
    let percent = (capacity > 0).then(|| 100.0 * used as f64 / capacity as f64)?;
    let (used, capacity) = (ByteSize(used), ByteSize(capacity));
    Some(format!("{used} of {capacity} ({percent:.1}%)"))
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
