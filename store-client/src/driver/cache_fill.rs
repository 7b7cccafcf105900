//! The way of values into the hot cache.
//!
//! A caller's buffers may overlap each other, or be written by another call, thread or peer, so what
//! they hold after a read says nothing about the value. One that the cache wants is read into
//! memory of the client's own, and the caller gets a copy of that.

use std::collections::BTreeMap;
use std::sync::Arc;

use store_protocol::Id;

use crate::Buffers;
use crate::core::Transfer;
use crate::hot_cache::CachedValue;
use crate::registration::Registration;
use crate::shared::Shared;

/// The values that one get reads for the hot cache. Together they fit its budget.
#[derive(Default)]
pub(super) struct CacheFill {
    /// By the position of their key.
    values: BTreeMap<usize, (Id, Buffers)>,
    memory: Vec<Registration>,
}

impl CacheFill {
    /// Finds room for those of `reads` that the cache wants, in place of their keys' earlier reads.
    pub(super) async fn select(&mut self, client: &Shared, reads: &[Transfer<'_>]) {
        let Some(cache) = &client.hot_cache else {
            return;
        };
        let taken: usize = self.memory.iter().map(Registration::len).sum();
        let (mut wanted, mut total) = (Vec::new(), 0);
        for &Transfer { key, object, .. } in reads {
            self.values.remove(&key);
            let len = object.len as usize;
            if len <= cache.budget() - taken - total && cache.wants(object.version, len) {
                wanted.push((key, object.version, len));
                total += len;
            }
        }
        if wanted.is_empty() {
            return;
        }
        match client.allocate(total).await {
            Ok((registration, mut room)) => {
                self.memory.push(registration);
                let cut = |(key, version, len)| (key, (version, room.split_to(len).into()));
                self.values.extend(wanted.into_iter().map(cut));
            }
            Err(error) => tracing::debug!(%error, "the hot cache passes values up"),
        }
    }

    /// What the key at this position is read into, if not its caller's buffers.
    pub(super) fn buffers(&mut self, key: usize) -> Option<&mut Buffers> {
        self.values.get_mut(&key).map(|(_, buffers)| buffers)
    }

    /// Puts the value of each key that `is_read` into the cache, and returns those.
    pub(super) fn admit(
        self,
        client: &Shared,
        is_read: impl Fn(usize) -> bool,
    ) -> Vec<(usize, CachedValue)> {
        let read = self.values.into_iter().filter(|&(key, _)| is_read(key));
        let admit = |(key, (version, buffers)): (usize, (Id, Buffers))| {
            let bytes = buffers[0].bytes().expect("the memory is local and ours");
            let value = Arc::new(bytes.to_vec());
            (client.hot_cache.iter()).for_each(|cache| cache.insert(version, value.clone()));
            (key, value)
        };
        read.map(admit).collect()
    }
}
