//! The memory that is registered, on every NIC.

#[allow(unsafe_code)]
mod pages;
mod pool;
mod registrar;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;

use std::{mem, sync::Arc};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use transport_core::{BufferDescriptor, Error, Region, Result, provider::RegionTable};

pub(crate) use self::registrar::Chunk;
use self::registrar::{CurrentKeys, DeviceRegion, Registrar};
use crate::{RdmaConfig, device::Device};

/// Registering and deregistering block, but never under the lock that transfers need.
#[derive(Debug)]
pub(crate) struct Registry {
    registrar: Arc<Registrar>,
    /// `None` after shutdown.
    table: RwLock<Option<RegionTable<Registration>>>,
    /// Shared by the calls whose regions are on the devices and not yet in the table.
    registering: RwLock<()>,
}

#[derive(Clone, Debug)]
struct Registration {
    keys: Arc<RegionKeys>,
    handles: Arc<DeviceRegions>,
}

/// Apart from the keys, so that no worker is ever the one to deregister.
#[derive(Debug)]
struct DeviceRegions {
    /// By chunk, and then by NIC.
    held: Mutex<Vec<DeviceRegion>>,
    bytes: u64,
    users: watch::Sender<()>,
}

/// The keys of a region. It stays registered while a batch holds them.
#[derive(Debug)]
pub(crate) struct RegionKeys {
    pub chunks: Vec<Chunk>,
    _in_use: watch::Receiver<()>,
}

impl Registry {
    pub(crate) fn new(devices: Vec<Arc<dyn Device>>, config: &RdmaConfig) -> Self {
        Self {
            registrar: Arc::new(Registrar::new(devices, config)),
            table: RwLock::new(Some(RegionTable::default())),
            registering: RwLock::default(),
        }
    }

    pub(crate) fn register(&self, regions: &[Region]) -> Result<()> {
        let _under_way = self.registering.read();
        let registered = regions.iter().zip(self.registrar.register(regions)?);
        let made: Vec<_> = registered
            .map(|(region, (chunks, handles))| Registration::new(region, chunks, handles))
            .collect();
        // The table gets clones, so that a refusal deregisters after the lock is released.
        let entries = regions.iter().cloned().zip(made.iter().cloned());
        let inserted = match &mut *self.table.write() {
            Some(table) => table.insert(entries),
            None => Err(Error::Closed),
        };
        inserted.inspect_err(|_| drop(self.retire(&made)))
    }

    /// Replaces every registration on the NIC at `nic`, whose device has been closed or opened.
    pub(crate) fn register_again(&self, nic: usize) -> Result<()> {
        // Calls that begin after this find the device as it is now.
        drop(self.registering.write());
        // A withdrawal waits for these copies of the keys, so it finds the new handles.
        let entries: Vec<_> = {
            let table = self.table.read();
            let entries = table.iter().flat_map(RegionTable::by_age);
            entries.cloned().collect()
        };
        let replace = |registration: &Registration, chunk: usize, handle: DeviceRegion| {
            let keys = &registration.keys.chunks[chunk].keys;
            keys[nic].set(handle.keys());
            let slot = chunk * keys.len() + nic;
            let _old = mem::replace(&mut registration.handles.held.lock()[slot], handle);
        };
        self.registrar.register_again(nic, &entries, replace)
    }

    /// Closes `regions` to new batches, and waits for those under way. Dropping the result
    /// deregisters them, which blocks and cuts off the peers.
    pub(crate) async fn withdraw(&self, regions: &[Region]) -> Result<impl Send + use<>> {
        let removed = (self.table.write().as_mut().ok_or(Error::Closed)?).remove(regions)?;
        let retired = self.retire(&removed);
        drop(removed);
        for handles in &retired.handles {
            handles.users.closed().await;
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
                buffer.name = chunk.location.to_string();
                buffer.lkey = chunk.keys.iter().map(CurrentKeys::local).collect();
                buffer.rkey = chunk.keys.iter().map(CurrentKeys::remote).collect();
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
        chunks.any(|chunk| chunk.keys[nic].remote() == key)
    }

    fn retire<'a>(&self, registrations: impl IntoIterator<Item = &'a Registration>) -> Retired {
        let handles = registrations.into_iter().map(|it| it.handles.clone());
        Retired {
            registrar: self.registrar.clone(),
            handles: handles.collect(),
        }
    }
}

impl RegionKeys {
    /// The index of the chunk that holds `addr`.
    pub(crate) fn chunk_at(&self, addr: u64) -> usize {
        self.chunks.partition_point(|chunk| chunk.range.end <= addr)
    }
}

impl Registration {
    fn new(region: &Region, chunks: Vec<Chunk>, handles: Vec<DeviceRegion>) -> Self {
        let (users, _in_use) = watch::channel(());
        Self {
            keys: Arc::new(RegionKeys { chunks, _in_use }),
            handles: Arc::new(DeviceRegions {
                held: Mutex::new(handles),
                bytes: region.len() as u64,
                users,
            }),
        }
    }
}

/// Regions that are out of the table. Dropping this deregisters them all, as one batch.
struct Retired {
    registrar: Arc<Registrar>,
    handles: Vec<Arc<DeviceRegions>>,
}

impl Drop for Retired {
    fn drop(&mut self) {
        let bytes = self.handles.iter().map(|handles| handles.bytes).sum();
        let held = (self.handles.iter()).flat_map(|handles| mem::take(&mut *handles.held.lock()));
        self.registrar.deregister(held.collect(), bytes);
    }
}
