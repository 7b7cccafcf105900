//! Local copies of the values that this client gets most.

use std::sync::Arc;

use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::unsync::Cache;
use store_protocol::Id;

use crate::Config;

/// How many values' recent gets are counted.
const CANDIDATES: usize = 1 << 16;

/// What an entry costs beyond its bytes, so that tiny values cannot outgrow the budget.
const ENTRY_OVERHEAD: usize = 128;

/// Keyed by version. A version names the same bytes for ever and each get learns the current one
/// from the master, so an entry can be useless but never stale.
pub(crate) struct HotCache {
    budget: usize,
    admit_after: u32,
    values: Mutex<Cache<Id, CachedValue, ByLength>>,
    gets: Mutex<Cache<Id, u32>>,
}

/// Shared, so that bytes are copied outside the lock.
pub(crate) type CachedValue = Arc<Vec<u8>>;

#[derive(Clone)]
struct ByLength;

impl Weighter<Id, CachedValue> for ByLength {
    fn weight(&self, _: &Id, value: &CachedValue) -> u64 {
        (value.len() + ENTRY_OVERHEAD) as u64
    }
}

impl HotCache {
    /// The cache that `config` asks for, if any.
    pub(crate) fn new(config: &Config) -> Option<Self> {
        let budget = config.hot_cache_bytes;
        (budget > 0).then(|| Self {
            budget,
            admit_after: config.hot_cache_admit_after,
            values: Mutex::new(Cache::with_weighter(budget as u64, ByLength)),
            gets: Mutex::new(Cache::new(CANDIDATES)),
        })
    }

    pub(crate) fn get(&self, version: Id) -> Option<CachedValue> {
        self.values.lock().get(&version).cloned()
    }

    pub(crate) fn budget(&self) -> usize {
        self.budget
    }

    /// Counts a get from a donor, and says whether the value has had enough of them to be kept.
    pub(crate) fn wants(&self, version: Id, len: usize) -> bool {
        len <= self.budget / 2 && self.is_frequent(version)
    }

    /// Only for a `CacheFill`, whose memory nobody else can write.
    pub(crate) fn insert(&self, version: Id, value: CachedValue) {
        let mut values = self.values.lock();
        if !values.contains_key(&version) {
            let without_eviction = values.len() + 1;
            values.insert(version, value);
            te_metrics::store::record_hot_cache_evictions((without_eviction - values.len()) as u64);
        }
    }

    fn is_frequent(&self, version: Id) -> bool {
        let mut gets = self.gets.lock();
        let count = gets.remove(&version).map_or(1, |(_, count)| count + 1);
        if count < self.admit_after {
            gets.insert(version, count);
        }
        count >= self.admit_after
    }
}
