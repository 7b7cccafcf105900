//! Announces each key that becomes readable or stops being so, for the subscribers to KV events.
//!
//! The catalog only notes which objects an event has touched. They are compared with what was last
//! announced once that event is over, so no step in the middle of a spill or an upsert shows.

use std::mem;

use super::Catalog;
use crate::core::ids::Slot;
use crate::core::objects::{Announced, Change, Medium, Phase, STEP_SLOTS, Subject};

impl Catalog {
    /// Keeps the key of an object that is about to lose it.
    pub(super) fn note_retirement(&mut self, slot: Slot) {
        let announced = self.feed.announced(slot);
        if announced.media().next().is_some() {
            let retired = (self.index.tenant_of(slot), self.subject(slot), announced);
            self.feed.retired.push(retired);
            self.feed.set_announced(slot, Announced::default());
        }
    }

    /// Announces what the event in hand has changed.
    pub(crate) fn announce(&mut self) {
        if !self.feed.is_on {
            return;
        }
        for (tenant, subject, mut announced) in mem::take(&mut self.feed.retired) {
            match self.index.find(tenant.key(&subject.key), Phase::Live) {
                // The new value is announced again, since a listing may be past its slot.
                Some(replacement) => {
                    announced.latest = None;
                    self.feed.set_announced(replacement, announced);
                }
                None => self.feed.withdraw(&subject, announced),
            }
        }
        for slot in mem::take(&mut self.feed.touched) {
            self.review(slot);
        }
    }

    pub(crate) fn needs_review(&self) -> bool {
        self.feed.is_on && (self.feed.reviewed_to.is_some() || self.donors.has_readability_changed)
    }

    /// Reviews a stretch of the index. A pass runs to its end, so a flapping donor starves no slot.
    pub(crate) fn review_some(&mut self) {
        let from = self.feed.reviewed_to.unwrap_or_else(|| {
            self.donors.has_readability_changed = false;
            0
        });
        let (slots, next) = self.index.slots(from, STEP_SLOTS);
        slots.into_iter().for_each(|slot| self.review(slot));
        self.feed.reviewed_to = next;
    }

    /// What was last announced of this object, if subscribers are to think that it is there.
    pub(crate) fn announcement(&self, slot: Slot) -> Option<Change> {
        self.feed.announced(slot).latest.map(|medium| Change {
            is_stored: true,
            medium,
            subject: self.subject(slot),
        })
    }

    fn review(&mut self, slot: Slot) {
        if !self.index.contains(slot) || self.index[slot].phase != Phase::Live {
            return;
        }
        let mut announced = self.feed.announced(slot);
        let best = self.best_replicas(slot).next();
        let medium = best.map(|it| match it.is_on_disk() {
            true => Medium::Disk,
            false => Medium::Memory,
        });
        if medium.is_some() && medium != announced.latest {
            announced.latest = medium;
            announced.memory |= medium == Some(Medium::Memory);
            announced.disk |= medium == Some(Medium::Disk);
            self.feed.set_announced(slot, announced);
            if let Some(change) = self.announcement(slot) {
                self.feed.log.push(change);
            }
        } else if medium.is_none() && announced.media().next().is_some() {
            self.feed.withdraw(&self.subject(slot), announced);
            self.feed.set_announced(slot, Announced::default());
        }
    }

    pub(crate) fn subject(&self, slot: Slot) -> Subject {
        Subject {
            tenant: self.tenants[self.index.tenant_of(slot)].name.clone(),
            key: self.index.key_of(slot).bytes.into(),
            group: self.groups.of(slot).map(|it| it.name.clone()),
        }
    }
}
