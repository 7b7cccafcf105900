//! Carries the core's figures into the process's metrics, for one term as the leader.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use store_protocol::{Blocks, Miss, Report, TenantReport, Usage};
use te_metrics::store::{self as metrics, BlockCounts, MasterCounters, TenantFigures};

use crate::Segment;
use crate::core::Core;

/// A report costs more than the other figures, and so is not made at every tick.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct MetricsPublisher {
    next_report: Instant,
    /// The part of this term's blocks that the process's counters have.
    published: Blocks,
}

/// What is read under the core's lock, to be published outside it.
#[derive(Default)]
pub(crate) struct Snapshot {
    counters: MasterCounters,
    usage: Usage,
    segments: Vec<Segment>,
    soft_pins: u64,
    queue_pairs: Option<BTreeMap<String, u64>>,
    report: Option<Report>,
}

impl MetricsPublisher {
    pub(crate) fn begin_term() -> Self {
        metrics::record_leadership(true);
        metrics::record_queue_pairs([]);
        Self {
            next_report: Instant::now(),
            published: Blocks::default(),
        }
    }

    pub(crate) fn read(&self, core: &mut Core) -> Snapshot {
        Snapshot {
            counters: core.take_counters(),
            usage: core.usage(),
            segments: core.segments(),
            soft_pins: core.soft_pins(),
            queue_pairs: core.take_queue_pairs(),
            report: (Instant::now() >= self.next_report).then(|| core.report()),
        }
    }

    pub(crate) fn publish(&mut self, snapshot: Snapshot) {
        let Snapshot { usage, .. } = snapshot;
        snapshot.counters.publish();
        metrics::record_usage(usage.objects, usage.used_bytes, usage.capacity_bytes);
        metrics::record_disk_usage(usage.disk_used_bytes, usage.disk_capacity_bytes);
        let segments = snapshot.segments.into_iter();
        metrics::record_segments(segments.map(|it| (it.name, it.used, it.capacity)));
        metrics::record_soft_pins(snapshot.soft_pins);
        if let Some(by_client) = snapshot.queue_pairs {
            metrics::record_queue_pairs(by_client);
        }
        if let Some(report) = snapshot.report {
            self.publish_report(&report);
        }
    }

    /// Publishes the last counts, and the levels of a master that has no index.
    pub(crate) fn end_term(mut self, core: &mut Core) {
        let mut report = Report::default();
        report.total = core.report().total;
        metrics::record_leadership(false);
        self.publish(Snapshot {
            counters: core.take_counters(),
            queue_pairs: Some(BTreeMap::new()),
            report: Some(report),
            ..Snapshot::default()
        });
    }

    fn publish_report(&mut self, report: &Report) {
        metrics::record_blocks(&counts(report.total.blocks.since(&self.published)));
        self.published = report.total.blocks;
        self.next_report = Instant::now() + REPORT_INTERVAL;

        metrics::record_tenants(&Vec::from_iter(report.tenants.iter().map(figures)));
        let curve = report.capacity_curve.iter();
        let curve = curve.map(|it| (it.percent_of_capacity, it.capacity_bytes, it.hit_rate()));
        metrics::record_capacity_curve(&Vec::from_iter(curve));
    }
}

fn counts(blocks: Blocks) -> BlockCounts {
    BlockCounts {
        served: blocks.served,
        missed: Miss::ALL.map(|it| (it.as_str(), blocks.missed(it))).into(),
    }
}

fn figures(tenant: &TenantReport) -> TenantFigures<'_> {
    TenantFigures {
        name: &tenant.name,
        keys: tenant.keys,
        charged_bytes: tenant.charged_bytes,
        requested_quota_bytes: tenant.requested_quota_bytes,
        effective_quota_bytes: tenant.effective_quota_bytes,
        refused_keys: tenant.refused_keys,
        quota_evicted_bytes: tenant.quota_evicted_bytes,
        blocks: counts(tenant.blocks),
    }
}
