//! Read guards and reservations, which end unless they are renewed.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::core::ids::{CallId, SessionId};

/// Guards, and reservations, open at once.
const MAX_ENTRIES: usize = 1 << 20;

/// What calls hold for a limited time: read guards, or reservations.
pub(crate) struct Expiring<T> {
    open: BTreeMap<CallId, Expiry<T>>,
    length: Duration,
}

struct Expiry<T> {
    value: T,
    ends_at: Duration,
}

impl<T> Expiring<T> {
    pub(crate) fn new(length: Duration) -> Self {
        Self {
            open: BTreeMap::new(),
            length,
        }
    }

    /// Whether there is room for another hold, and `call` has none yet.
    pub(crate) fn admits(&self, call: CallId) -> bool {
        self.open.len() < MAX_ENTRIES && !self.open.contains_key(&call)
    }

    pub(crate) fn insert(&mut self, call: CallId, value: T, now: Duration) {
        let ends_at = now + self.length;
        self.open.insert(call, Expiry { value, ends_at });
    }

    pub(crate) fn get_mut(&mut self, call: CallId) -> Option<&mut T> {
        self.open.get_mut(&call).map(|entry| &mut entry.value)
    }

    pub(crate) fn renew(&mut self, call: CallId, now: Duration) {
        if let Some(entry) = self.open.get_mut(&call) {
            entry.ends_at = now + self.length;
        }
    }

    pub(crate) fn remove(&mut self, call: CallId) -> Option<T> {
        self.open.remove(&call).map(|entry| entry.value)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.open.values().map(|entry| &entry.value)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.open.values_mut().map(|entry| &mut entry.value)
    }

    pub(crate) fn expired(&self, now: Duration) -> Vec<CallId> {
        let expired = self.open.iter().filter(|(_, entry)| entry.ends_at <= now);
        expired.map(|(&call, _)| call).collect()
    }

    pub(crate) fn of_session(&self, session: SessionId) -> Vec<CallId> {
        let first = CallId { session, id: 0 };
        let calls = self.open.range(first..=first.sibling(u64::MAX));
        calls.map(|(&call, _)| call).collect()
    }
}
