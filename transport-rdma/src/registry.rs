//! The memory that is registered, on every NIC.

use std::{io, iter, ops::Range, sync::Arc};

use parking_lot::RwLock;
use tokio::sync::watch;
use transport_core::{BufferDescriptor, Error, Region, Result, provider::RegionTable};

use crate::device::{Device, Keys, MemoryRegion};

/// Registering and deregistering block, but never under the lock that transfers need.
#[derive(Debug)]
pub(crate) struct Registry {
    devices: Vec<Arc<dyn Device>>,
    chunk_bytes: u64,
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
    _regions: Vec<Box<dyn MemoryRegion>>,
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
    pub(crate) fn new(devices: Vec<Arc<dyn Device>>, max_region_bytes: u64) -> Self {
        let limits = devices.iter().map(|nic| nic.limits().max_region_bytes);
        Self {
            chunk_bytes: limits.fold(max_region_bytes, u64::min).max(1),
            devices,
            table: RwLock::new(Some(RegionTable::default())),
        }
    }

    pub(crate) fn register(&self, regions: &[Region]) -> Result<()> {
        let pinned = regions.iter().map(|region| self.pin(region));
        let pinned = pinned.collect::<Result<Vec<_>>>()?;
        // The table gets clones, so that a refusal deregisters after the lock is released.
        let entries = regions.iter().cloned().zip(pinned.iter().cloned());
        let mut table = self.table.write();
        table.as_mut().ok_or(Error::Closed)?.insert(entries)
    }

    /// Closes `regions` to new batches, and waits for those under way. Dropping the result
    /// deregisters them, which cuts off the peers.
    pub(crate) async fn withdraw(&self, regions: &[Region]) -> Result<impl Send + use<>> {
        let removed = (self.table.write().as_mut().ok_or(Error::Closed)?).remove(regions)?;
        let pins: Vec<_> = removed.into_iter().map(|removed| removed.pins).collect();
        for pins in &pins {
            pins.users.closed().await;
        }
        Ok(pins)
    }

    /// Deregisters everything. No queue pair may be left.
    pub(crate) fn close(&self) {
        let table = self.table.write().take();
        drop(table);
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

    fn pin(&self, region: &Region) -> Result<Registration> {
        let (mut regions, mut chunks) = (Vec::new(), Vec::new());
        for range in self.chunk_ranges(region) {
            let mut keys = Vec::with_capacity(self.devices.len());
            for device in &self.devices {
                let pinned = device.register(region, range.clone());
                let pinned = pinned.map_err(|cause| refusal(device.name(), &range, cause))?;
                keys.push(pinned.keys());
                regions.push(pinned);
            }
            chunks.push(Chunk { range, keys });
        }
        let (users, _in_use) = watch::channel(());
        Ok(Registration {
            keys: Arc::new(RegionKeys { chunks, _in_use }),
            pins: Arc::new(Pins {
                _regions: regions,
                users,
            }),
        })
    }

    fn chunk_ranges(&self, region: &Region) -> impl Iterator<Item = Range<u64>> {
        let end = region.addr() + region.len() as u64;
        let from = move |start: u64| start..end.min(start.saturating_add(self.chunk_bytes));
        iter::successors(Some(from(region.addr())), move |last| {
            (last.end < end).then(|| from(last.end))
        })
    }
}

fn refusal(device: &str, range: &Range<u64>, cause: io::Error) -> Error {
    let (addr, len) = (range.start, range.end - range.start);
    let hint = match cause.kind() {
        io::ErrorKind::OutOfMemory => " (is `ulimit -l` high enough?)",
        _ => "",
    };
    let action = format!("register {len} bytes at {addr:#x} on {device}{hint}");
    Error::io(action, cause)
}
