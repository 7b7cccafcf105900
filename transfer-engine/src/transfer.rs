//! Batches with one result, and a table of those for callers that can hold only a number.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::{Peer, Request, Result, TransferError, TransferFuture};

const MAX_UNCOLLECTED: usize = 1 << 20;

/// A batch to one peer, for a caller that wants one result and not its buffers back. Dropping it
/// cancels the batch.
#[derive(Debug)]
pub struct Transfer {
    peer: Peer,
    batch: TransferFuture,
    /// Kept, since the batch gives its outcomes only once.
    failure: Option<TransferError>,
}

impl Transfer {
    /// [Submits](Peer::submit) `requests`.
    pub fn start(peer: Peer, requests: Vec<Request>) -> Self {
        Self {
            batch: peer.submit(requests),
            peer,
            failure: None,
        }
    }

    /// Where it goes.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Waits for every request. Dropping this future stops nothing.
    pub async fn finish(&mut self) -> Result<()> {
        let outcomes = (&mut self.batch).await;
        let errors = outcomes.iter().filter_map(|outcome| outcome.result().err());
        // A write that may still land is the one that the caller must hear of.
        if let Some(error) = errors.min_by_key(|error| !error.is_outcome_unknown()) {
            self.failure = Some(error.clone());
        }
        (self.failure.clone()).map_or(Ok(()), |error| Err(self.peer.failed(error)))
    }

    /// Stops the batch, and waits until nothing touches its buffers.
    pub async fn cancel(self) {
        self.batch.cancel();
        self.batch.await;
    }
}

/// Up to 1,048,576 transfers by id. Ids start at 1 and are never reused, so a wrong one names nothing.
#[derive(Debug, Default)]
pub struct TransferTable(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    transfers: HashMap<u64, Transfer>,
    last_id: u64,
}

impl TransferTable {
    /// Starts a transfer, and gives its id. Racing threads may pass the limit by one each.
    pub fn start(&self, peer: Peer, requests: Vec<Request>) -> Result<u64> {
        if self.0.lock().transfers.len() >= MAX_UNCOLLECTED {
            let (what, limit) = ("batches whose status was not collected", MAX_UNCOLLECTED);
            return Err(TransferError::Limit { what, limit }.into());
        }
        let transfer = Transfer::start(peer, requests);
        let Table { transfers, last_id } = &mut *self.0.lock();
        *last_id += 1;
        transfers.insert(*last_id, transfer);
        Ok(*last_id)
    }

    /// Whether `id` names a transfer that has not ended.
    pub fn is_pending(&self, id: u64) -> bool {
        (self.0.lock().transfers.get(&id)).is_some_and(|it| !it.batch.is_ready())
    }

    /// Takes a transfer out, which frees its id.
    pub fn take(&self, id: u64) -> Result<Transfer, TransferError> {
        self.0.lock().transfers.remove(&id).ok_or_else(|| {
            TransferError::Invalid(format!(
                "there is no batch {id}; an id is good until its result has been given once"
            ))
        })
    }

    /// Takes every transfer out.
    pub fn take_all(&self) -> Vec<Transfer> {
        self.0.lock().transfers.drain().map(|(_, it)| it).collect()
    }
}
