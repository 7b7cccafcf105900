//! A store's report as JSON.

use serde_json::{Map, Value, json};
use store_client::{Blocks, Estimate, Miss, Report, Traffic};

pub(super) fn report(master: &str, report: &Report) -> Value {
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
    let tenants = report.tenants.iter().map(|tenant| {
        let quota = tenant.requested_quota_bytes;
        json!({
            "name": tenant.name,
            "keys": tenant.keys,
            "charged_bytes": tenant.charged_bytes,
            "requested_quota_bytes": quota,
            "effective_quota_bytes": quota.and(Some(tenant.effective_quota_bytes)),
            "refused_keys": tenant.refused_keys,
            "quota_evicted_bytes": tenant.quota_evicted_bytes,
            "blocks": blocks(tenant.blocks),
        })
    });
    json!({
        "master": master,
        "version": report.version,
        "used_bytes": report.used_bytes(),
        "capacity_bytes": report.capacity_bytes(),
        "disk_used_bytes": report.disk_used_bytes(),
        "disk_capacity_bytes": report.disk_capacity_bytes(),
        "keys": report.keys,
        "evictions": report.evictions,
        "total": traffic(&report.total),
        "recent": traffic(&report.recent),
        "capacity_curve": curve(&report.capacity_curve),
        "tenants": tenants.collect::<Value>(),
        "donors": donors.collect::<Value>(),
        "clients": clients.collect::<Value>(),
    })
}

fn traffic(traffic: &Traffic) -> Value {
    json!({
        "seconds": traffic.duration().as_secs_f64(),
        "blocks": blocks(traffic.blocks),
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

pub(crate) fn blocks(blocks: Blocks) -> Value {
    let missed = Miss::ALL.map(|cause| (cause.as_str().to_owned(), blocks.missed(cause).into()));
    json!({
        "needed": blocks.needed(),
        "served": blocks.served,
        "hit_rate": blocks.hit_rate(),
        "missed": Map::from_iter(missed),
    })
}

pub(crate) fn curve(curve: &[Estimate]) -> Value {
    let describe = |estimate: &Estimate| {
        json!({
            "percent_of_capacity": estimate.percent_of_capacity,
            "capacity_bytes": estimate.capacity_bytes,
            "hit_rate": estimate.hit_rate(),
        })
    };
    curve.iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use store_client::TenantReport;
    use store_master::admin::Summary;

    use super::*;

    #[test]
    fn the_hit_rate_its_causes_the_curve_and_the_tenants_are_shown() {
        let mut blocks = Blocks::default();
        blocks.served = 5;
        blocks.add_missed(Miss::NeverStored, 3);
        blocks.add_missed(Miss::Lost, 2);
        let estimate = |(percent, served)| {
            let mut estimate = Estimate::default();
            estimate.percent_of_capacity = percent;
            estimate.capacity_bytes = (1 << 30) * u64::from(percent) / 100;
            (estimate.served, estimate.needed) = (served, 10);
            estimate
        };
        let mut tenant = TenantReport::default();
        (tenant.name, tenant.blocks) = ("team\u{202e}".to_owned(), blocks);
        (tenant.requested_quota_bytes, tenant.effective_quota_bytes) = (Some(2048), 1024);
        let mut report = Report::default();
        report.total.blocks = blocks;
        report.capacity_curve = [(50, 4), (100, 5), (200, 7)].map(estimate).into();
        report.tenants.push(tenant);

        let shown = Summary::new("master", &report).to_string();
        let words = Vec::from_iter(shown.split_whitespace()).join(" ");
        for part in [
            "Hit rate, in all 50.0% of 10 blocks",
            "Misses, in all 30.0% never stored, 20.0% lost with a donor",
            "Hit rate, last 10 s - Misses",
            "512.0 MiB (0.5x) 40.0% -10.0 points 1.0 GiB (1x) 50.0% - 2.0 GiB (2x) 70.0% +20.0 points",
            r"team\xe2\x80\xae 0 0 B 1.0 KiB (asked 2.0 KiB) 0 50.0% of 10 blocks",
        ] {
            assert!(words.contains(part), "{part}\n{shown}");
        }
        let shown = super::report("master", &report);
        for (pointer, expected) in [
            ("/total/blocks/hit_rate", json!(0.5)),
            ("/recent/blocks/hit_rate", Value::Null),
            ("/capacity_curve/2/hit_rate", json!(0.7)),
            ("/tenants/0/blocks/missed/lost", json!(2)),
        ] {
            assert_eq!(shown.pointer(pointer), Some(&expected), "{pointer}");
        }
    }
}
