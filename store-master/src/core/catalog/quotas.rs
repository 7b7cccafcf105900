//! Keeping a tenant within its quota, by evicting its own objects.

use std::time::Duration;

use store_protocol::Status;

use super::Catalog;
use super::eviction_state::EvictionState;
use crate::core::objects::{Key, Phase, TenantId};

/// What a tenant may be charged during one put.
pub(crate) struct Allowance {
    quota: u64,
    /// A tenant that is over its quota stays where it is, so that no put evicts more than it stores.
    limit: u64,
    /// The charge of the values that the put is about to replace.
    pub(crate) replaced_bytes: u64,
}

impl Catalog {
    /// `None` if the master has no quotas, or has no memory that they could be a share of.
    pub(crate) fn allowance_of(&self, tenant: TenantId) -> Option<Allowance> {
        let account = &self.tenants[tenant];
        let applies =
            self.tenants.has_quotas() && (self.tenants.capacity > 0 || account.quota.is_none());
        applies.then(|| {
            let quota = self.tenants.effective_quota(tenant);
            let limit = match account.finished_bytes() > quota {
                true => account.charged_bytes,
                false => quota,
            };
            Allowance {
                quota,
                limit,
                replaced_bytes: 0,
            }
        })
    }

    /// Evicts the tenant's own objects until it may be charged `bytes` under `key`, if that is
    /// sure to be enough. Gives the charge of the value that the key has then.
    pub(crate) fn make_room_in_quota(
        &mut self,
        now: Duration,
        key: Key<'_>,
        bytes: u64,
        allowance: &Allowance,
    ) -> Result<u64, Status> {
        if bytes > allowance.quota {
            return Err(Status::OverQuota);
        }
        loop {
            let old = self.index.find(key, Phase::Live);
            let replaced = old.map_or(0, |old| self.index[old].charge());
            let account = &self.tenants[key.tenant];
            let (mut evictable, mut kept) = (account.evictable_bytes, account.kept_bytes);
            match old.map(|old| self.eviction_state(old)) {
                Some(EvictionState::Evictable { .. }) => evictable -= replaced,
                Some(EvictionState::Kept { .. }) => kept -= replaced,
                _ => {}
            }
            let stays = (account.charged_bytes - replaced).saturating_sub(allowance.replaced_bytes);
            let excess = stays.saturating_add(bytes).saturating_sub(allowance.limit);
            if excess == 0 {
                return Ok(replaced);
            } else if excess > evictable && kept.saturating_add(bytes) <= allowance.limit {
                return Err(Status::Again);
            } else if excess > evictable || !self.shed_from(now, key.tenant) {
                return Err(Status::OverQuota);
            }
        }
    }

    /// Evicts the tenant's cheapest object, and says whether it could.
    pub(crate) fn shed_from(&mut self, now: Duration, tenant: TenantId) -> bool {
        let Some((victim, _)) = self.policy.victim_of(tenant.position()) else {
            return false;
        };
        let charged = self.tenants[tenant].charged_bytes;
        let has_shed = self.shed(now, victim, None);
        let account = &mut self.tenants[tenant];
        account.quota_evicted_bytes += charged - account.charged_bytes;
        has_shed
    }
}
