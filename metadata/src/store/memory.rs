//! The back end for nodes that share a process.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::{Condition, Lease, MetadataStore, Version};
use crate::Result;

/// The stores behind `memory://NAME`. Each lasts while something refers to it.
static NAMED: Mutex<BTreeMap<String, Weak<Mutex<Table>>>> = Mutex::new(BTreeMap::new());

/// A store in this process's memory. Clones share their contents, and each converts into a
/// [`Location`](crate::Location).
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Table>>);

impl MemoryStore {
    /// An empty store that no connection string can reach.
    pub fn new() -> Self {
        Self::default()
    }

    /// Deletes every key.
    pub fn clear(&self) {
        self.0.lock().entries.clear();
    }

    pub(crate) fn named(name: &str) -> Self {
        let mut named = NAMED.lock();
        named.retain(|_, table| table.strong_count() > 0);
        let existing = named.get(name).and_then(Weak::upgrade);
        let store = existing.map(Self).unwrap_or_default();
        named.insert(name.to_owned(), Arc::downgrade(&store.0));
        store
    }

    /// The table, without the keys whose leases have ended.
    fn table(&self) -> MutexGuard<'_, Table> {
        let mut table = self.0.lock();
        table.entries.retain(|_, entry| entry.is_live());
        table
    }
}

#[async_trait]
impl MetadataStore for MemoryStore {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().value(key).map(<[u8]>::to_vec))
    }

    async fn put(
        &self,
        key: &str,
        value: &[u8],
        lease: Lease,
        when: Condition<'_>,
    ) -> Result<Option<Version>> {
        let mut table = self.table();
        if table.value(when.key) != when.value {
            return Ok(None);
        }
        table.writes += 1;
        let version = Version(table.writes);
        let entry = Entry {
            value: value.to_vec(),
            version,
            renewed: Instant::now(),
            ttl: lease.ttl,
        };
        table.entries.insert(key.to_owned(), entry);
        Ok(Some(version))
    }

    async fn delete(&self, key: &str, when: Condition<'_>) -> Result<bool> {
        let mut table = self.0.lock();
        let holds = table.value(when.key) == when.value;
        if holds {
            table.entries.remove(key);
        }
        Ok(holds)
    }

    async fn keep_alive(&self, key: &str, version: Version, lease: Lease) -> Result<bool> {
        match self.0.lock().entries.get_mut(key) {
            Some(entry) if entry.version == version && entry.is_live() => {
                (entry.renewed, entry.ttl) = (Instant::now(), lease.ttl);
                Ok(true)
            }
            _ => Ok(false),
        }
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Table {
    entries: HashMap<String, Entry>,
    writes: u64,
}

impl Table {
    fn value(&self, key: &str) -> Option<&[u8]> {
        let entry = self.entries.get(key).filter(|entry| entry.is_live())?;
        Some(&entry.value)
    }
}

struct Entry {
    value: Vec<u8>,
    version: Version,
    renewed: Instant,
    ttl: Duration,
}

impl Entry {
    fn is_live(&self) -> bool {
        self.renewed.elapsed() < self.ttl
    }
}
