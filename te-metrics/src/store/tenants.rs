//! What the master holds and has served for each tenant.

use super::BlockCounts;
use crate::dynamic::DynamicMetric;

const TENANT: &str = "tenant_id";

/// Each metric with one series for a tenant, and its value if the tenant has one.
static FIGURES: [(DynamicMetric, Figure); 7] = [
    (
        DynamicMetric::gauge("master_tenant_key_count", [TENANT], "Keys of one tenant."),
        |it| Some(it.keys),
    ),
    (
        DynamicMetric::counter(
            "master_tenant_blocks_served_total",
            [TENANT],
            "Blocks of one tenant that were served instead of computed again.",
        ),
        |it| Some(it.blocks.served),
    ),
    (
        DynamicMetric::gauge(
            "mooncake_tenant_quota_requested_bytes",
            [TENANT],
            "The quota that a tenant was given.",
        ),
        |it| it.requested_quota_bytes,
    ),
    (
        DynamicMetric::gauge(
            "mooncake_tenant_quota_effective_bytes",
            [TENANT],
            "That quota, scaled down while all of them add up to more than the memory.",
        ),
        |it| it.requested_quota_bytes.and(Some(it.effective_quota_bytes)),
    ),
    (
        DynamicMetric::gauge(
            "mooncake_tenant_quota_charged_bytes",
            [TENANT],
            "Bytes of a tenant's copies in memory.",
        ),
        |it| Some(it.charged_bytes),
    ),
    (
        DynamicMetric::counter(
            "mooncake_tenant_quota_reject_total",
            [TENANT],
            "Keys whose puts were refused for a tenant's quota, or for want of one.",
        ),
        |it| Some(it.refused_keys),
    ),
    (
        DynamicMetric::counter(
            "mooncake_tenant_evict_bytes_total",
            [TENANT],
            "Bytes that left memory to keep a tenant within its quota.",
        ),
        |it| Some(it.quota_evicted_bytes),
    ),
];
static MISSED: DynamicMetric<2> = DynamicMetric::counter(
    "master_tenant_blocks_missed_total",
    [TENANT, "cause"],
    "Blocks of one tenant that were computed instead of served.",
);

type Figure = fn(&TenantFigures<'_>) -> Option<u64>;

/// One tenant now. Its counts are those of the master's whole term as leader.
#[derive(Clone, Debug)]
pub struct TenantFigures<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its keys.
    pub keys: u64,
    /// The lengths of its copies in memory.
    pub charged_bytes: u64,
    /// Its quota, if it has one.
    pub requested_quota_bytes: Option<u64>,
    /// The part of that quota that the memory covers.
    pub effective_quota_bytes: u64,
    /// The keys whose puts were refused for its quota.
    pub refused_keys: u64,
    /// The bytes that left memory for its quota.
    pub quota_evicted_bytes: u64,
    /// The blocks that its requests needed.
    pub blocks: BlockCounts,
}

/// Records every tenant that the master has now, by names that are distinct. The series of the
/// others go away.
pub fn record_tenants(tenants: &[TenantFigures<'_>]) {
    for (metric, figure) in &FIGURES {
        metric.set((tenants.iter()).filter_map(|it| Some(([it.name], figure(it)? as f64))));
    }
    MISSED.set(tenants.iter().flat_map(|tenant| {
        let missed = tenant.blocks.missed.iter();
        missed.map(|&(cause, count)| ([tenant.name, cause], count as f64))
    }));
}

#[cfg(feature = "exporter")]
pub(super) fn render(page: &mut String) {
    for (metric, _) in &FIGURES {
        metric.render(page);
    }
    MISSED.render(page);
}
