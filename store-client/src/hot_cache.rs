//! Local copies of the values that this client gets most.

use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::unsync::Cache;
use store_protocol::Id;
use transport_core::{Error, Result};

use crate::{Buffers, Config};

/// How many values' recent gets are counted.
const CANDIDATES: usize = 1 << 16;

/// What an entry costs beyond its bytes, so that tiny values cannot outgrow the budget.
const ENTRY_OVERHEAD: usize = 128;

/// Keyed by version. A version names the same bytes for ever and each get learns the current one
/// from the master, so an entry can be useless but never stale.
pub(crate) struct HotCache {
    budget: usize,
    admit_after: u32,
    values: Mutex<Cache<Id, Value, ByLength>>,
    gets: Mutex<Cache<Id, u32>>,
}

/// Shared, so that bytes are copied outside the lock.
pub(crate) type Value = Arc<Vec<u8>>;

#[derive(Clone)]
struct ByLength;

impl Weighter<Id, Value> for ByLength {
    fn weight(&self, _: &Id, value: &Value) -> u64 {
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

    pub(crate) fn get(&self, version: Id) -> Option<Value> {
        self.values.lock().get(&version).cloned()
    }

    /// Counts a get from a donor, and keeps a copy of its `len` bytes if it has had enough of them.
    pub(crate) async fn offer(&self, version: Id, buffers: &mut Buffers, len: usize) {
        if len > self.budget / 2 || !self.is_frequent(version) {
            return;
        }
        let Ok(bytes) = copy(buffers, move |buffers| buffers.gather(len)).await else {
            return;
        };
        let mut values = self.values.lock();
        if !values.contains_key(&version) {
            let without_eviction = values.len() + 1;
            values.insert(version, Arc::new(bytes));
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

/// Fills each buffer from its offset in `value` on, or with no `offsets`, one after another.
pub(crate) async fn fill(
    buffers: &mut Buffers,
    value: Value,
    offsets: Option<&[usize]>,
) -> Result<()> {
    let mut end = 0;
    let ranges = buffers.iter().enumerate().map(|(nth, buffer)| {
        let start = offsets.map_or(end, |offsets| offsets[nth]);
        end = value.len().min(start + buffer.len());
        start..end
    });
    let ranges: Vec<_> = ranges.collect();
    let scatter = move |it: &mut Buffers| it.scatter(ranges.into_iter().map(|range| &value[range]));
    copy(buffers, scatter).await
}

/// Runs `work` here, or on a thread that may block if it has to wait for a device.
async fn copy<T: Send + 'static>(
    buffers: &mut Buffers,
    work: impl FnOnce(&mut Buffers) -> Result<T> + Send + 'static,
) -> Result<T> {
    if !buffers.is_on_device() {
        return work(buffers);
    }
    let mut taken = mem::take(buffers);
    let copied = tokio::task::spawn_blocking(move || (work(&mut taken), taken));
    let result;
    (result, *buffers) = copied.await.or(Err(Error::Closed))?;
    result
}
