//! The latest changes to the set of readable keys, which any number of subscribers read.

use std::sync::Arc;

use store_protocol::Tenant;

use super::tenants::TenantId;
use crate::Config;
use crate::core::ids::Slot;
use crate::core::tables::{Paged, Queue};

/// The memory of the changes that are kept, whatever their number.
const MAX_BYTES: usize = 256 << 20;

/// A key has become readable from a medium, or is readable no more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Change {
    pub(crate) is_stored: bool,
    pub(crate) medium: Medium,
    pub(crate) subject: Subject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    Memory,
    Disk,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Subject {
    pub(crate) tenant: Tenant,
    pub(crate) key: Arc<[u8]>,
    pub(crate) group: Option<Arc<[u8]>>,
}

/// Changes are numbered from zero. The oldest give way, whoever has yet to read them.
#[derive(Default)]
pub(crate) struct ChangeLog {
    changes: Queue<Change>,
    first: u64,
    bytes: usize,
    capacity: usize,
}

impl ChangeLog {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            capacity,
            ..Self::default()
        }
    }

    /// The number that the next change will get.
    pub(crate) fn end(&self) -> u64 {
        self.first + self.changes.len() as u64
    }

    /// The changes from `number` on, unless some of them have given way.
    pub(crate) fn since(&self, number: u64) -> Option<impl Iterator<Item = &Change>> {
        let at = number.checked_sub(self.first)?;
        Some(self.changes.iter_from(at as usize))
    }

    pub(crate) fn push(&mut self, change: Change) {
        while (self.changes.len() >= self.capacity || self.bytes + change.bytes() > MAX_BYTES)
            && let Some(oldest) = self.changes.pop_front()
        {
            self.first += 1;
            self.bytes -= oldest.bytes();
        }
        self.bytes += change.bytes();
        self.changes.push_back(change);
    }
}

impl Change {
    pub(crate) fn bytes(&self) -> usize {
        let Subject { key, group, .. } = &self.subject;
        size_of::<Self>() + key.len() + group.as_ref().map_or(0, |it| it.len())
    }
}

#[derive(Default)]
pub(crate) struct ChangeFeed {
    pub(crate) is_on: bool,
    pub(crate) log: ChangeLog,
    /// By slot.
    announced: Paged<Announced>,
    /// The objects that the event in hand has changed, and the announced ones that it has retired.
    pub(crate) touched: Vec<Slot>,
    pub(crate) retired: Vec<(TenantId, Subject, Announced)>,
    /// How far the index has been reviewed since a donor's copies were hidden or shown.
    pub(crate) reviewed_to: Option<u32>,
}

/// What subscribers have been told of a key since it was last removed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Announced {
    pub(crate) latest: Option<Medium>,
    /// Some routers keep a set for each medium, and need a removal for each that was named.
    pub(crate) memory: bool,
    pub(crate) disk: bool,
}

impl ChangeFeed {
    pub(crate) fn new(config: &Config) -> Self {
        let events = config.kv_events.as_ref();
        Self {
            is_on: events.is_some(),
            log: ChangeLog::new(events.map_or(0, |it| it.queue_capacity)),
            ..Self::default()
        }
    }

    pub(crate) fn log(&self) -> &ChangeLog {
        &self.log
    }

    /// This object may have become readable, stopped being so, or moved to another medium.
    pub(crate) fn touch(&mut self, slot: Slot) {
        if self.is_on {
            self.touched.push(slot);
        }
    }

    pub(crate) fn announced(&self, slot: Slot) -> Announced {
        let announced = self.announced.get(slot.0);
        announced.copied().unwrap_or_default()
    }

    pub(crate) fn set_announced(&mut self, slot: Slot, announced: Announced) {
        *self.announced.get_or_blank(slot.0) = announced;
    }

    pub(crate) fn withdraw(&mut self, subject: &Subject, announced: Announced) {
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
    pub(crate) fn media(self) -> impl Iterator<Item = Medium> {
        let memory = self.memory.then_some(Medium::Memory);
        memory.into_iter().chain(self.disk.then_some(Medium::Disk))
    }
}
