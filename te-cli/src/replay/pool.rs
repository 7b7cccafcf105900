use std::{mem, slice};

use anyhow::{Context, Result};
use memory_cuda::Cuda;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::spawn_blocking};
use transfer_engine::{Access, Buffer, Engine, Memory};

/// Calls wait for buffers rather than grow the pool past this, unless one alone needs more.
const MAX_BYTES: usize = 1 << 30;

/// Registered buffers of one size, as an inference server has in host memory or on a GPU.
#[derive(Debug)]
pub(super) struct BufferPool {
    piece_size: usize,
    /// Runs of buffers, by address.
    free: Mutex<Vec<Buffer>>,
    available: Semaphore,
}

impl BufferPool {
    pub(super) async fn new(
        engine: &Engine,
        gpu: Option<u32>,
        piece_size: usize,
        longest: usize,
        concurrency: usize,
    ) -> Result<Self> {
        let buffers = (longest * concurrency)
            .min(MAX_BYTES / piece_size)
            .max(longest);
        let len = buffers
            .checked_mul(piece_size)
            .context("--block-size is too large")?;
        let memory = match gpu {
            Some(gpu) => spawn_blocking(move || Cuda::load()?.allocate(gpu, len))
                .await?
                .with_context(|| format!("cannot use --gpu {gpu}"))?,
            None => Memory::allocate(len)?,
        };
        let whole = Buffer::new(memory, Access::Local);
        engine.register(slice::from_ref(whole.region())).await?;
        Ok(Self::of(whole, piece_size))
    }

    fn of(whole: Buffer, piece_size: usize) -> Self {
        Self {
            piece_size,
            available: Semaphore::new(whole.len() / piece_size),
            free: Mutex::new(vec![whole]),
        }
    }

    /// The buffers are neighbours if the pool has such a run, so that one copy can cover them.
    pub(super) async fn take(&self, count: usize) -> Result<Vec<Buffer>> {
        self.available
            .acquire_many(count.try_into()?)
            .await?
            .forget();
        let (mut free, mut buffers) = (self.free.lock(), Vec::with_capacity(count));
        while buffers.len() < count {
            let wanted = (count - buffers.len()) * self.piece_size;
            let at = free.iter().position(|run| run.len() >= wanted).unwrap_or(0);
            let run = match free[at].len() > wanted {
                true => free[at].split_to(wanted),
                false => free.remove(at),
            };
            buffers.extend(run.into_chunks(self.piece_size));
        }
        Ok(buffers)
    }

    pub(super) fn give_back(&self, buffers: Vec<Buffer>) {
        let count = buffers.len();
        let runs = join_neighbours(buffers, usize::MAX);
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
    async fn a_call_gets_one_run_if_there_is_one_and_else_the_scraps() {
        let whole = Buffer::allocate(6, Access::Local).unwrap();
        let (base, pool) = (whole.addr(), BufferPool::of(whole, 1));
        let places = |buffers: &[Buffer]| Vec::from_iter(buffers.iter().map(|it| it.addr() - base));
        let first = pool.take(1).await.unwrap();
        let second = pool.take(2).await.unwrap();
        pool.give_back(first);

        let run = pool.take(2).await.unwrap();
        assert_eq!(places(&run), [3, 4]);
        let scraps = pool.take(2).await.unwrap();
        assert_eq!(places(&scraps), [0, 5]);

        for buffers in [scraps, run, second] {
            pool.give_back(buffers);
        }
        let runs = join_neighbours(pool.take(6).await.unwrap(), 4);
        assert_eq!(Vec::from_iter(runs.iter().map(Buffer::len)), [4, 2]);
    }
}
