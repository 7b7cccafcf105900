//! What the methods of `TransferEngine` do, apart from their signatures and codes.

use std::{collections::HashSet, slice, sync::Arc};

use futures::{FutureExt, future::join_all};
use parking_lot::Mutex;
use pyo3::prelude::*;
use transfer_engine::{
    Access, Error, Operation, Request, Result, Transfer, TransferError, TransferTable,
};

use super::types::TransferNotify;
use crate::{
    memory::{self, Loan},
    node::Node,
    runtime,
};

/// An initialized engine.
#[derive(Debug)]
pub(super) struct State {
    pub(super) node: Arc<Node>,
    pub(super) transfers: TransferTable,
    /// The addresses that `allocate` gave out.
    managed: Mutex<HashSet<u64>>,
}

/// One transfer as Mooncake names it: the peer, local addresses, remote addresses and lengths.
pub(super) struct Ranges<'a>(pub &'a str, pub &'a [u64], pub &'a [u64], pub &'a [usize]);

/// Why a call did not work. An exception is raised, and the others become codes.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Raised(#[from] PyErr),
    #[error(transparent)]
    Local(#[from] Error),
    #[error("{0:?}: {1}")]
    WithPeer(String, Error),
}

impl State {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            transfers: TransferTable::default(),
            managed: Mutex::default(),
        }
    }

    /// Waits for the transfer, and returns 0.
    pub(super) fn transfer(
        &self,
        py: Python<'_>,
        ranges @ Ranges(name, ..): Ranges<'_>,
        operation: Operation,
        notify: Option<TransferNotify>,
    ) -> Result<i32, Failure> {
        let loan = Loan::new();
        let transferred = runtime::block_on(py, async {
            let requests = self.requests(ranges, operation, &loan)?;
            if requests.is_empty() && notify.is_none() {
                return Ok(0);
            }
            let peer = self.node.engine().peer(name).await.map_err(blame(name))?;
            let mut transfer = Transfer::start(peer, requests);
            transfer.finish().await.map_err(blame(name))?;
            if let Some(notify) = notify {
                let notified = transfer.peer().notify(&notify.name, &notify.msg).await;
                notified.map_err(blame(name))?;
            }
            Ok(0)
        });
        transferred.inspect_err(|_| runtime::wait(py, loan.returned()))?
    }

    /// Waits only to open the peer, and returns the batch's id.
    pub(super) fn submit(
        &self,
        py: Python<'_>,
        ranges @ Ranges(name, ..): Ranges<'_>,
        operation: Operation,
    ) -> Result<u64, Failure> {
        runtime::block_on(py, async {
            let requests = self.requests(ranges, operation, &Loan::new())?;
            let peer = self.node.engine().peer(name).await.map_err(blame(name))?;
            Ok(self.transfers.start(peer, requests)?)
        })?
    }

    /// Waits for all the batches, even if one has failed or is unknown.
    pub(super) fn collect(&self, py: Python<'_>, mut ids: Vec<u64>) -> Result<(), Failure> {
        ids.sort_unstable();
        ids.dedup();
        let (mut transfers, mut known) = (Vec::new(), Ok(()));
        for id in ids {
            known = known.and(self.transfers.take(id).map(|it| transfers.push(it)));
        }
        let finish = async |it: &mut Transfer| it.finish().await.map_err(blame(it.peer().name()));
        let ended = runtime::block_on(py, join_all(transfers.iter_mut().map(finish)));
        let ended = ended.inspect_err(|_| runtime::wait(py, cancel(transfers)))?;
        ended.into_iter().collect::<Result<(), _>>()?;
        Ok(known?)
    }

    pub(super) async fn probe(&self, name: &str) -> Result<(), Failure> {
        let probed = async { self.node.engine().peer_fresh(name).await?.probe().await };
        probed.await.map_err(blame(name))
    }

    pub(super) async fn first_address(&self, name: &str) -> Result<u64, Failure> {
        let peer = self.node.engine().peer_fresh(name).await;
        let descriptor = peer.map_err(blame(name))?.descriptor();
        let first = descriptor.buffers.first().map(|buffer| buffer.addr);
        first.ok_or_else(|| invalid(format!("{name:?} offers no memory")))
    }

    pub(super) fn allocate(&self, py: Python<'_>, len: usize) -> Result<u64, Failure> {
        let region = memory::allocate_region(len, Access::ReadWrite)?;
        self.node.register_regions(py, slice::from_ref(&region))??;
        self.managed.lock().insert(region.addr());
        Ok(region.addr())
    }

    /// The memory itself goes once the batches that use it have.
    pub(super) fn free(&self, py: Python<'_>, addr: u64) -> Result<(), Failure> {
        if !self.managed.lock().remove(&addr) {
            return Err(TransferError::NotRegistered { addr }.into());
        }
        Ok(self.node.unregister(py, &[addr])?)
    }

    /// Refuses managed buffers, which would be freed under their user.
    pub(super) fn unregister(&self, py: Python<'_>, addrs: &[u64]) -> Result<(), Failure> {
        if let Some(addr) = addrs.iter().find(|addr| self.managed.lock().contains(addr)) {
            let reason = format!("{addr:#x} is a managed buffer; use free_managed_buffer");
            return Err(invalid(reason));
        }
        Ok(self.node.unregister(py, addrs)?)
    }

    fn requests(
        &self,
        Ranges(_, local, remote, lens): Ranges<'_>,
        operation: Operation,
        loan: &Loan,
    ) -> Result<Vec<Request>, Failure> {
        check_lengths(&[local.len(), remote.len(), lens.len()])?;
        let mut requests = Vec::with_capacity(lens.len());
        for ((&local, &remote), &len) in local.iter().zip(remote).zip(lens) {
            let buffer = self.node.buffer(loan, local, len)?;
            requests.push(Request::new(operation, buffer, remote));
        }
        Ok(requests)
    }
}

impl Drop for State {
    /// Cancels the batches and waits, since a store may keep the engine running.
    fn drop(&mut self) {
        runtime::finish(cancel(self.transfers.take_all()));
    }
}

impl From<TransferError> for Failure {
    fn from(error: TransferError) -> Self {
        Self::Local(error.into())
    }
}

pub(super) fn invalid(reason: impl Into<String>) -> Failure {
    TransferError::Invalid(reason.into()).into()
}

pub(super) fn check_lengths(lens: &[usize]) -> Result<(), Failure> {
    if lens.iter().any(|len| *len != lens[0]) {
        let reason = format!("the lists must be equally long, but their lengths are {lens:?}");
        return Err(invalid(reason));
    }
    Ok(())
}

fn blame(peer: &str) -> impl FnOnce(Error) -> Failure {
    move |error| Failure::WithPeer(peer.to_owned(), error)
}

fn cancel(transfers: Vec<Transfer>) -> impl Future<Output = ()> {
    join_all(transfers.into_iter().map(Transfer::cancel)).map(drop)
}
