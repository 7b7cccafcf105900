//! The last known answers to lookups.

use std::collections::HashMap;

use parking_lot::Mutex;

/// A bounded map that forgets the entry used longest ago.
#[derive(Debug)]
pub(crate) struct Cache<T> {
    capacity: usize,
    state: Mutex<State<T>>,
}

#[derive(Debug)]
struct State<T> {
    entries: HashMap<String, Entry<T>>,
    clock: Tick,
}

#[derive(Debug)]
struct Entry<T> {
    value: T,
    asked: Tick,
    used: Tick,
}

/// A moment in the life of one cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(u64);

impl Tick {
    fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

impl<T: Clone> Cache<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        let state = Mutex::new(State {
            entries: HashMap::new(),
            clock: Tick(0),
        });
        Self { capacity, state }
    }

    pub(crate) fn now(&self) -> Tick {
        self.state.lock().clock.advance()
    }

    pub(crate) fn get(&self, key: &str) -> Option<T> {
        let State { entries, clock } = &mut *self.state.lock();
        let entry = entries.get_mut(key)?;
        entry.used = clock.advance();
        Some(entry.value.clone())
    }

    /// Keeps the answer to a question put at `asked`, unless a later question was answered first.
    pub(crate) fn insert(&self, key: String, value: T, asked: Tick) {
        let State { entries, clock } = &mut *self.state.lock();
        if entries.get(&key).is_some_and(|entry| entry.asked > asked) {
            return;
        }
        let used = clock.advance();
        entries.insert(key, Entry { value, asked, used });
        // A scan costs less than the request to the store that comes before each insert.
        if entries.len() > self.capacity {
            let oldest = entries.values().map(|entry| entry.used).min();
            entries.retain(|_, entry| Some(entry.used) != oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_forgets_the_entry_used_longest_ago() {
        let cache = Cache::new(2);
        cache.insert("a".into(), 1, cache.now());
        cache.insert("b".into(), 2, cache.now());
        cache.get("a");
        cache.insert("c".into(), 3, cache.now());
        let kept = ["a", "b", "c"].map(|key| cache.get(key));
        assert_eq!(kept, [Some(1), None, Some(3)]);
    }

    #[test]
    fn a_slow_answer_does_not_replace_a_newer_one() {
        let cache = Cache::new(2);
        let (earlier, later) = (cache.now(), cache.now());
        cache.insert("a".into(), "new", later);
        cache.insert("a".into(), "old", earlier);
        assert_eq!(cache.get("a"), Some("new"));
    }
}
