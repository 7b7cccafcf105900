//! New copies of objects that have too few.
//!
//! A pass walks the index and has donors fetch what is missing. Passes follow one another for as
//! long as one of them leaves something undone.

use std::collections::VecDeque;
use std::time::Duration;

use super::Core;
use super::chores::STEP_SLOTS;
use super::fetches::{Ending, Purpose};
use super::index::{Phase, Slot};
use super::pins::Pin;
use super::tenants::TenantId;

/// The blocks of shared prefixes that may wait for their further copies.
const MAX_SHARED: usize = 1 << 16;

/// A prefix that takes more than this share of its tenant's memory is too dear to hold twice.
const MAX_PREFIX_SHARE: u64 = 8;

/// What a fetch counts for at least, since a tiny object costs the master as much as a large one.
const MIN_CHARGE: u64 = 4096;

/// The pause after a pass that left something undone. It doubles while passes achieve nothing.
const MIN_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Repairs {
    /// The next slot of the pass under way.
    cursor: Option<u32>,
    next_pass_at: Option<Duration>,
    pause: Duration,
    /// The bytes that the rate still allows.
    credit: i64,
    /// The blocks of widely shared prefixes that are to get a further copy, ahead of any pass.
    shared: VecDeque<Slot>,
}

impl Repairs {
    /// Has another pass start as soon as it can.
    pub(super) fn schedule(&mut self, now: Duration) {
        self.next_pass_at = Some(now);
        self.pause = Duration::ZERO;
    }

    fn retry(&mut self, now: Duration) {
        if self.next_pass_at.is_none() {
            self.pause = (self.pause * 2).clamp(MIN_PAUSE, MAX_PAUSE);
            self.next_pass_at = Some(now + self.pause);
        }
    }
}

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
            && !self.catalog.placed.contains(&slot)
            && self.catalog.donors.connected() > 1
            && self.catalog.evict_from_memory
            && self.config.repair_bytes_per_second > 0
    }

    /// Gives the blocks of a prefix a second copy, since many prompts would be lost with it.
    pub(super) fn copy_shared_prefix(&mut self, prefix: &[Slot], tenant: TenantId) {
        let catalog = &self.catalog;
        let prefix = prefix
            .iter()
            .copied()
            .filter(|&it| catalog.is_live(it, tenant));
        let bytes = prefix
            .clone()
            .map(|it| catalog.index[it].len)
            .fold(0, u64::saturating_add);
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

    pub(super) fn repair_after_fetch(&mut self, slot: Slot, ending: Ending) {
        if ending == Ending::Kept {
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
