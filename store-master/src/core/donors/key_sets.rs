//! Sets of keys' hashes, for the copies that manifests list and the index does not.

use crate::core::tables::{Map, Table};

/// A filter with more keys than this matches all.
const MAX_FILTER_KEYS: usize = 1 << 25;

/// Counts how often each hash is in it.
#[derive(Default)]
pub(crate) struct KeyCounts(Map<u64, u32>);

/// May match keys that were never put into it.
#[derive(Default)]
pub(crate) struct KeyFilter {
    hashes: Table<u32>,
    /// Keys that it has been given in bulk, and has yet to take in. Until then it matches all.
    backlog: Vec<Box<dyn Iterator<Item = u64> + Send>>,
}

impl KeyCounts {
    pub(crate) fn insert(&mut self, hash: u64) {
        self.0.update(hash, |count| *count += 1);
    }

    pub(crate) fn remove(&mut self, hash: u64) {
        if let Some(count @ 2..) = self.0.remove(&hash) {
            self.0.insert(hash, count - 1);
        }
    }

    pub(crate) fn contains(&self, hash: u64) -> bool {
        self.0.contains_key(&hash)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl KeyFilter {
    pub(crate) fn is_empty(&self) -> bool {
        self.hashes.len() == 0 && self.backlog.is_empty()
    }

    pub(crate) fn may_contain(&self, hash: u64) -> bool {
        self.has_backlog() || self.covers(hash)
    }

    pub(crate) fn insert(&mut self, hash: u64) {
        if !self.covers(hash) {
            self.hashes.insert(hash as u32, |it| *it);
        }
    }

    pub(crate) fn insert_all(&mut self, keys: KeyCounts) {
        if !keys.is_empty() {
            self.backlog.push(Box::new(keys.0.into_keys()));
        }
    }

    pub(crate) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Takes in up to `count` keys of the backlog.
    pub(crate) fn catch_up(&mut self, count: usize) {
        for _ in 0..count {
            let Some(hash) = self.backlog.last_mut().and_then(Iterator::next) else {
                self.backlog.pop();
                return;
            };
            self.insert(hash);
        }
    }

    fn covers(&self, hash: u64) -> bool {
        let hash = hash as u32;
        self.hashes.len() >= MAX_FILTER_KEYS || self.hashes.find(hash, |it| *it == hash).is_some()
    }
}
