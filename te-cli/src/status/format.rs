//! A store's report as text for a terminal, and as JSON.

use serde_json::{Value, json};
use store_client::{Report, Traffic};

use super::summary::{Summary, disk_bytes};

pub(super) fn text(master: &str, report: &Report) -> String {
    let Summary { facts, tables } = Summary::new(master, report);
    let facts = facts
        .iter()
        .map(|(name, value)| vec![*name, value.as_str()]);
    let mut text = columns(facts);
    for table in tables.iter().filter(|table| !table.rows.is_empty()) {
        let rows = table
            .rows
            .iter()
            .map(|row| row.iter().map(String::as_str).collect());
        text += "\n";
        text += &columns([table.heading.clone()].into_iter().chain(rows));
    }
    text
}

pub(super) fn json(master: &str, report: &Report) -> Value {
    let donors = report.donors.iter().map(|donor| {
        json!({
            "name": donor.name,
            "address": donor.address,
            "used_bytes": donor.used_bytes,
            "capacity_bytes": donor.capacity_bytes,
            "disk_used_bytes": donor.disk_used_bytes,
            "disk_capacity_bytes": donor.disk_capacity_bytes,
        })
    });
    let clients = report.clients.iter().map(|client| {
        json!({
            "name": client.name,
            "queue_pairs": client.queue_pairs,
            "metrics_address": client.metrics_address,
            "is_donor": client.is_donor,
        })
    });
    let (disk_used_bytes, disk_capacity_bytes) = disk_bytes(report);
    json!({
        "master": master,
        "version": report.version,
        "used_bytes": report.used_bytes(),
        "capacity_bytes": report.capacity_bytes(),
        "disk_used_bytes": disk_used_bytes,
        "disk_capacity_bytes": disk_capacity_bytes,
        "keys": report.keys,
        "evictions": report.evictions,
        "total": traffic(&report.total),
        "recent": traffic(&report.recent),
        "donors": donors.collect::<Value>(),
        "clients": clients.collect::<Value>(),
    })
}

fn traffic(traffic: &Traffic) -> Value {
    json!({
        "seconds": traffic.duration().as_secs_f64(),
        "exists_keys": traffic.exists_keys,
        "exists_hits": traffic.exists_hits,
        "exists_hit_rate": traffic.exists_hit_rate(),
        "get_keys": traffic.get_keys,
        "get_hits": traffic.get_hits,
        "get_hit_rate": traffic.get_hit_rate(),
        "get_bytes": traffic.get_bytes,
        "get_bytes_per_second": traffic.get_bytes_per_second(),
        "put_bytes": traffic.put_bytes,
        "put_bytes_per_second": traffic.put_bytes_per_second(),
    })
}

/// The `rows` are of one length.
fn columns<'a>(rows: impl Iterator<Item = Vec<&'a str>>) -> String {
    let rows = rows.map(|row| row.into_iter().map(inert).collect());
    let rows: Vec<Vec<String>> = rows.collect();
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max();
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len))
        .flat_map(width)
        .collect();
    let line = |row: &Vec<String>| {
        let pad = |(cell, width): (&String, &usize)| {
            cell.clone() + &" ".repeat(width - cell.chars().count())
        };
        let cells: Vec<_> = row.iter().zip(&widths).map(pad).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Spells out what a terminal would obey instead of show.
fn inert(text: &str) -> String {
    text.escape_debug().to_string()
}
