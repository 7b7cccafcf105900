//! The shared regions of one peer that this process has mapped.

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};
use transport_core::{
    Error, Region, Result,
    copy::Place,
    provider::{Run, Tasks, map_shared},
};

use super::dial::Dialer;
use crate::{
    lease::{Lease, LeaseEnd},
    slow_drop::SlowToDrop,
};

#[derive(Debug)]
pub(super) struct Mappings {
    /// A task keeps each, until its lease ends or this is dropped.
    kept: Mutex<Vec<Weak<Mapping>>>,
    /// Held while a region is being mapped, so that batches share the result.
    dialing: tokio::sync::Mutex<()>,
    alive: DropGuard,
}

/// One region, mapped for reading.
#[derive(Debug)]
pub(super) struct Mapping {
    peer: String,
    /// The addresses that it has in the peer.
    region: Range<u64>,
    /// The last to let go of a dead peer's memory frees every page of it, which can take seconds.
    view: SlowToDrop<Region>,
    lease: Lease,
}

impl Mappings {
    pub(super) fn new() -> Self {
        Self {
            kept: Mutex::default(),
            dialing: tokio::sync::Mutex::default(),
            alive: CancellationToken::new().drop_guard(),
        }
    }

    /// The lease is checked, since another region may have the same addresses by now.
    pub(super) fn known(&self, region: &Range<u64>) -> Option<Arc<Mapping>> {
        let kept = self.kept.lock();
        let mut mappings = kept.iter().rev().filter_map(Weak::upgrade);
        let latest = mappings.find(|mapping| mapping.region == *region)?;
        drop(kept);
        latest.lease.check().is_ok().then_some(latest)
    }

    /// It sets no deadline.
    pub(super) async fn map(
        &self,
        region: &Range<u64>,
        dialer: &Dialer,
        tasks: &Tasks,
    ) -> Result<Arc<Mapping>> {
        let _dialing = self.dialing.lock().await;
        if let Some(mapping) = self.known(region) {
            return Ok(mapping);
        }
        let mapping = Mapping::new(dialer.peer(), region.clone(), dialer.fetch(region).await?);
        let mapping = Arc::new(mapping.map_err(|cause| dialer.unmapped(cause))?);
        let mut kept = self.kept.lock();
        kept.retain(|mapping| mapping.strong_count() > 0);
        kept.push(Arc::downgrade(&mapping));

        let (kept, alive) = (mapping.clone(), self.alive.token().clone());
        tasks.spawn(async move {
            alive.run_until_cancelled(kept.lease.ended()).await;
        });
        Ok(mapping)
    }
}

impl Mapping {
    /// Keeps no descriptor of the memory, which a forked child would hold on to.
    fn new(
        peer: &str,
        region: Range<u64>,
        [memory, socket, process]: [OwnedFd; 3],
    ) -> io::Result<Self> {
        let len = usize::try_from(region.end - region.start).map_err(io::Error::other)?;
        Ok(Self {
            peer: peer.to_owned(),
            region,
            view: SlowToDrop::new(map_shared(memory.as_fd(), len)?),
            lease: Lease::new(socket, process)?,
        })
    }

    pub(super) fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Where the byte is that has the address `remote` in the peer.
    pub(super) fn place(&self, remote: u64) -> Place<'_> {
        Place::new(&self.view, self.view.addr() + (remote - self.region.start))
    }

    pub(super) fn explain(&self, end: LeaseEnd, run: &Run) -> Error {
        match end {
            LeaseEnd::Unregistered => run.out_of_range(),
            LeaseEnd::TargetGone => Error::Unreachable {
                peer: self.peer.clone(),
                reason: "it has stopped".to_owned(),
            },
        }
    }
}
