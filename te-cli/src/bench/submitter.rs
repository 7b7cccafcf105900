use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use transfer_engine::{Buffer, MemoryLocation, Operation, Peer, Protocol, Region, Request};
use transport_core::Topology;

use crate::{
    latency::Latencies,
    pattern::{self, Pattern},
};

/// One thread's blocks, which it moves as one batch.
#[derive(Debug)]
pub(super) struct Submitter {
    peer: Peer,
    region: Region,
    /// Differs from run to run, so that what an earlier one left at the target does not pass.
    seed: u64,
    blocks: Vec<Buffer>,
    remote_addrs: Vec<u64>,
}

#[derive(Debug)]
pub(super) struct ThreadStats {
    pub(super) location: MemoryLocation,
    pub(super) batches: u64,
    pub(super) latencies: Latencies,
    pub(super) protocols: BTreeSet<Protocol>,
}

impl Submitter {
    pub(super) fn new(peer: Peer, region: &Region, seed: u64) -> Self {
        Self {
            peer,
            region: region.clone(),
            seed,
            blocks: Vec::new(),
            remote_addrs: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, block: Buffer, remote_addr: u64) {
        self.blocks.push(block);
        self.remote_addrs.push(remote_addr);
    }

    pub(super) fn move_thread_near(&self, topology: &Topology) -> Result<()> {
        let (location, mut topology) = (self.region.location(), topology.clone());
        let pci_address = self.region.device().and_then(|gpu| gpu.pci_address());
        if let (MemoryLocation::Cuda(gpu), Some(address)) = (location, pci_address) {
            topology.place_gpu(gpu, address);
        }
        if let Some(node) = topology.node_of(location) {
            topology.pin_thread(node).context("cannot pin a thread")?;
        }
        Ok(())
    }

    /// Moves the batch at least once, and again until `duration` has passed since `started`.
    pub(super) fn repeat(
        &mut self,
        operation: Operation,
        started: Instant,
        duration: Duration,
    ) -> Result<ThreadStats> {
        let mut stats = ThreadStats {
            location: self.region.location(),
            batches: 0,
            latencies: Latencies::default(),
            protocols: BTreeSet::new(),
        };
        while stats.batches == 0 || started.elapsed() < duration {
            let submitted = Instant::now();
            self.transfer(operation, &mut stats.protocols)?;
            stats.latencies.record(submitted.elapsed());
            stats.batches += 1;
        }
        Ok(stats)
    }

    /// Gives each block a pattern of its own.
    pub(super) fn fill(&mut self) -> Result<()> {
        for (block, addr) in self.blocks.iter_mut().zip(&self.remote_addrs) {
            Pattern::new(self.seed ^ addr).fill(block)?;
        }
        Ok(())
    }

    /// Leaves the target with the only copy of the blocks.
    pub(super) fn send_and_forget(&mut self) -> Result<()> {
        self.transfer(Operation::Write, &mut BTreeSet::new())?;
        self.forget()
    }

    /// Replaces the blocks with the target's.
    pub(super) fn fetch(&mut self) -> Result<()> {
        self.forget()?;
        self.transfer(Operation::Read, &mut BTreeSet::new())
    }

    pub(super) fn check(&self) -> Result<()> {
        for (block, addr) in self.blocks.iter().zip(&self.remote_addrs) {
            ensure!(
                Pattern::new(self.seed ^ addr).is_in(block)?,
                "verification failed: the block at {addr:#x} of the target came back different"
            );
        }
        Ok(())
    }

    fn forget(&mut self) -> Result<()> {
        Ok(self
            .blocks
            .iter_mut()
            .try_for_each(|block| pattern::flood(block, 0))?)
    }

    fn transfer(&mut self, operation: Operation, protocols: &mut BTreeSet<Protocol>) -> Result<()> {
        let blocks = self.blocks.drain(..).zip(&self.remote_addrs);
        let requests = blocks.map(|(block, &addr)| Request::new(operation, block, addr));
        for outcome in self.peer.submit(requests.collect()).wait() {
            protocols.extend(outcome.protocol());
            self.blocks.push(
                outcome
                    .into_result()
                    .with_context(|| format!("a {operation} failed"))?,
            );
        }
        Ok(())
    }
}
