use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use transfer_engine::{Buffer, Operation, Peer, Protocol, Request};

use crate::{
    latency::Latencies,
    pattern::{self, Pattern},
};

/// One thread's blocks, which it moves as one batch.
#[derive(Debug)]
pub(super) struct Submitter {
    peer: Peer,
    /// Differs from run to run, so that what an earlier one left at the target does not pass.
    seed: u64,
    blocks: Vec<Buffer>,
    remote_addrs: Vec<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub(super) batches: u64,
    pub(super) latencies: Latencies,
    pub(super) protocols: BTreeSet<Protocol>,
}

impl Submitter {
    pub(super) fn new(peer: Peer, seed: u64) -> Self {
        Self {
            peer,
            seed,
            blocks: Vec::new(),
            remote_addrs: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, block: Buffer, remote_addr: u64) {
        self.blocks.push(block);
        self.remote_addrs.push(remote_addr);
    }

    /// Moves the batch at least once, and again until `duration` has passed since `started`.
    pub(super) fn repeat(
        &mut self,
        operation: Operation,
        started: Instant,
        duration: Duration,
    ) -> Result<Tally> {
        let mut tally = Tally::default();
        while tally.batches == 0 || started.elapsed() < duration {
            let submitted = Instant::now();
            self.transfer(operation, &mut tally.protocols)?;
            tally.latencies.record(submitted.elapsed());
            tally.batches += 1;
        }
        Ok(tally)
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

impl Tally {
    pub(super) fn sum(tallies: Vec<Self>) -> Self {
        let mut sum = Self::default();
        for tally in tallies {
            sum.batches += tally.batches;
            sum.latencies.merge(&tally.latencies);
            sum.protocols.extend(tally.protocols);
        }
        sum
    }
}
