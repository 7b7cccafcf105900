//! The last known answers to lookups.

use std::sync::atomic::{AtomicU64, Ordering};

use hashlink::LruCache;
use parking_lot::Mutex;

/// A bounded map that drops the entry used longest ago.
pub(crate) struct Cache<T> {
    /// Each answer, with the serial of its lookup.
    entries: Mutex<LruCache<String, (T, u64)>>,
    lookups: AtomicU64,
}

impl<T: Clone> Cache<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            entries: Mutex::new(LruCache::new(capacity)),
            lookups: AtomicU64::new(0),
        }
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.lookups.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn get(&self, key: &str) -> Option<T> {
        Some(self.entries.lock().get(key)?.0.clone())
    }

    /// Keeps the answer to the lookup numbered `serial`, unless a later one was answered first.
    pub(crate) fn insert(&self, key: String, value: T, serial: u64) {
        let mut entries = self.entries.lock();
        if entries.peek(&key).is_none_or(|(_, kept)| *kept < serial) {
            entries.insert(key, (value, serial));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_drops_the_entry_used_longest_ago() {
        let cache = Cache::new(2);
        cache.insert("a".into(), 1, cache.next_serial());
        cache.insert("b".into(), 2, cache.next_serial());
        cache.get("a");
        cache.insert("c".into(), 3, cache.next_serial());
        let kept = ["a", "b", "c"].map(|key| cache.get(key));
        assert_eq!(kept, [Some(1), None, Some(3)]);
    }

    #[test]
    fn a_slow_answer_does_not_replace_a_newer_one() {
        let cache = Cache::new(2);
        let (earlier, later) = (cache.next_serial(), cache.next_serial());
        cache.insert("a".into(), "new", later);
        cache.insert("a".into(), "old", earlier);
        assert_eq!(cache.get("a"), Some("new"));
    }
}
