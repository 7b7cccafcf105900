//! What the master holds and has served for each tenant.

use super::BlockCounts;
use crate::dynamic::{DynamicMetric, declare_dynamic};

declare_dynamic! {
    /// Keys of one tenant.
    KEYS: gauge = "master_tenant_key_count" by "tenant_id";
    /// Blocks of one tenant that were served instead of computed again.
    SERVED: counter = "master_tenant_blocks_served_total" by "tenant_id";
    /// Blocks of one tenant that were computed instead of served.
    MISSED: counter = "master_tenant_blocks_missed_total" by "tenant_id", "cause";
    /// The quota that a tenant was given.
    REQUESTED: gauge = "mooncake_tenant_quota_requested_bytes" by "tenant_id";
    /// That quota, scaled down while all of them add up to more than the memory.
    EFFECTIVE: gauge = "mooncake_tenant_quota_effective_bytes" by "tenant_id";
    /// Bytes of a tenant's copies in memory.
    CHARGED: gauge = "mooncake_tenant_quota_charged_bytes" by "tenant_id";
    /// Keys whose puts were refused for a tenant's quota, or for want of one.
    REFUSED: counter = "mooncake_tenant_quota_reject_total" by "tenant_id";
    /// Bytes that left memory to keep a tenant within its quota.
    EVICTED: counter = "mooncake_tenant_evict_bytes_total" by "tenant_id";
}

/// Each metric with one series for a tenant, and its value if the tenant has one.
static FIGURES: [(&DynamicMetric<1>, Figure); 7] = [
    (&KEYS, |it| Some(it.keys)),
    (&SERVED, |it| Some(it.blocks.served)),
    (&REQUESTED, |it| it.requested_quota_bytes),
    (&EFFECTIVE, |it| {
        it.requested_quota_bytes.and(Some(it.effective_quota_bytes))
    }),
    (&CHARGED, |it| Some(it.charged_bytes)),
    (&REFUSED, |it| Some(it.refused_keys)),
    (&EVICTED, |it| Some(it.quota_evicted_bytes)),
];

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
