//! A store's report in words, as the terminal and the status page both show it.

use std::time::Duration;

use bytesize::ByteSize;
use store_client::{Report, TenantReport, Traffic};

use crate::hits;

/// What is said of a store, with names as their owners gave them.
pub(crate) struct Summary {
    pub(crate) facts: Vec<(&'static str, String)>,
    pub(crate) tables: [Table; 4],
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
        let mut facts = vec![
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
            ("Hit rate, in all", hits::hit_rate(report.total.blocks)),
            ("Misses, in all", hits::misses(report.total.blocks)),
            ("Hit rate, last 10 s", hits::hit_rate(recent.blocks)),
            ("Misses, last 10 s", hits::misses(recent.blocks)),
            ("Throughput, last 10 s", throughput),
            ("Keys found, in all", keys_found(&report.total)),
        ];
        if report.capacity_curve.is_empty() {
            facts.push(("With more memory", hits::NO_ESTIMATE.to_owned()));
        }
        let tables = [curve, tenants, donors, clients].map(|table| table(report));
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

fn curve(report: &Report) -> Table {
    let curve = &report.capacity_curve;
    let present = curve.iter().find(|it| it.percent_of_capacity == 100);
    let rows = curve.iter().map(|estimate| {
        let gain = present.filter(|&it| it != estimate).map(|present| {
            let points = 100.0 * (estimate.hit_rate() - present.hit_rate());
            format!("{points:+.1} points")
        });
        vec![
            format!(
                "{} ({})",
                ByteSize(estimate.capacity_bytes),
                hits::multiple(estimate)
            ),
            hits::percent(estimate.hit_rate()),
            gain.unwrap_or_else(|| "-".to_owned()),
        ]
    });
    Table {
        heading: vec!["With a capacity of", "Hit rate, last hour", "Would buy"],
        rows: rows.collect(),
    }
}

fn tenants(report: &Report) -> Table {
    let rows = report.tenants.iter().map(|tenant| {
        vec![
            tenant.name.clone(),
            tenant.keys.to_string(),
            ByteSize(tenant.charged_bytes).to_string(),
            quota(tenant),
            tenant.refused_keys.to_string(),
            hits::hit_rate(tenant.blocks),
            hits::misses(tenant.blocks),
        ]
    });
    Table {
        heading: vec![
            "Tenant", "Keys", "Memory", "Quota", "Refused", "Hit rate", "Misses",
        ],
        rows: rows.collect(),
    }
}

fn quota(tenant: &TenantReport) -> String {
    let effective = ByteSize(tenant.effective_quota_bytes);
    match tenant.requested_quota_bytes.map(ByteSize) {
        None => "-".to_owned(),
        Some(requested) if requested == effective => requested.to_string(),
        Some(requested) => format!("{effective} (asked {requested})"),
    }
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

/// These depend on how a server asks, and so are no hit rate.
fn keys_found(traffic: &Traffic) -> String {
    let share = |rate: Option<f64>, keys| match rate {
        Some(rate) => format!("{} of {keys}", hits::percent(rate)),
        None => "-".to_owned(),
    };
    format!(
        "exists {}, get {}",
        share(traffic.exists_hit_rate(), traffic.exists_keys),
        share(traffic.get_hit_rate(), traffic.get_keys)
    )
}
