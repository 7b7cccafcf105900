//! What the methods of `TransferEngine` do, apart from their signatures and codes.

use std::{collections::HashSet, fs, slice, sync::Arc};

use futures::future::join_all;
use parking_lot::Mutex;
use pyo3::prelude::*;
use transfer_engine::{Access, Error, Operation, Request, Result, TransferError, TransferFuture};
use transport_core::Topology;

use super::{
    batches::{Batch, Batches},
    types::TransferNotify,
};
use crate::{
    memory::{self, Loan},
    node::{self, Node},
    runtime,
};

/// An initialized engine.
#[derive(Debug)]
pub(super) struct State {
    batches: Mutex<Batches>,
    /// The addresses that `allocate` gave out.
    managed: Mutex<HashSet<u64>>,
    pub(super) node: Arc<Node>,
}

impl State {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self {
            batches: Mutex::default(),
            managed: Mutex::default(),
            node,
        }
    }

    pub(super) fn transfer(
        &self,
        py: Python<'_>,
        pieces: &Pieces<'_>,
        operation: Operation,
        notify: Option<&TransferNotify>,
    ) -> Result<(), Failure> {
        let loan = Loan::new();
        let transferred = runtime::block_on(py, async {
            let requests = pieces.requests(&self.node, &loan, operation)?;
            if requests.is_empty() && notify.is_none() {
                return Ok(());
            }
            let blame = |error| self.blame(pieces.peer, error);
            let peer = self.node.peers().get(pieces.peer).await.map_err(blame)?;
            self.finish(pieces.peer, peer.submit(requests)).await?;
            match notify {
                Some(notify) => peer.notify(&notify.name, &notify.msg).await.map_err(blame),
                None => Ok(()),
            }
        });
        transferred.inspect_err(|_| loan.wait(py))?
    }

    /// Waits only to open the peer, and returns the batch's id.
    pub(super) fn submit(
        &self,
        py: Python<'_>,
        pieces: &Pieces<'_>,
        operation: Operation,
    ) -> Result<u64, Failure> {
        self.batches.lock().check_room()?;
        runtime::block_on(py, async {
            let loan = Loan::new();
            let requests = pieces.requests(&self.node, &loan, operation)?;
            let peer = self.node.peers().get(pieces.peer).await;
            let peer = peer.map_err(|error| self.blame(pieces.peer, error))?;
            let batch = Batch {
                peer: pieces.peer.to_owned(),
                transfer: peer.submit(requests),
                loan,
            };
            Ok(self.batches.lock().insert(batch))
        })?
    }

    /// Waits for all the batches, even if one has failed or is unknown.
    pub(super) fn collect(&self, py: Python<'_>, mut ids: Vec<u64>) -> Result<(), Failure> {
        ids.sort_unstable();
        ids.dedup();
        let (mut ends, mut loans, mut known) = (Vec::new(), Vec::new(), Ok(()));
        for id in ids {
            match self.batches.lock().take(id) {
                Ok(batch) => {
                    let (peer, transfer) = (batch.peer, batch.transfer);
                    loans.push(batch.loan.returned());
                    ends.push(async move { self.finish(&peer, transfer).await });
                }
                Err(unknown) => known = known.and(Err(unknown)),
            }
        }
        let ended = runtime::block_on(py, join_all(ends));
        let ended = ended.inspect_err(|_| drop(runtime::wait(py, join_all(loans))))?;
        ended.into_iter().collect::<Result<(), _>>()?;
        Ok(known?)
    }

    /// Returns whether the batch has ended.
    pub(super) fn collect_if_ready(&self, py: Python<'_>, id: u64) -> Result<bool, Failure> {
        let is_pending = self.batches.lock().is_pending(id);
        match is_pending {
            true => Ok(false),
            false => self.collect(py, vec![id]).map(|()| true),
        }
    }

    pub(super) async fn probe(&self, name: &str) -> Result<(), Failure> {
        let probed = async { self.node.peers().open(name).await?.probe().await };
        probed.await.map_err(|error| self.blame(name, error))
    }

    pub(super) async fn first_address(&self, name: &str) -> Result<u64, Failure> {
        let peer = self.node.peers().open(name).await;
        let descriptor = peer.map_err(|error| self.blame(name, error))?.descriptor();
        let first = descriptor.buffers.first().map(|buffer| buffer.addr);
        Ok(first.ok_or_else(|| TransferError::Invalid(format!("{name:?} offers no memory")))?)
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
            return Err(TransferError::Invalid(reason).into());
        }
        Ok(self.node.unregister(py, addrs)?)
    }

    pub(super) fn copy_in(&self, addr: u64, data: &[u8], len: usize) -> Result<(), TransferError> {
        let data = data.get(..len).ok_or_else(|| {
            TransferError::Invalid(format!("the data has {} bytes, not {len}", data.len()))
        })?;
        self.node.buffer(&Loan::new(), addr, len)?.copy_in(0, data)
    }

    pub(super) fn copy_out(&self, addr: u64, len: usize) -> Result<Vec<u8>, TransferError> {
        self.node.buffer(&Loan::new(), addr, len)?.to_vec()
    }

    async fn finish(&self, peer: &str, transfer: TransferFuture) -> Result<(), Failure> {
        let outcomes = transfer.await;
        let errors = outcomes.iter().filter_map(|outcome| outcome.result().err());
        // A write that may still land is the one that the caller must hear of.
        match errors.min_by_key(|error| !error.is_outcome_unknown()) {
            Some(error) => Err(self.blame(peer, error.clone().into())),
            None => Ok(()),
        }
    }

    fn blame(&self, peer: &str, error: Error) -> Failure {
        self.node.peers().doubt(peer);
        Failure::WithPeer(peer.to_owned(), error)
    }
}

/// The ranges of one transfer, in Mooncake's three lists.
#[derive(Debug)]
pub(super) struct Pieces<'a> {
    peer: &'a str,
    local: &'a [u64],
    remote: &'a [u64],
    lens: &'a [usize],
}

impl<'a> Pieces<'a> {
    pub(super) fn one(peer: &'a str, local: &'a u64, remote: &'a u64, len: &'a usize) -> Self {
        let (local, remote) = (slice::from_ref(local), slice::from_ref(remote));
        Self::many(peer, local, remote, slice::from_ref(len))
    }

    pub(super) fn many(
        peer: &'a str,
        local: &'a [u64],
        remote: &'a [u64],
        lens: &'a [usize],
    ) -> Self {
        Self {
            peer,
            local,
            remote,
            lens,
        }
    }

    fn requests(
        &self,
        node: &Node,
        loan: &Loan,
        operation: Operation,
    ) -> Result<Vec<Request>, TransferError> {
        check_lengths(&[self.local.len(), self.remote.len(), self.lens.len()])?;
        let mut requests = Vec::with_capacity(self.lens.len());
        for ((&local, &remote), &len) in self.local.iter().zip(self.remote).zip(self.lens) {
            let buffer = node.buffer(loan, local, len)?;
            requests.push(Request::new(operation, buffer, remote));
        }
        Ok(requests)
    }
}

/// Why a call did not work.
#[derive(Debug)]
pub(super) enum Failure {
    /// This is raised. The others become codes.
    Raised(PyErr),
    Local(Error),
    WithPeer(String, Error),
}

impl From<PyErr> for Failure {
    fn from(exception: PyErr) -> Self {
        Self::Raised(exception)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

impl From<TransferError> for Failure {
    fn from(error: TransferError) -> Self {
        Self::Local(error.into())
    }
}

pub(super) fn check_lengths(lens: &[usize]) -> Result<(), TransferError> {
    match lens.iter().all(|len| *len == lens[0]) {
        true => Ok(()),
        false => Err(TransferError::Invalid(format!(
            "the lists must be equally long, but their lengths are {lens:?}"
        ))),
    }
}

/// The host's priority matrix over the devices in `filter`, or over all if that is empty.
pub(super) fn topology(filter: &str) -> String {
    let wanted = node::device_names(filter);
    let devices = fs::read_dir("/sys/class/infiniband").into_iter().flatten();
    let mut nics: Vec<_> = (devices.flatten())
        .map(|device| device.file_name().to_string_lossy().into_owned())
        .filter(|nic| wanted.is_empty() || wanted.contains(nic))
        .collect();
    nics.sort_unstable();
    serde_json::json!(Topology::discover().matrix(&nics)).to_string()
}
