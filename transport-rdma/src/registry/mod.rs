//! The memory that is registered, on every NIC.

#[allow(unsafe_code)]
mod pages;
mod pinner;
mod pool;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;

use std::{iter, mem, ops::Range, sync::Arc};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use transport_core::{BufferDescriptor, Error, Region, Result, provider::RegionTable};

use self::pinner::{Pin, Pinner};
use crate::{
    RdmaConfig,
    device::{Device, Keys},
};

/// Registering and deregistering block, but never under the lock that transfers need.
#[derive(Debug)]
pub(crate) struct Registry {
    pinner: Arc<Pinner>,
    /// `None` after shutdown.
    table: RwLock<Option<RegionTable<Registration>>>,
}

#[derive(Clone, Debug)]
struct Registration {
    keys: Arc<RegionKeys>,
    pins: Arc<Pins>,
}

/// Apart from the keys, so that no worker is ever the one to deregister.
#[derive(Debug)]
struct Pins {
    held: Mutex<Vec<Pin>>,
    bytes: u64,
    users: watch::Sender<()>,
}

/// The keys of a region. It stays registered while a batch holds them.
#[derive(Debug)]
pub(crate) struct RegionKeys {
    pub chunks: Vec<Chunk>,
    _in_use: watch::Receiver<()>,
}

#[derive(Debug)]
pub(crate) struct Chunk {
    pub range: Range<u64>,
    /// By NIC.
    pub keys: Vec<Keys>,
}

impl Registry {
    pub(crate) fn new(devices: Vec<Arc<dyn Device>>, config: &RdmaConfig) -> Self {
        Self {
            pinner: Arc::new(Pinner::new(devices, config)),
            table: RwLock::new(Some(RegionTable::default())),
        }
    }

    pub(crate) fn register(&self, regions: &[Region]) -> Result<()> {
        let pinned = regions.iter().zip(self.pinner.pin(regions)?);
        let made: Vec<_> = pinned
            .map(|(region, (chunks, pins))| Registration::new(region, chunks, pins))
            .collect();
        // The table gets clones, so that a refusal deregisters after the lock is released.
        let entries = regions.iter().cloned().zip(made.iter().cloned());
        let inserted = match &mut *self.table.write() {
            Some(table) => table.insert(entries),
            None => Err(Error::Closed),
        };
        inserted.inspect_err(|_| drop(self.retire(&made)))
    }

    /// Closes `regions` to new batches, and waits for those under way. Dropping the result
    /// deregisters them, which blocks and cuts off the peers.
    pub(crate) async fn withdraw(&self, regions: &[Region]) -> Result<impl Send + use<>> {
        let removed = (self.table.write().as_mut().ok_or(Error::Closed)?).remove(regions)?;
        let retired = self.retire(&removed);
        drop(removed);
        for pins in &retired.pins {
            pins.users.closed().await;
        }
        Ok(retired)
    }

    /// Deregisters everything. No queue pair may be left.
    pub(crate) fn close(&self) {
        let table = self.table.write().take();
        let entries = table.iter().flat_map(RegionTable::by_age);
        drop(self.retire(entries.map(|(_, registration)| registration)));
    }

    /// Lends `plan` a way to find the keys of regions, under one lock.
    pub(crate) fn with_keys<T>(
        &self,
        plan: impl FnOnce(&dyn Fn(&Region) -> Result<Arc<RegionKeys>>) -> T,
    ) -> T {
        let table = self.table.read();
        plan(
            &|region| match table.as_ref().ok_or(Error::Closed)?.get(region) {
                Some(registration) => Ok(registration.keys.clone()),
                None => Err(Error::NotRegistered {
                    addr: region.addr(),
                }),
            },
        )
    }

    /// One buffer for each chunk that peers may reach.
    pub(crate) fn buffers(&self) -> Vec<BufferDescriptor> {
        let table = self.table.read();
        let mut buffers = Vec::new();
        for (region, registration) in table.iter().flat_map(RegionTable::by_age) {
            let Some(whole) = BufferDescriptor::of(region) else {
                continue;
            };
            buffers.extend(registration.keys.chunks.iter().map(|chunk| {
                let mut buffer = whole.clone();
                buffer.addr = chunk.range.start;
                buffer.continues = buffer.addr != whole.addr;
                buffer.length = chunk.range.end - chunk.range.start;
                buffer.lkey = chunk.keys.iter().map(|keys| keys.local).collect();
                buffer.rkey = chunk.keys.iter().map(|keys| keys.remote).collect();
                buffer
            }));
        }
        buffers
    }

    /// Whether a region is registered under the remote `key` on the NIC at `nic`.
    pub(crate) fn has_key(&self, nic: usize, key: u32) -> bool {
        let table = self.table.read();
        let registrations = table.iter().flat_map(RegionTable::by_age);
        let mut chunks = registrations.flat_map(|(_, registration)| &registration.keys.chunks);
        chunks.any(|chunk| chunk.keys[nic].remote == key)
    }

    fn retire<'a>(&self, registrations: impl IntoIterator<Item = &'a Registration>) -> Retired {
        let pins = registrations.into_iter().map(|it| it.pins.clone());
        Retired {
            pinner: self.pinner.clone(),
            pins: pins.collect(),
        }
    }
}

impl Registration {
    fn new(region: &Region, chunks: Vec<Chunk>, pins: Vec<Pin>) -> Self {
        let (users, _in_use) = watch::channel(());
        Self {
            keys: Arc::new(RegionKeys { chunks, _in_use }),
            pins: Arc::new(Pins {
                held: Mutex::new(pins),
                bytes: region.len() as u64,
                users,
            }),
        }
    }
}

/// Regions that are out of the table. Dropping this deregisters them all, as one batch.
struct Retired {
    pinner: Arc<Pinner>,
    pins: Vec<Arc<Pins>>,
}

impl Drop for Retired {
    fn drop(&mut self) {
        let bytes = self.pins.iter().map(|pins| pins.bytes).sum();
        let held = (self.pins.iter()).flat_map(|pins| mem::take(&mut *pins.held.lock()));
        self.pinner.unpin(held.collect(), bytes);
    }
}

/// The addresses of `region` in pieces, each of which goes no further than `limit` of its start.
fn cut(
    region: &Region,
    limit: impl Fn(u64) -> u64 + Copy + Send,
) -> impl Iterator<Item = Range<u64>> + Clone + Send {
    let end = region.addr() + region.len() as u64;
    let from = move |start| start..end.min(limit(start));
    iter::successors(Some(from(region.addr())), move |last| {
        (last.end < end).then(|| from(last.end))
    })
}
