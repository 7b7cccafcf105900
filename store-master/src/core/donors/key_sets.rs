//! Sets of keys' hashes, for the copies that manifests list and the index does not.

use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};

/// A filter with more keys than this matches all.
const MAX_FILTER_KEYS: usize = 1 << 25;

/// Counts how often each hash is in it.
#[derive(Default)]
pub(crate) struct KeyCounts(HashMap<u64, u32>);

/// May match keys that were never put into it.
#[derive(Default)]
pub(crate) struct KeyFilter(HashSet<u32>);

impl KeyCounts {
    pub(crate) fn insert(&mut self, hash: u64) {
        *self.0.entry(hash).or_default() += 1;
    }

    pub(crate) fn remove(&mut self, hash: u64) {
        if let Entry::Occupied(mut count) = self.0.entry(hash) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        if self.0.is_empty() {
            self.0.shrink_to(1024);
        }
    }

    pub(crate) fn contains(&self, hash: u64) -> bool {
        self.0.contains_key(&hash)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each hash once, in no order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }
}

impl KeyFilter {
    pub(crate) fn insert(&mut self, hash: u64) {
        if !self.is_full() {
            self.0.insert(hash as u32);
        }
    }

    pub(crate) fn may_contain(&self, hash: u64) -> bool {
        self.is_full() || self.0.contains(&(hash as u32))
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::default();
    }

    fn is_full(&self) -> bool {
        self.0.len() >= MAX_FILTER_KEYS
    }
}
