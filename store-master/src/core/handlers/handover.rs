//! Saving what a leaving donor has in memory, on other donors or on its own disk.
//!
//! Each leaver has a handover of its own, and goes when that is done. It takes no new copy, so
//! nothing goes round in circles, and it serves gets from its memory to the end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::core::Core;
use crate::core::catalog::Catalog;
use crate::core::ids::{CallId, DonorId, Slot};
use crate::core::inflight::{
    Continuation, Destination, DestinationSearch, FetchOutcome, Handover, HandoverQueue, Priority,
    Purpose, SpillThrottle,
};
use crate::core::objects::{Phase, STEP_SLOTS};
use crate::core::space::footprint;

/// The objects that one step looks at.
const STEP_OBJECTS: usize = 512;

impl Core {
    /// Starts the handover of a donor that has asked to leave, unless it has one.
    pub(super) fn start_handover(&mut self, leaver: DonorId, leave: CallId) {
        let running = &mut self.handovers.running;
        if running.iter().all(|it| it.leave != leave) {
            running.push_back(Handover {
                leaver,
                leave,
                surveyed_to: Some(0),
                queue: HandoverQueue::new(self.catalog.policy.now()),
                search: DestinationSearch::new(&self.catalog.donors[leaver]),
                awaited: BTreeMap::new(),
                awaited_bytes: 0,
                receivers: BTreeSet::new(),
                unconfirmed: BTreeSet::new(),
                barriers: 0,
                paused_until: Duration::ZERO,
            });
        }
    }

    /// Adds an object whose put began before its donor asked to leave.
    pub(super) fn hand_over_later(&mut self, slot: Slot) {
        for handover in &mut self.handovers.running {
            if self.catalog.holds_in_memory(handover.leaver, slot) {
                handover.queue.insert(&self.catalog, slot);
            }
        }
    }

    pub(super) fn may_hand_over(&self) -> bool {
        let mut running = self.handovers.running.iter();
        // Until recovery ends, the donors that have room may be yet to come.
        running.any(|it| it.can_step(self.now)) && self.recovery.is_none()
    }

    pub(super) fn hand_over(&mut self) {
        let running = &mut self.handovers.running;
        let next = running.iter().position(|it| it.can_step(self.now));
        if let Some(mut handover) = next.and_then(|at| running.remove(at)) {
            match handover.surveyed_to {
                Some(from) => self.survey(&mut handover, from),
                None => self.save_some(&mut handover),
            }
            self.handovers.running.push_back(handover);
        }
    }

    pub(super) fn hand_over_after_fetch(
        &mut self,
        slot: Slot,
        target: DonorId,
        outcome: FetchOutcome,
    ) {
        for handover in &mut self.handovers.running {
            let Some((priority, bytes)) = handover.awaited.remove(&slot) else {
                continue;
            };
            handover.awaited_bytes -= bytes;
            if outcome == FetchOutcome::Kept {
                handover.receivers.insert(target);
                handover.unconfirmed.insert(target);
                continue;
            }
            handover.queue.rewind_to(priority);
            // The fetches that fail together count once.
            if outcome == FetchOutcome::Failed && handover.paused_until <= self.now {
                handover.search.note_failure(target);
                handover.paused_until = self.now + self.config.tick();
            }
        }
    }

    /// Lets the leavers go whose objects are all safe, or have nowhere to go.
    pub(super) fn end_handovers_if_due(&mut self) {
        for _ in 0..self.handovers.running.len() {
            let Some(mut handover) = self.handovers.running.pop_front() else {
                break;
            };
            let leaver = self.catalog.donors.get(handover.leaver);
            let leaving = leaver
                .filter(|it| it.is_leaving())
                .and_then(|it| it.leaving);
            let Some(leaving) = leaving.filter(|it| it.call == handover.leave) else {
                self.catalog.garbage.push(handover);
                continue;
            };
            match self.is_done(&mut handover) && !leaving.lingers {
                true => {
                    self.dismiss(handover.leave);
                    self.catalog.garbage.push(handover);
                }
                false => self.handovers.running.push_back(handover),
            }
        }
        if self.handovers.is_empty() {
            self.handovers.throttle = SpillThrottle::default();
        }
    }

    /// Some receivers of the donor that made this call have listed their copies, or are gone.
    pub(super) fn confirm_handover(&mut self, leave: CallId) {
        let mut running = self.handovers.running.iter_mut();
        if let Some(handover) = running.find(|it| it.leave == leave) {
            handover.barriers -= 1;
        }
    }

    fn survey(&self, handover: &mut Handover, from: u32) {
        let (slots, next) = self.catalog.index.slots(from, STEP_SLOTS);
        for slot in slots {
            if self.catalog.holds_in_memory(handover.leaver, slot) {
                handover.queue.insert(&self.catalog, slot);
            }
        }
        handover.surveyed_to = next;
    }

    fn save_some(&mut self, handover: &mut Handover) {
        handover.search.look_afresh();
        for _ in 0..STEP_OBJECTS {
            let Some(priority) = handover.queue.peek() else {
                return;
            };
            if !handover.can_step(self.now) {
                return;
            }
            match self.save(handover, priority) {
                true => handover.queue.pass(priority),
                false => handover.paused_until = self.now + self.config.tick(),
            }
        }
    }

    /// Does what can be done for one object. Says false if that has to wait.
    fn save(&mut self, handover: &mut Handover, priority: Priority) -> bool {
        let (slot, leaver, catalog) = (priority.slot, handover.leaver, &mut self.catalog);
        if !catalog.holds_in_memory(leaver, slot) || catalog.has_staying_copy(slot) {
            return true;
        }
        let bytes = footprint(catalog.index[slot].len);
        if self.fetches.is_under_way(slot) {
            handover.await_fetch(priority, bytes);
            return true;
        }

        let (search, throttle) = (&mut handover.search, &mut self.handovers.throttle);
        search.turn_to(catalog, &handover.queue, priority);
        match search.destination(catalog, self.now, leaver, slot) {
            Destination::None => true,
            Destination::Soon => false,
            Destination::Disk => {
                let is_due = throttle.admit(catalog, leaver, bytes);
                if is_due {
                    let is_spilled = catalog.spill_for_leaver(self.now, slot, leaver);
                    search.note_spill(bytes, is_spilled);
                }
                is_due
            }
            Destination::Donor(receiver) => {
                let spills = !catalog.has_room(receiver, bytes)
                    && catalog.donors[receiver].disk.capacity() > 0;
                if spills && !throttle.admit(catalog, receiver, bytes) {
                    return false;
                }
                catalog.guard(slot);
                match catalog.reserve_on(self.now, receiver, bytes) {
                    Ok(extents) => {
                        self.order_fetch(slot, receiver, extents, Purpose::Copy);
                        handover.await_fetch(priority, bytes);
                        true
                    }
                    Err(_) => {
                        catalog.unguard(slot);
                        search.note_failure(receiver);
                        false
                    }
                }
            }
        }
    }

    fn is_done(&mut self, handover: &mut Handover) -> bool {
        let donors = &mut self.catalog.donors;
        let stays = |id: &DonorId| donors.get(*id).is_some_and(|it| it.is_staying());
        if !handover.receivers.iter().all(stays) {
            handover.receivers.retain(stays);
            handover.unconfirmed.retain(stays);
            handover.queue.rewind();
        }
        if !handover.is_through() {
            return false;
        }
        // The new copies must be in their manifests, and on the disk, before the old ones go.
        let unconfirmed = std::mem::take(&mut handover.unconfirmed);
        for &receiver in &unconfirmed {
            donors.stream(receiver).orders(0);
        }
        let then = Continuation::HandedOver(handover.leave);
        let is_raised = self.barriers.raise(donors, unconfirmed, [], then).is_none();
        handover.barriers += usize::from(is_raised);
        let throttle = &mut self.handovers.throttle;
        throttle.drain(&mut self.catalog, handover.leaver) && handover.barriers == 0
    }
}

impl Catalog {
    /// Whether a slot that was noted earlier has a value with a copy in that donor's memory.
    fn holds_in_memory(&self, donor: DonorId, slot: Slot) -> bool {
        self.index.contains(slot)
            && self.index[slot].phase == Phase::Live
            && self.index[slot].is_in_memory_of(donor)
    }

    fn has_staying_copy(&self, slot: Slot) -> bool {
        let mut replicas = self.index[slot].replicas.iter();
        replicas.any(|it| self.donors[it.donor].is_staying() && self.donors[it.donor].serves(it))
    }
}
