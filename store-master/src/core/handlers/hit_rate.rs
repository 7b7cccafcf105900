//! Counting the blocks that were served, and those that were computed again.

use store_protocol::Miss;

use crate::core::Core;
use crate::core::objects::TenantId;
use crate::core::policy::Demand;
use crate::core::prompts::{CallKind, ResolvedKeys};

impl Core {
    /// Takes note of a get, and counts what it serves. One that `is_repeat` serves only what was
    /// found for it and not yet got.
    pub(super) fn observe_get(&mut self, seen: &ResolvedKeys, is_repeat: bool) {
        if !is_repeat {
            let policy = &mut self.catalog.policy;
            let follows_lookup = seen
                .hits()
                .all(|slot| policy.mark(slot).demand != Demand::Met);
            if let Some(host) = self.clients.get(&seen.session).and_then(|it| it.host) {
                let gets = &mut self.catalog.hosts[host].rank_gets;
                if gets.is_by_further_rank(&seen.hashes, seen.session, follows_lookup, self.now) {
                    return;
                }
            }
            let last = seen.items.last().and_then(|it| it.ok());
            let was_found =
                last.is_some_and(|it| self.catalog.policy.mark(it).demand != Demand::Met);
            self.catalog.tenants[seen.tenant].note_get(was_found);
            self.observe(seen, CallKind::Get);
        }
        let (mut served, account) = (0, &mut self.catalog.tenants[seen.tenant]);
        for slot in seen.hits() {
            let demand = std::mem::take(&mut self.catalog.policy.mark(slot).demand);
            served += u64::from(!is_repeat || demand != Demand::Met);
            account.stranded -= i64::from(matches!(demand, Demand::Stranded | Demand::Skipped));
        }
        account.blocks.served += served;
        self.meter.blocks().served += served;
    }

    /// Gets come before puts, so a put shows that the blocks found behind a miss went unused.
    pub(super) fn count_stranded(&mut self, tenant: TenantId) {
        let stranded = &mut self.catalog.tenants[tenant].stranded;
        if let Ok(blocks @ 1..) = u64::try_from(*stranded) {
            *stranded = 0;
            self.count_missed(tenant, Miss::BehindMiss, blocks);
        }
    }

    pub(super) fn count_missed(&mut self, tenant: TenantId, cause: Miss, blocks: u64) {
        self.meter.blocks().add_missed(cause, blocks);
        self.catalog.tenants[tenant]
            .blocks
            .add_missed(cause, blocks);
    }
}
