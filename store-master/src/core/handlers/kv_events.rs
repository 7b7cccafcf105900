//! A subscriber's way to the set of readable keys: a listing of the index, among the changes.
//!
//! The core keeps nothing for a subscriber, and so never waits for one.

use crate::core::Core;
use crate::core::objects::{Change, STEP_SLOTS};

/// A page ends with the change that takes it past this.
const PAGE_BYTES: usize = 1 << 20;

/// How far a subscriber has read. The default is that of one who knows nothing.
#[derive(Default)]
pub(crate) struct Cursor {
    next_change: Option<u64>,
    /// Where its listing goes on, unless that is complete.
    next_slot: Option<u32>,
}

#[derive(Default)]
pub(crate) struct ChangePage {
    /// The subscriber must forget all that it knew before it takes these changes.
    pub(crate) starts_over: bool,
    /// The changes that it has missed, if that is why.
    pub(crate) missed: u64,
    pub(crate) changes: Vec<Change>,
    pub(crate) has_more: bool,
    bytes: usize,
}

impl ChangePage {
    fn push(&mut self, change: Change) {
        self.bytes += change.bytes();
        self.changes.push(change);
    }

    fn is_full(&self, limit: usize) -> bool {
        self.changes.len() >= limit || self.bytes >= PAGE_BYTES
    }
}

impl Core {
    /// How many changes there have been.
    pub(crate) fn changes(&self) -> u64 {
        self.catalog.feed.log().end()
    }

    /// Up to `limit` changes. The listing advances only when no change is unread, so that a key is
    /// never told in an older state after a newer one.
    pub(crate) fn read_changes(&self, cursor: &mut Cursor, limit: usize) -> ChangePage {
        let log = self.catalog.feed.log();
        let Some((next, unread)) = (cursor.next_change).and_then(|it| Some((it, log.since(it)?)))
        else {
            let earlier = cursor.next_change.replace(log.end());
            cursor.next_slot = Some(0);
            return ChangePage {
                starts_over: true,
                missed: earlier.map_or(0, |it| log.end() - it),
                has_more: true,
                ..ChangePage::default()
            };
        };
        let mut page = ChangePage::default();
        for change in unread {
            if page.is_full(limit) {
                break;
            }
            page.push(change.clone());
        }
        let next = next + page.changes.len() as u64;
        cursor.next_change = Some(next);
        cursor.next_slot =
            (cursor.next_slot).and_then(|from| self.list_into(&mut page, from, limit));
        page.has_more = next < log.end() || cursor.next_slot.is_some();
        page
    }

    fn list_into(&self, page: &mut ChangePage, from: u32, limit: usize) -> Option<u32> {
        let (slots, next) = self.catalog.index.slots(from, STEP_SLOTS);
        for slot in slots {
            if page.is_full(limit) {
                return Some(slot.0);
            }
            if let Some(change) = self.catalog.announcement(slot) {
                page.push(change);
            }
        }
        next
    }
}
