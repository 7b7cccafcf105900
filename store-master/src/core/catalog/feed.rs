//! Announces each key that becomes readable or stops being so, for the subscribers to KV events.
//!
//! The catalog only notes which objects an event has touched. They are compared with what was last
//! announced once that event is over, so no step in the middle of a spill or an upsert shows.

use std::mem;

use super::Catalog;
use crate::Config;
use crate::core::changes::{Change, ChangeLog, Medium, Subject};
use crate::core::chores::STEP_SLOTS;
use crate::core::index::{Phase, Slot};
use crate::core::tenants::TenantId;

#[derive(Default)]
pub(in crate::core) struct Feed {
    is_on: bool,
    log: ChangeLog,
    /// By slot.
    announced: Vec<Announced>,
    /// The objects that the event in hand has changed, and the announced ones that it has retired.
    touched: Vec<Slot>,
    retired: Vec<(TenantId, Subject, Announced)>,
    /// How far the index has been reviewed since a donor's copies were hidden or shown.
    reviewed_to: Option<u32>,
}

/// What subscribers have been told of a key since it was last removed.
#[derive(Clone, Copy, Default)]
struct Announced {
    latest: Option<Medium>,
    /// Some routers keep a set for each medium, and need a removal for each that was named.
    memory: bool,
    disk: bool,
}

impl Feed {
    pub(super) fn new(config: &Config) -> Self {
        config
            .kv_events
            .as_ref()
            .map_or_else(Self::default, |events| Self {
                is_on: true,
                log: ChangeLog::new(events.queue_capacity),
                ..Self::default()
            })
    }

    pub(in crate::core) fn log(&self) -> &ChangeLog {
        &self.log
    }

    /// This object may have become readable, stopped being so, or moved to another medium.
    pub(super) fn touch(&mut self, slot: Slot) {
        if self.is_on {
            self.touched.push(slot);
        }
    }

    fn announced(&self, slot: Slot) -> Announced {
        let announced = self.announced.get(slot.0 as usize);
        announced.copied().unwrap_or_default()
    }

    fn set_announced(&mut self, slot: Slot, announced: Announced) {
        let at = slot.0 as usize;
        if at >= self.announced.len() {
            self.announced.resize(at + 1, Announced::default());
        }
        self.announced[at] = announced;
    }

    fn withdraw(&mut self, subject: &Subject, announced: Announced) {
        for medium in announced.media() {
            self.log.push(Change {
                is_stored: false,
                medium,
                subject: subject.clone(),
            });
        }
    }
}

impl Announced {
    fn media(self) -> impl Iterator<Item = Medium> {
        let memory = self.memory.then_some(Medium::Memory);
        memory.into_iter().chain(self.disk.then_some(Medium::Disk))
    }
}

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
    pub(in crate::core) fn announce(&mut self) {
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

    pub(in crate::core) fn needs_review(&self) -> bool {
        self.feed.is_on && (self.feed.reviewed_to.is_some() || self.donors.has_readability_changed)
    }

    /// Reviews a stretch of the index. A pass runs to its end, so a flapping donor starves no slot.
    pub(in crate::core) fn review_some(&mut self) {
        let from = self.feed.reviewed_to.unwrap_or_else(|| {
            self.donors.has_readability_changed = false;
            0
        });
        let (slots, next) = self.index.slots(from, STEP_SLOTS);
        slots.into_iter().for_each(|slot| self.review(slot));
        self.feed.reviewed_to = next;
    }

    /// What was last announced of this object, if subscribers are to think that it is there.
    pub(in crate::core) fn announcement(&self, slot: Slot) -> Option<Change> {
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
        let medium = self
            .best_replicas(slot)
            .next()
            .map(|it| match it.is_on_disk() {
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

    fn subject(&self, slot: Slot) -> Subject {
        Subject {
            tenant: self.tenants[self.index.tenant_of(slot)].name.clone(),
            key: self.index[slot].key[..].into(),
            group: self.groups.of(slot).map(|it| it.name.clone()),
        }
    }
}
