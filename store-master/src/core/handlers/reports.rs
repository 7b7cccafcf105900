//! What the core tells of itself, for metrics and operators.

use std::collections::{BTreeMap, BTreeSet};

use store_protocol::{ClientReport, DonorReport, Report, Status, Tenant, Usage};
use te_metrics::store::{MasterCall, MasterCounters};

use crate::core::Core;
use crate::core::objects::Item;

/// The memory lent under one name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// The name of the donor's engine. Donors that share a name add up.
    pub name: String,
    /// Its size in bytes.
    pub capacity: u64,
    /// The bytes of it that are not free.
    pub used: u64,
}

/// What the master knows of a value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// Its length in bytes.
    pub len: u64,
    /// The segment of each copy.
    pub segments: Vec<String>,
}

impl Core {
    /// How large and how full the store is.
    pub fn usage(&self) -> Usage {
        let mut usage = Usage {
            objects: self.catalog.index.keys() as u64,
            evictions: self.catalog.evicted.objects,
            ..Usage::default()
        };
        for donor in self.catalog.donors.readable() {
            usage.donors += 1;
            usage.capacity_bytes += donor.capacity();
            usage.used_bytes += donor.used_bytes();
            usage.disk_capacity_bytes += donor.disk.capacity();
            usage.disk_used_bytes += donor.disk.used_bytes();
        }
        usage
    }

    pub(crate) fn report(&self) -> Report {
        let mut report = Report::default();
        report.version = env!("CARGO_PKG_VERSION").to_owned();
        report.keys = self.catalog.index.keys() as u64;
        report.evictions = self.catalog.evicted.objects;
        report.total = self.meter.total(self.now);
        report.recent = self.meter.recent(self.now);

        let mut lenders = BTreeSet::new();
        for donor in self.catalog.donors.readable() {
            lenders.insert(donor.site.incarnation);
            let mut entry = DonorReport::default();
            entry.name = donor.site.name.clone();
            entry.address = donor.site.address.clone();
            entry.capacity_bytes = donor.capacity();
            entry.used_bytes = donor.used_bytes();
            entry.disk_capacity_bytes = donor.disk.capacity();
            entry.disk_used_bytes = donor.disk.used_bytes();
            report.donors.push(entry);
        }
        for heartbeat in self.heartbeats.engines() {
            let mut entry = ClientReport::default();
            entry.name = heartbeat.name.clone();
            entry.queue_pairs = heartbeat.queue_pairs;
            entry.metrics_address = heartbeat.metrics_address.clone();
            entry.is_donor = lenders.contains(&heartbeat.incarnation);
            report.clients.push(entry);
        }
        report.tenants = self.catalog.tenants.report();
        report.history = self.meter.history(self.now);
        let (misses, usage) = (self.catalog.policy.shadow_misses(), self.usage());
        let capacity = usage.capacity_bytes + usage.disk_capacity_bytes;
        report.capacity_curve = self.meter.capacity_curve(misses, capacity);
        report.donors.sort_by(|a, b| a.name.cmp(&b.name));
        report.clients.sort_by(|a, b| a.name.cmp(&b.name));
        report
    }

    pub(crate) fn segments(&self) -> Vec<Segment> {
        let mut by_name = BTreeMap::new();
        for donor in self.catalog.donors.readable() {
            let segment = by_name.entry(&donor.site.name).or_insert_with(|| Segment {
                name: donor.site.name.clone(),
                ..Segment::default()
            });
            segment.capacity += donor.capacity();
            segment.used += donor.used_bytes();
        }
        by_name.into_values().collect()
    }

    pub(crate) fn describe(&self, tenant: &Tenant, key: &[u8]) -> Option<Stat> {
        let key = self.catalog.tenants.find(tenant)?.key(key);
        let key = self.catalog.index.hashed(key);
        let slot = self.catalog.find_visible(key).ok()?;
        let replicas = self.catalog.best_replicas(slot);
        let donors = replicas.map(|it| &self.catalog.donors[it.donor]);
        Some(Stat {
            len: self.catalog.index[slot].len,
            segments: donors.map(|donor| donor.site.name.clone()).collect(),
        })
    }

    pub(crate) fn soft_pins(&self) -> u64 {
        self.catalog.soft_pins.len() as u64
    }

    /// The queue pairs of the clients and donors by name, if they may have changed since the last
    /// call.
    pub(crate) fn take_queue_pairs(&mut self) -> Option<BTreeMap<String, u64>> {
        self.heartbeats.take_news()
    }

    /// What was served since the last call.
    pub(crate) fn take_counters(&mut self) -> MasterCounters {
        std::mem::take(&mut self.counters)
    }

    /// Counts a call. A key has failed if it has no object, for a reason that is not `harmless`.
    pub(super) fn count(&mut self, call: MasterCall, items: &[Item], harmless: &[Status]) {
        let failed = items
            .iter()
            .filter(|item| item.is_err_and(|it| !harmless.contains(&it)));
        self.counters
            .count(call, items.len() as u64, failed.count() as u64);
    }
}
