//! The latest changes to the set of readable keys, which any number of subscribers read.

use std::collections::VecDeque;
use std::sync::Arc;

use store_protocol::Tenant;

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
pub(super) struct ChangeLog {
    changes: VecDeque<Change>,
    first: u64,
    bytes: usize,
    capacity: usize,
}

impl ChangeLog {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            capacity,
            ..Self::default()
        }
    }

    /// The number that the next change will get.
    pub(super) fn end(&self) -> u64 {
        self.first + self.changes.len() as u64
    }

    /// The changes from `number` on, unless some of them have given way.
    pub(super) fn since(&self, number: u64) -> Option<impl Iterator<Item = &Change>> {
        let at = number.checked_sub(self.first)?;
        Some(self.changes.range(at as usize..))
    }

    pub(super) fn push(&mut self, change: Change) {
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
    pub(super) fn bytes(&self) -> usize {
        let Subject { key, group, .. } = &self.subject;
        size_of::<Self>() + key.len() + group.as_ref().map_or(0, |it| it.len())
    }
}
