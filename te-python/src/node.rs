//! An engine as Python sees it: memory by address.

use std::sync::{Arc, Weak};

use futures::future::join_all;
use parking_lot::{Mutex, RwLock};
use pyo3::prelude::*;
use transfer_engine::{Access, Buffer, Engine, Region, Result, TransferError};
use transport_core::provider::RegionTable;

use crate::{
    memory::{self, Loan},
    process::PerProcess,
    runtime,
};

static NODES: PerProcess<Mutex<Vec<Weak<Node>>>> = PerProcess::new();

/// What a `TransferEngine` and a store are built on, and may share. It shuts down when the last
/// of them lets go, or when the interpreter exits.
///
/// Python objects keep it inside a [`ProcessBound`](crate::process_bound::ProcessBound).
#[derive(Debug)]
pub(crate) struct Node {
    engine: Engine,
    regions: RwLock<RegionTable<()>>,
}

impl Node {
    pub(crate) fn new(engine: Engine) -> Arc<Self> {
        let regions = RwLock::default();
        let node = Arc::new(Self { engine, regions });
        let mut nodes = NODES.cell().get_or_init(Mutex::default).lock();
        nodes.retain(|node| node.strong_count() > 0);
        nodes.push(Arc::downgrade(&node));
        node
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The `len` bytes at `addr`, on the host or a GPU. If no registered region holds them all,
    /// they cost more to look up, and can travel only over TCP.
    pub(crate) fn buffer(
        &self,
        loan: &Loan,
        addr: u64,
        len: usize,
    ) -> Result<Buffer, TransferError> {
        if let Some((region, ())) = self.regions.read().containing(addr, len as u64) {
            return loan.cut(region, addr, len);
        }
        loan.cut_unregistered(addr, len)
    }

    /// The bytes from `addr` to the end of the registered region that it lies in.
    pub(crate) fn registered_bytes(&self, addr: u64) -> Option<usize> {
        let regions = self.regions.read();
        let (region, ()) = regions.containing(addr, 1)?;
        Some(region.len() - (addr - region.addr()) as usize)
    }

    /// Registers the caller's `(address, length)` ranges: all, or none.
    pub(crate) fn register(
        &self,
        py: Python<'_>,
        ranges: &[(u64, usize)],
        access: Access,
    ) -> PyResult<Result<()>> {
        let region = |&(addr, len): &(u64, usize)| memory::foreign_region(addr, len, access);
        match py.detach(|| ranges.iter().map(region).collect::<Result<Vec<_>, _>>()) {
            Ok(regions) => self.register_regions(py, &regions),
            Err(error) => Ok(Err(error.into())),
        }
    }

    /// Registers regions of [`memory`]: all, or none. After an interrupt none is registered.
    pub(crate) fn register_regions(
        &self,
        py: Python<'_>,
        regions: &[Region],
    ) -> PyResult<Result<()>> {
        let registered = runtime::block_on(py, async {
            self.engine.register(regions).await?;
            let entries = regions.iter().map(|region| (region.clone(), ()));
            Ok(self.regions.write().insert(entries)?)
        });
        registered.inspect_err(|_| drop(runtime::wait(py, self.engine.unregister(regions))))
    }

    /// Withdraws the regions that start at `addrs`. An address at which none starts is reported
    /// as `NotRegistered`, and does not stop the others.
    pub(crate) fn unregister(&self, py: Python<'_>, addrs: &[u64]) -> Result<()> {
        runtime::wait(py, async {
            let (mut regions, mut unknown) = (Vec::new(), None);
            for &addr in addrs {
                match self.take_region(addr) {
                    Some(region) => regions.push(region),
                    None => unknown = unknown.or(Some(addr)),
                }
            }
            self.engine.unregister(&regions).await?;
            unknown.map_or(Ok(()), |addr| {
                Err(TransferError::NotRegistered { addr }.into())
            })
        })
    }

    fn take_region(&self, addr: u64) -> Option<Region> {
        let mut table = self.regions.write();
        let (region, ()) = table.containing(addr, 1)?;
        let region = Some(region.clone()).filter(|region| region.addr() == addr)?;
        table.remove(std::slice::from_ref(&region)).ok()?;
        Some(region)
    }
}

impl Drop for Node {
    /// Waits, since the owner of the registered memory may free it next.
    fn drop(&mut self) {
        let engine = self.engine.clone();
        runtime::finish(async move { engine.shutdown().await });
    }
}

pub(crate) fn shut_down_all(py: Python<'_>) {
    let Some(nodes) = NODES.get() else {
        return;
    };
    let nodes: Vec<_> = nodes.lock().iter().filter_map(Weak::upgrade).collect();
    let shutdowns = nodes.iter().map(|node| node.engine.shutdown());
    runtime::wait(py, join_all(shutdowns));
}
