//! New copies of objects that have too few.
//!
//! A pass walks the index and has donors fetch what is missing. Passes follow one another for as
//! long as one of them leaves something undone.

use std::time::Duration;

use crate::core::Core;
use crate::core::ids::Slot;
use crate::core::inflight::{FetchOutcome, Purpose};
use crate::core::objects::{Phase, Pin, STEP_SLOTS, TenantId};

/// The blocks of shared prefixes that may wait for their further copies.
const MAX_SHARED: usize = 1 << 16;

/// A prefix that takes more than this share of its tenant's memory is too dear to hold twice.
const MAX_PREFIX_SHARE: u64 = 8;

/// What a fetch counts for at least, since a tiny object costs the master as much as a large one.
const MIN_CHARGE: u64 = 4096;

impl Core {
    pub(super) fn earn_repair_credit(&mut self) {
        let rate = self.config.repair_bytes_per_second as f64;
        let earned = (rate * self.config.tick().as_secs_f64()).ceil() as i64;
        self.repairs.credit = self.repairs.credit.saturating_add(earned).min(earned);
    }

    pub(super) fn may_repair(&self) -> bool {
        let repairs = &self.repairs;
        let is_due = !repairs.shared.is_empty()
            || repairs.cursor.is_some()
            || repairs.next_pass_at.is_some_and(|it| it <= self.now);
        // Until recovery ends, a copy that seems lost is more likely yet to be reported.
        is_due && self.has_room_to_repair() && self.recovery.is_none()
    }

    pub(super) fn repair(&mut self) {
        if !self.repairs.shared.is_empty() {
            while self.has_room_to_repair()
                && let Some(slot) = self.repairs.shared.pop_front()
            {
                self.repair_if_lacking(slot);
            }
            return;
        }
        if self.repairs.cursor.is_none() {
            self.repairs.next_pass_at = None;
            if !self.catalog.has_replicated {
                return;
            }
        }
        let from = self.repairs.cursor.unwrap_or(0);
        let (slots, next) = self.catalog.index.slots(from, STEP_SLOTS);
        self.repairs.cursor = next;
        for slot in slots {
            if !self.has_room_to_repair() {
                self.repairs.cursor = Some(slot.0);
                break;
            }
            self.repair_if_lacking(slot);
        }
    }

    fn has_room_to_repair(&self) -> bool {
        self.fetches.has_room() && self.repairs.credit > 0
    }

    fn repair_if_lacking(&mut self, slot: Slot) {
        // Making room for one object may have evicted another.
        if !self.catalog.index.contains(slot)
            || !self.lacks_copy(slot)
            || self.fetches.is_under_way(slot)
        {
            return;
        }
        match self.start_fetch(slot, Purpose::Copy) {
            Ok(()) => self.repairs.credit -= self.catalog.index[slot].len.max(MIN_CHARGE) as i64,
            Err(_) => self.repair_later(slot),
        }
    }

    /// Whether an object has one copy, and could be given a second.
    pub(super) fn wants_further_copy(&self, slot: Slot) -> bool {
        let object = &self.catalog.index[slot];
        (object.wanted_replicas, object.pin) == (1, Pin::None)
            && !self.catalog.placed.contains_key(&slot)
            && self.catalog.donors.connected() > 1
            && self.catalog.evict_from_memory
            && self.config.repair_bytes_per_second > 0
    }

    /// Gives the blocks of a prefix a second copy, since many prompts would be lost with it.
    pub(super) fn copy_shared_prefix(&mut self, prefix: &[Slot], tenant: TenantId) {
        let catalog = &self.catalog;
        let is_live = |it: &Slot| catalog.is_live(*it, tenant);
        let prefix = prefix.iter().copied().filter(is_live);
        let lens = prefix.clone().map(|it| catalog.index[it].len);
        let bytes = lens.fold(0, u64::saturating_add);
        let share = match catalog.tenants.has_quotas() {
            true => catalog.tenants.effective_quota(tenant),
            false => catalog.tenants.capacity,
        };
        if bytes > share / MAX_PREFIX_SHARE {
            return;
        }
        let wanting = prefix.filter(|&it| self.wants_further_copy(it));
        for slot in Vec::from_iter(wanting.take(MAX_SHARED - self.repairs.shared.len())) {
            self.catalog.index.set_wanted_replicas(slot, 2);
            self.catalog.has_replicated = true;
            self.repairs.shared.push_back(slot);
        }
    }

    pub(super) fn repair_after_fetch(&mut self, slot: Slot, outcome: FetchOutcome) {
        if outcome == FetchOutcome::Kept {
            self.repairs.pause = Duration::ZERO;
        }
        if self.lacks_copy(slot) {
            self.repairs.retry(self.now);
        }
    }

    /// Has a later pass look at an object if it lacks a copy that some donor may come to take.
    pub(super) fn repair_later(&mut self, slot: Slot) {
        let has_spare_donor =
            self.catalog.index[slot].memory_replicas().count() < self.catalog.donors.len();
        if has_spare_donor && self.lacks_copy(slot) {
            self.repairs.retry(self.now);
        }
    }

    fn lacks_copy(&self, slot: Slot) -> bool {
        let object = &self.catalog.index[slot];
        object.phase == Phase::Live
            && self.catalog.is_in_memory(slot)
            && object.holders() < object.wanted_replicas.into()
    }
}
