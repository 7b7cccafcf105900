//! New copies of objects that have too few, or whose only donor is leaving.
//!
//! A pass walks the index and has donors fetch what is missing. Passes follow one another for as
//! long as one of them leaves something undone.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use store_protocol::{Fetch, Fetched, Id, Status};

use super::allocator::footprint;
use super::barriers::Sequel;
use super::chores::STEP_SLOTS;
use super::donors::{Donor, DonorId};
use super::index::{Phase, Replica, Slot};
use super::pins::Pin;
use super::stream::{Debt, ID_BYTES};
use super::tenants::TenantId;
use super::{Core, SessionId};

/// The fetches under way at once, and their bytes.
const MAX_FETCHES: usize = 1024;
const MAX_FETCH_BYTES: u64 = 256 << 20;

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
    /// By the id of the new copy.
    fetches: BTreeMap<Id, Repair>,
    fetched_slots: BTreeSet<Slot>,
    fetched_bytes: u64,
    /// The bytes that the rate still allows.
    credit: i64,
    is_handing_over: bool,
    /// The blocks of widely shared prefixes that are to get a further copy, ahead of any pass.
    shared: VecDeque<Slot>,
}

/// A fetch under way. It holds a guard on its object.
struct Repair {
    slot: Slot,
    source: Id,
    copy: Replica,
    /// Whether the new copy is to take the place of its source.
    is_move: bool,
}

impl Repairs {
    /// Has another pass start as soon as it can.
    pub(super) fn schedule(&mut self, now: Duration) {
        self.next_pass_at = Some(now);
        self.pause = Duration::ZERO;
    }

    /// Abandons the pass under way for one that moves only the sole copies of leaving donors.
    pub(super) fn start_over(&mut self, now: Duration) {
        self.schedule(now);
        self.cursor = None;
        self.is_handing_over = true;
    }

    fn retry(&mut self, now: Duration) {
        if self.next_pass_at.is_none() {
            self.pause = match self.is_handing_over {
                true => MIN_PAUSE,
                false => (self.pause * 2).clamp(MIN_PAUSE, MAX_PAUSE),
            };
            self.next_pass_at = Some(now + self.pause);
        }
    }

    pub(super) fn may_fetch(&self) -> bool {
        self.fetches.len() < MAX_FETCHES && self.fetched_bytes < MAX_FETCH_BYTES
    }

    fn has_room(&self) -> bool {
        self.may_fetch() && (self.is_handing_over || self.credit > 0)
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
        is_due && repairs.has_room() && self.recovery.is_none()
    }

    pub(super) fn repair(&mut self) {
        if !self.repairs.shared.is_empty() {
            while self.repairs.has_room()
                && let Some(slot) = self.repairs.shared.pop_front()
            {
                self.repair_if_lacking(slot);
            }
            return;
        }
        if self.repairs.cursor.is_none() {
            self.repairs.next_pass_at = None;
            if !self.repairs.is_handing_over && !self.catalog.has_replicated {
                return;
            }
        }
        let from = self.repairs.cursor.unwrap_or(0);
        let (slots, next) = self.catalog.index.slots(from, STEP_SLOTS);
        self.repairs.cursor = next;
        for slot in slots {
            if !self.repairs.has_room() {
                self.repairs.cursor = Some(slot.0);
                break;
            }
            self.repair_if_lacking(slot);
        }
    }

    fn repair_if_lacking(&mut self, slot: Slot) {
        // Making room for one object may have evicted another.
        if !self.catalog.index.contains(slot) || !self.lacks_copy(slot) {
            return;
        }
        match self.start_fetch(slot, false) {
            // A leaving donor waits only for room that is sure to come.
            Err(status) if status == Status::Again || !self.repairs.is_handing_over => {
                self.repair_later(slot)
            }
            _ => {}
        }
    }

    /// Whether an object has one copy, and could be given a second.
    pub(super) fn wants_further_copy(&self, slot: Slot) -> bool {
        let object = &self.catalog.index[slot];
        (object.wanted_replicas, object.pin) == (1, Pin::None)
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

    /// Dismisses the leaving donors once there is nothing more to move, or nobody to take it.
    pub(super) fn end_handover_if_due(&mut self) {
        let repairs = &mut self.repairs;
        if !repairs.is_handing_over {
            return;
        }
        let donors = &self.catalog.donors;
        let leaving = donors.matching(Donor::is_leaving);
        let is_done = repairs.cursor.is_none()
            && repairs.next_pass_at.is_none()
            && repairs.fetches.is_empty();
        if is_done || leaving.is_empty() {
            repairs.is_handing_over = false;
            repairs.schedule(self.now);
            // The new copies must be in their manifests before the old ones go.
            let indebted = donors.matching(|it| it.is_connected() && it.stream.has_debts());
            let leaves = leaving.iter().filter_map(|&it| donors[it].farewell);
            for farewell in leaves.collect::<Vec<_>>() {
                self.after_orders(indebted.clone(), Sequel::Dismiss(farewell.call));
            }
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
        let donor_of = |copy: &Replica| &self.catalog.donors[copy.donor];
        let adds_a_holder = |copy: &&Replica| {
            !copy.is_on_disk()
                || !donor_of(copy).is_dormant()
                    && object.memory_replicas().all(|it| it.donor != copy.donor)
        };
        object.phase == Phase::Live
            && self.catalog.is_in_memory(slot)
            && match self.repairs.is_handing_over {
                true => self
                    .catalog
                    .readable_replicas(slot)
                    .all(|it| donor_of(it).is_leaving()),
                false => {
                    object.replicas.iter().filter(adds_a_holder).count()
                        < object.wanted_replicas.into()
                }
            }
    }

    pub(super) fn start_fetch(&mut self, slot: Slot, is_move: bool) -> Result<(), Status> {
        if self.repairs.fetched_slots.contains(&slot) {
            return Ok(());
        }
        let catalog = &mut self.catalog;
        // Guarded first, lest it be evicted to make room for itself.
        catalog.guard(slot);
        let suits = |donor: &Donor| !is_move || donor.disk.capacity() > 0;
        let space = catalog.reserve_copy(self.now, &mut self.ids, slot, suits);
        let (donor, extents) = space.inspect_err(|_| catalog.unguard(slot))?;
        let (id, object) = (self.ids.issue(), &catalog.index[slot]);
        let is_readable = |it: &&Replica| catalog.donors[it.donor].is_readable();
        let sources = object.memory_replicas().filter(is_readable);
        // In turns, so that a retry does not insist on a source that cannot be reached.
        let turn = id.serial as usize % sources.clone().count();
        let source = sources.clone().nth(turn).expect("it is within the count");
        let fetch = Fetch {
            placement: id,
            len: object.len,
            source: catalog.donors[source.donor].site_at(self.now),
            from: source.extents.to_vec(),
            into: extents.to_vec(),
        };
        let repairs = &mut self.repairs;
        repairs.credit -=
            object.len.max(MIN_CHARGE) as i64 * i64::from(!repairs.is_handing_over && !is_move);
        repairs.fetched_bytes += footprint(object.len);
        repairs.fetched_slots.insert(slot);
        let (source, copy) = (source.id, Replica::in_memory(id, donor, extents));
        repairs.fetches.insert(
            id,
            Repair {
                slot,
                source,
                copy,
                is_move,
            },
        );
        let bytes = (8 + fetch.from.len() + fetch.into.len()) * ID_BYTES;
        catalog
            .donors
            .stream(donor)
            .orders(bytes)
            .fetches
            .push(fetch);
        Ok(())
    }

    pub(super) fn fetched(&mut self, session: SessionId, fetched: Fetched) {
        let Some(donor) = self.catalog.donors.of_session(session) else {
            return;
        };
        for (ids, has_landed) in [(&fetched.landed, true), (&fetched.failed, false)] {
            for &id in ids {
                let repair = self.repairs.fetches.get(&id);
                if repair.is_some_and(|it| it.copy.donor == donor) {
                    self.end_fetch(id, has_landed);
                }
            }
        }
        self.tally
            .count_disk_failures(fetched.unwritten.len() as u64);
        for copy in &fetched.unwritten {
            self.catalog.drop_unwritten(donor, copy);
        }
        self.loaded(donor, &fetched.landed, &fetched.failed);
    }

    /// Their space is free at once, since the donor ends its fetches before it joins again.
    pub(super) fn cancel_repairs_to(&mut self, donor: DonorId) {
        let fetches = self.repairs.fetches.iter();
        let theirs = fetches.filter(|(_, repair)| repair.copy.donor == donor);
        for id in theirs.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end_fetch(id, false);
        }
    }

    fn end_fetch(&mut self, id: Id, has_landed: bool) {
        let Some(Repair {
            slot,
            source,
            copy,
            is_move,
        }) = self.repairs.fetches.remove(&id)
        else {
            return;
        };
        let catalog = &mut self.catalog;
        let object = &catalog.index[slot];
        self.repairs.fetched_slots.remove(&slot);
        self.repairs.fetched_bytes -= footprint(object.len);

        // The same check as a reader's: no other master can have reused the source's space.
        let source = object.replicas.iter().find(|it| it.id == source);
        let (origin, target) = (source.map(|it| it.donor), copy.donor);
        let source = origin.map(|it| &catalog.donors[it]);
        let has_stood = source.is_some_and(|it| it.is_readable() && self.now < it.vouched_until);
        let is_kept = has_landed && has_stood && object.phase == Phase::Live;
        if is_kept {
            let commit = catalog.commit_of(slot, &copy, self.now);
            catalog
                .donors
                .charge(copy.donor, Debt::Commit(commit.into()));
            self.tally.count_repair(catalog.index[slot].len);
            catalog.edit_replicas(slot, |replicas| replicas.push(copy));
            self.repairs.pause = Duration::ZERO;
        } else {
            catalog.donors[copy.donor].free(&copy.extents);
        }
        if self.lacks_copy(slot) {
            self.repairs.retry(self.now);
        }
        match origin.filter(|_| is_move && is_kept) {
            // The new copy must be in its manifest before the old one goes.
            Some(origin) => self.after_orders([target], Sequel::Offload(slot, origin)),
            None => self.catalog.unguard(slot),
        }
    }
}
