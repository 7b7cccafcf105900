use std::{mem, slice};

use anyhow::{Context, Result};
use memory_cuda::Cuda;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::spawn_blocking};
use transfer_engine::{Access, Buffer, Engine, Memory};

/// Requests wait for blocks rather than grow the pool past this, unless one alone needs more.
const MAX_BYTES: usize = 1 << 30;

/// Registered blocks, as an inference server has in host memory or on a GPU.
#[derive(Debug)]
pub(super) struct Pool {
    block_size: usize,
    /// Runs of blocks, by address.
    free: Mutex<Vec<Buffer>>,
    available: Semaphore,
}

impl Pool {
    pub(super) async fn new(
        engine: &Engine,
        gpu: Option<u32>,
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
        let memory = match gpu {
            Some(gpu) => spawn_blocking(move || Cuda::load()?.allocate(gpu, len))
                .await?
                .with_context(|| format!("cannot use --gpu {gpu}"))?,
            None => Memory::allocate(len)?,
        };
        let whole = Buffer::new(memory, Access::Local);
        engine.register(slice::from_ref(whole.region())).await?;
        Ok(Self::of(whole, block_size))
    }

    fn of(whole: Buffer, block_size: usize) -> Self {
        Self {
            block_size,
            available: Semaphore::new(whole.len() / block_size),
            free: Mutex::new(vec![whole]),
        }
    }

    /// The blocks are neighbours if the pool has such a run, so that one copy can cover them.
    pub(super) async fn take(&self, count: usize) -> Result<Vec<Buffer>> {
        self.available
            .acquire_many(count.try_into()?)
            .await?
            .forget();
        let (mut free, mut blocks) = (self.free.lock(), Vec::with_capacity(count));
        while blocks.len() < count {
            let wanted = (count - blocks.len()) * self.block_size;
            let at = free.iter().position(|run| run.len() >= wanted).unwrap_or(0);
            let run = match free[at].len() > wanted {
                true => free[at].split_to(wanted),
                false => free.remove(at),
            };
            blocks.extend(run.into_chunks(self.block_size));
        }
        Ok(blocks)
    }

    pub(super) fn give_back(&self, blocks: Vec<Buffer>) {
        let count = blocks.len();
        let runs = join_neighbours(blocks, usize::MAX);
        let mut free = self.free.lock();
        free.extend(runs);
        free.sort_by_key(Buffer::addr);
        *free = join_neighbours(mem::take(&mut free), usize::MAX);
        self.available.add_permits(count);
    }
}

/// Joins each piece to the one before if it follows that in memory, up to `longest` bytes.
pub(super) fn join_neighbours(pieces: Vec<Buffer>, longest: usize) -> Vec<Buffer> {
    let mut runs = Vec::<Buffer>::new();
    for piece in pieces {
        let apart = match runs.last_mut() {
            Some(run) if run.len() + piece.len() <= longest => run.join(piece).err(),
            _ => Some(piece),
        };
        runs.extend(apart);
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_request_gets_one_run_if_there_is_one_and_else_the_scraps() {
        let whole = Buffer::allocate(6, Access::Local).unwrap();
        let (base, pool) = (whole.addr(), Pool::of(whole, 1));
        let places = |blocks: &[Buffer]| Vec::from_iter(blocks.iter().map(|it| it.addr() - base));
        let first = pool.take(1).await.unwrap();
        let second = pool.take(2).await.unwrap();
        pool.give_back(first);

        let run = pool.take(2).await.unwrap();
        assert_eq!(places(&run), [3, 4]);
        let scraps = pool.take(2).await.unwrap();
        assert_eq!(places(&scraps), [0, 5]);

        for blocks in [scraps, run, second] {
            pool.give_back(blocks);
        }
        let runs = join_neighbours(pool.take(6).await.unwrap(), 4);
        assert_eq!(Vec::from_iter(runs.iter().map(Buffer::len)), [4, 2]);
    }
}
