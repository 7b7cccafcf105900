//! The batches that have been started and not collected, by id.

use std::collections::HashMap;

use futures::future::join_all;
use transfer_engine::{TransferError, TransferFuture};

use crate::{memory::Loan, runtime};

const MAX_UNCOLLECTED: usize = 1 << 20;

/// Ids start at 1 and are never reused, so a wrong one names nothing.
#[derive(Debug, Default)]
pub(super) struct Batches {
    running: HashMap<u64, Batch>,
    last_id: u64,
}

#[derive(Debug)]
pub(super) struct Batch {
    pub(super) peer: String,
    pub(super) transfer: TransferFuture,
    pub(super) loan: Loan,
}

impl Batches {
    /// Checked before a batch starts, so racing threads may pass the limit by one each.
    pub(super) fn check_room(&self) -> Result<(), TransferError> {
        match self.running.len() < MAX_UNCOLLECTED {
            true => Ok(()),
            false => Err(TransferError::Limit {
                what: "batches whose status was not collected",
                limit: MAX_UNCOLLECTED,
            }),
        }
    }

    pub(super) fn insert(&mut self, batch: Batch) -> u64 {
        self.last_id += 1;
        self.running.insert(self.last_id, batch);
        self.last_id
    }

    pub(super) fn is_pending(&self, id: u64) -> bool {
        (self.running.get(&id)).is_some_and(|batch| !batch.transfer.is_ready())
    }

    pub(super) fn take(&mut self, id: u64) -> Result<Batch, TransferError> {
        self.running.remove(&id).ok_or_else(|| {
            TransferError::Invalid(format!(
                "there is no batch {id}; an id is good until its result has been given once"
            ))
        })
    }
}

impl Drop for Batches {
    /// Cancels them and waits, since a store may keep the engine running.
    fn drop(&mut self) {
        let loans = (self.running.drain()).map(|(_, batch)| batch.loan.returned());
        let returned = join_all(loans);
        runtime::finish(async {
            returned.await;
        });
    }
}
