//! Hash tables that grow and shrink by linear hashing, with a small table for each bucket.

use std::hash::{BuildHasher, Hash};

use hashbrown::{DefaultHashBuilder, HashTable};

/// The entries of an average shard, at most. The fullest has about twice as many.
const SHARD_ENTRIES: usize = 2048;

/// Like a [`HashTable`], but a change rehashes two shards at most.
pub(crate) struct Table<T> {
    /// Never empty. They are split in turn, each by one more bit of the hash.
    shards: Vec<HashTable<T>>,
    len: usize,
}

impl<T> Table<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn find(&self, hash: u32, matches: impl FnMut(&T) -> bool) -> Option<&T> {
        self.shards[self.shard_of(hash)].find(widen(hash), matches)
    }

    fn find_mut(&mut self, hash: u32, matches: impl FnMut(&T) -> bool) -> Option<&mut T> {
        let shard = self.shard_of(hash);
        self.shards[shard].find_mut(widen(hash), matches)
    }

    /// Adds `entry`, whether or not there is one like it.
    pub(crate) fn insert(&mut self, entry: T, hash_of: impl Fn(&T) -> u32) {
        self.len += 1;
        if self.len > self.shards.len() * SHARD_ENTRIES {
            self.split(&hash_of);
        }
        self.place(entry, &hash_of);
    }

    pub(crate) fn remove(
        &mut self,
        hash: u32,
        matches: impl FnMut(&T) -> bool,
        hash_of: impl Fn(&T) -> u32,
    ) -> Option<T> {
        let shard = self.shard_of(hash);
        let found = self.shards[shard].find_entry(widen(hash), matches);
        let (entry, _) = found.ok()?.remove();
        self.len -= 1;
        if self.len < (self.shards.len() - 1) * SHARD_ENTRIES / 4 {
            let last = self.shards.pop().into_iter().flatten();
            last.for_each(|it| self.place(it, &hash_of));
        }
        Some(entry)
    }

    /// The entries in no order, without freeing more than a shard at a time.
    pub(crate) fn into_entries(self) -> impl Iterator<Item = T> {
        self.shards.into_iter().flatten()
    }

    #[cold]
    fn split(&mut self, hash_of: &impl Fn(&T) -> u32) {
        let next = self.shards.len() - (1 << self.shards.len().ilog2());
        let half = self.shards[next].len() / 2;
        let full = std::mem::replace(&mut self.shards[next], HashTable::with_capacity(half));
        self.shards.push(HashTable::with_capacity(half));
        full.into_iter().for_each(|it| self.place(it, hash_of));
    }

    fn place(&mut self, entry: T, hash_of: &impl Fn(&T) -> u32) {
        let hash = hash_of(&entry);
        let shard = self.shard_of(hash);
        self.shards[shard].insert_unique(widen(hash), entry, |it| widen(hash_of(it)));
    }

    fn shard_of(&self, hash: u32) -> usize {
        let mask = self.shards.len().next_power_of_two() - 1;
        let shard = hash as usize & mask;
        std::hint::select_unpredictable(shard < self.shards.len(), shard, shard & (mask >> 1))
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            shards: vec![HashTable::new()],
            len: 0,
        }
    }
}

/// A shard takes its position from a hash's low bits, which its entries have in common, and its tag
/// from the high ones.
fn widen(hash: u32) -> u64 {
    let product = u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}

/// A map on a [`Table`].
pub(crate) struct Map<K, V> {
    table: Table<(K, V)>,
    hasher: DefaultHashBuilder,
}

impl<K: Hash + Eq, V> Map<K, V> {
    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        self.get_key_value(key).map(|(_, value)| value)
    }

    pub(crate) fn get_key_value(&self, key: &K) -> Option<&(K, V)> {
        let hash = self.hasher.hash_one(key) as u32;
        self.table.find(hash, |it| it.0 == *key)
    }

    pub(crate) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let hash = self.hasher.hash_one(key) as u32;
        Some(&mut self.table.find_mut(hash, |it| it.0 == *key)?.1)
    }

    pub(crate) fn insert(&mut self, key: K, value: V) {
        match self.get_mut(&key) {
            Some(known) => *known = value,
            None => self.insert_new(key, value),
        }
    }

    /// Changes the value of `key`, which starts as the default.
    pub(crate) fn update(&mut self, key: K, change: impl FnOnce(&mut V))
    where
        V: Default,
    {
        if let Some(value) = self.get_mut(&key) {
            return change(value);
        }
        let mut value = V::default();
        change(&mut value);
        self.insert_new(key, value);
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        if self.is_empty() {
            return None;
        }
        let hash = |key: &K| self.hasher.hash_one(key) as u32;
        let entry = (self.table).remove(hash(key), |it| it.0 == *key, |it| hash(&it.0));
        entry.map(|(_, value)| value)
    }

    pub(crate) fn into_keys(self) -> impl Iterator<Item = K> {
        self.table.into_entries().map(|(key, _)| key)
    }

    fn insert_new(&mut self, key: K, value: V) {
        let hash_of = |it: &(K, V)| self.hasher.hash_one(&it.0) as u32;
        self.table.insert((key, value), hash_of);
    }
}

impl<K, V> Default for Map<K, V> {
    fn default() -> Self {
        Self {
            table: Table::default(),
            hasher: DefaultHashBuilder::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn no_change_rehashes_more_than_a_few_shards_worth() {
        let mut rng = fastrand::Rng::with_seed(1);
        let hashes: Vec<_> = (0..40 * SHARD_ENTRIES).map(|_| rng.u32(..)).collect();
        let (mut table, hashed) = (Table::default(), Cell::new(0));
        let hash_of = |it: &u32| {
            hashed.set(hashed.get() + 1);
            *it
        };
        for &hash in &hashes {
            table.insert(hash, hash_of);
            assert!(hashed.take() < 5 * SHARD_ENTRIES);
        }
        for &hash in &hashes {
            assert_eq!(table.remove(hash, |it| *it == hash, hash_of), Some(hash));
            assert!(hashed.take() < 5 * SHARD_ENTRIES);
        }
        assert_eq!((table.len(), table.shards.len()), (0, 1));
    }

    #[test]
    fn a_map_agrees_with_a_tree_as_it_swells_and_drains() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (mut map, mut model) = (Map::default(), BTreeMap::new());
        for inserts_in_ten in [9, 0, 7] {
            for step in 0..25_000 {
                let key = rng.u16(..9000);
                assert_eq!(map.get(&key), model.get(&key));
                if rng.u8(..10) < inserts_in_ten {
                    map.insert(key, step);
                    model.insert(key, step);
                } else {
                    assert_eq!(map.remove(&key), model.remove(&key));
                }
            }
        }
        let mut keys = Vec::from_iter(map.into_keys());
        keys.sort_unstable();
        assert_eq!(keys, Vec::from_iter(model.into_keys()));
    }
}
