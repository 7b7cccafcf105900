use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use transfer_engine::{Access, Buffer, Engine};

/// Requests wait for blocks rather than grow the pool past this, unless one alone needs more.
const MAX_BYTES: usize = 1 << 30;

/// Registered blocks, as an inference server's host pool has.
#[derive(Debug)]
pub(super) struct Pool {
    free: Mutex<Vec<Buffer>>,
    available: Semaphore,
}

impl Pool {
    pub(super) async fn new(
        engine: &Engine,
        block_size: usize,
        longest: usize,
        concurrency: usize,
    ) -> Result<Self> {
        let blocks = (longest * concurrency)
            .min(MAX_BYTES / block_size)
            .max(longest);
        let len = blocks
            .checked_mul(block_size)
            .context("--block-size is too large")?;
        let memory = engine.allocate(len, Access::Local).await?;
        Ok(Self {
            free: Mutex::new(memory.into_chunks(block_size).collect()),
            available: Semaphore::new(blocks),
        })
    }

    pub(super) async fn take(&self, count: usize) -> Result<Vec<Buffer>> {
        self.available
            .acquire_many(count.try_into()?)
            .await?
            .forget();
        let mut free = self.free.lock();
        let rest = free.len() - count;
        Ok(free.split_off(rest))
    }

    pub(super) fn give_back(&self, blocks: Vec<Buffer>) {
        let count = blocks.len();
        self.free.lock().extend(blocks);
        self.available.add_permits(count);
    }
}
