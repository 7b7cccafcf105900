//! Leases, and the end of them and of soft pins.

use std::num::NonZero;
use std::time::Duration;

use hashbrown::HashSet;
use smallvec::SmallVec;
use store_protocol::micros;

use super::Catalog;
use crate::core::ids::Slot;
use crate::core::objects::{Phase, Pin};
use crate::core::tables::PREFETCH_KEYS;

/// The leases and soft pins that end in one step.
const STEP_EXPIRIES: usize = 1024;

impl Catalog {
    /// Leases the objects that one call found, and the rest of their groups.
    pub(crate) fn lease_all(&mut self, hits: impl Iterator<Item = Slot> + Clone, now: Duration) {
        for slots in hits
            .clone()
            .collect::<SmallVec<[_; PREFETCH_KEYS]>>()
            .chunks(PREFETCH_KEYS)
        {
            if slots.len() > 1 {
                self.leases.prefetch(slots);
                self.policy.prefetch_queues(slots);
            }
            slots.iter().for_each(|&slot| self.lease(slot, now));
        }
        let grouped = hits.clone().filter(|&slot| self.index[slot].is_grouped);
        let groups = grouped.filter_map(|slot| self.groups.of(slot));
        // Members share one copy of their group's id, which may be too long to compare for each hit.
        let mut seen = HashSet::new();
        let groups = groups.filter(|it| seen.insert(it.name.as_ptr()));
        let members = groups.flat_map(|it| self.groups.members(it));
        let is_live = |&slot: &Slot| self.index[slot].phase == Phase::Live;
        let mut members: Vec<_> = members.copied().filter(is_live).collect();
        if !members.is_empty() {
            let hits: HashSet<_> = hits.collect();
            members.retain(|it| !hits.contains(it));
        }
        for slot in members {
            self.lease(slot, now);
            let depth = self.policy.mark(slot).depth();
            self.note_use(slot, self.index.hash_of(slot), depth);
        }
    }

    pub(crate) fn lease(&mut self, slot: Slot, now: Duration) {
        if !self.lease.is_zero() {
            let until = NonZero::new(micros(now + self.lease));
            self.update(slot, |object| object.leased_until = until);
            self.leases.push_back(slot);
        }
    }

    pub(crate) fn is_leased(&self, slot: Slot, now: Duration) -> bool {
        self.index[slot].leased_until > NonZero::new(micros(now))
    }

    /// Ends some of those that have run out, and leaves the rest to further steps.
    pub(crate) fn expire_leases_and_pins(&mut self, now: Duration) {
        self.is_expiring = (0..STEP_EXPIRIES).all(|_| self.expire_one(now));
    }

    /// Says whether there was one to end.
    fn expire_one(&mut self, now: Duration) -> bool {
        if let Some(slot) = self.soft_pins.pop_ended(now) {
            self.update(slot, |object| object.pin = Pin::None);
        } else if let Some(slot) = self.leases.first().filter(|&it| !self.is_leased(it, now)) {
            self.leases.remove(slot);
            self.update(slot, |object| object.leased_until = None);
        } else {
            return false;
        }
        true
    }
}
