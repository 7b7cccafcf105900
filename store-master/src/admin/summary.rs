//! A store's report in words, as the terminal and the status page both show it.

use std::{fmt, time::Duration};

use bytesize::ByteSize;
use te_net::text::escaped;

use super::hits;
use crate::{Report, TenantReport, Traffic};

/// A [`Report`] in words. It displays as `kvferry status` prints it, with names made safe to print.
#[derive(Debug)]
pub struct Summary {
    pub(super) facts: Vec<(&'static str, String)>,
    /// Those that have rows.
    pub(super) tables: Vec<Table>,
}

#[derive(Debug)]
pub(super) struct Table {
    pub(super) heading: Vec<&'static str>,
    pub(super) rows: Vec<Vec<String>>,
}

impl Summary {
    /// Words the `report` of the master at the address `master`.
    pub fn new(master: &str, report: &Report) -> Self {
        let (master, version, recent) = (escaped(master), escaped(&report.version), &report.recent);
        let term = Duration::from_secs(report.total.duration().as_secs());
        let term = humantime::format_duration(term);
        let rate = |bytes: f64| format!("{}/s", ByteSize(bytes as u64));
        let throughput = format!(
            "get {}, put {}",
            rate(recent.get_bytes_per_second()),
            rate(recent.put_bytes_per_second())
        );
        let memory = fullness(report.used_bytes(), report.capacity_bytes());
        let disk = fullness(report.disk_used_bytes(), report.disk_capacity_bytes());
        let mut facts = vec![
            (
                "Master",
                format!("{master}, version {version}, leading for {term}"),
            ),
            (
                "Memory",
                memory.unwrap_or_else(|| "none; start a `kvferry node`".to_owned()),
            ),
            ("Disk", disk.unwrap_or_else(|| "none".to_owned())),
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
        let mut tables = Vec::from([curve, tenants, donors, clients].map(|table| table(report)));
        tables.retain(|table| !table.rows.is_empty());
        Self { facts, tables }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = self.facts.iter().map(|(name, value)| vec![*name, value]);
        write_columns(f, facts.collect())?;
        for Table { heading, rows } in &self.tables {
            let rows = rows.iter().map(|row| row.iter().map(|it| &**it).collect());
            writeln!(f)?;
            write_columns(f, [heading.clone()].into_iter().chain(rows).collect())?;
        }
        Ok(())
    }
}

/// There is at least one of the `rows`, and all are of one length.
fn write_columns(f: &mut fmt::Formatter<'_>, rows: Vec<Vec<&str>>) -> fmt::Result {
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).flat_map(width).collect();
    rows.iter().try_for_each(|row| {
        // Not by a format's width, which panics past 65,535.
        let pad = |(cell, width): (&&str, &usize)| {
            cell.to_string() + &" ".repeat(width - cell.chars().count() + 2)
        };
        let line: String = row.iter().zip(&widths).map(pad).collect();
        writeln!(f, "{}", line.trim_end())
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
            escaped(&tenant.name),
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
        vec![escaped(&donor.name), escaped(&donor.address), memory, disk]
    });
    Table {
        heading: vec!["Donor", "Address", "Memory", "Disk"],
        rows: rows.collect(),
    }
}

fn clients(report: &Report) -> Table {
    let rows = report.clients.iter().map(|client| {
        let metrics = client.metrics_address.as_deref().unwrap_or("-");
        let queue_pairs = client.queue_pairs.to_string();
        vec![escaped(&client.name), escaped(metrics), queue_pairs]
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
