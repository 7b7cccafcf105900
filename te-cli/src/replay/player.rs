use std::{collections::BTreeSet, ops::Range, sync::Arc, time::Instant, vec};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use store_client::{Client, Error, PutOptions, Source, Stored};
use tokio::task::JoinSet;
use transfer_engine::Protocol;

use super::{
    args::Args,
    calls::{Calls, KeyLayout, Piece},
    contents,
    pool::BufferPool,
    trace::Prompt,
};
use crate::latency::Latencies;

/// Treats each request as an inference server does: it loads the leading run of cached blocks, and
/// saves the rest. The ranks take each step in turn.
#[derive(Debug)]
pub(super) struct Player {
    /// One for each rank, all on one engine.
    clients: Vec<Client>,
    layout: KeyLayout,
    concurrency: usize,
    pool: BufferPool,
    prompts: Mutex<vec::IntoIter<Prompt>>,
    progress: ProgressBar,
}

#[derive(Debug, Default)]
pub(super) struct ReplayStats {
    pub(super) requests: u64,
    pub(super) total_blocks: u64,
    pub(super) hit_blocks: u64,
    pub(super) read_bytes: u64,
    pub(super) written_bytes: u64,
    pub(super) refused_bytes: u64,
    pub(super) get_latencies: Latencies,
    pub(super) put_latencies: Latencies,
    pub(super) get_protocols: BTreeSet<Protocol>,
    pub(super) put_protocols: BTreeSet<Protocol>,
}

impl Player {
    pub(super) async fn new(
        clients: Vec<Client>,
        layout: KeyLayout,
        prompts: Vec<Prompt>,
        args: &Args,
    ) -> Result<Self> {
        let (engine, concurrency) = (clients[0].engine(), args.concurrency.into());
        let longest = prompts.iter().map(Vec::len).max().unwrap_or(0) * layout.pieces_per_rank();
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len} requests, {eta} left")?;
        let progress = ProgressBar::new(prompts.len() as u64).with_style(style);
        Ok(Self {
            pool: BufferPool::new(engine, args.gpu, layout.piece_size, longest, concurrency)
                .await?,
            clients,
            layout,
            concurrency,
            prompts: Mutex::new(prompts.into_iter()),
            progress: progress.with_finish(ProgressFinish::AndClear),
        })
    }

    pub(super) async fn play(self) -> Result<ReplayStats> {
        let player = Arc::new(self);
        let mut workers: JoinSet<_> = (0..player.concurrency)
            .map(|_| player.clone().work())
            .collect();
        let mut sum = ReplayStats::default();
        while let Some(stats) = workers.join_next().await {
            sum.add(stats??);
        }
        Ok(sum)
    }

    async fn work(self: Arc<Self>) -> Result<ReplayStats> {
        let mut stats = ReplayStats::default();
        while let Some(prompt) = self.next_prompt() {
            let cached = &prompt[..self.look_up(&prompt).await?];
            let mut hits = cached.len();
            for rank in 0..self.layout.ranks {
                hits = hits.min(self.load(rank, cached, &mut stats).await?);
            }
            for computed in prompt[hits..].chunks(self.layout.calls.save_batch()) {
                for rank in 0..self.layout.ranks {
                    self.save(rank, computed, &mut stats).await?;
                }
            }
            stats.requests += 1;
            stats.total_blocks += prompt.len() as u64;
            stats.hit_blocks += hits as u64;
            self.progress.inc(1);
        }
        Ok(stats)
    }

    fn next_prompt(&self) -> Option<Prompt> {
        self.prompts.lock().next()
    }

    /// How many leading blocks every rank has.
    async fn look_up(&self, prompt: &[u64]) -> Result<usize> {
        if self.layout.calls != Calls::Sglang {
            return self.leading_run(0..self.layout.ranks, prompt).await;
        }
        let mut shortest = prompt.len();
        for rank in 0..self.layout.ranks {
            shortest = shortest.min(self.leading_run(rank..rank + 1, prompt).await?);
        }
        Ok(shortest)
    }

    /// The first of `ranks` asks for all of them, and stops at the first batch with a miss.
    async fn leading_run(&self, ranks: Range<usize>, prompt: &[u64]) -> Result<usize> {
        let mut run = 0;
        for batch in prompt.chunks(self.layout.calls.read_batch()) {
            let pieces = self.layout.pieces(batch, ranks.clone());
            let found = self.exist(ranks.start, &pieces).await?;
            if let Some(miss) = found.iter().position(|found| !found) {
                return Ok(run + miss / (pieces.len() / batch.len()));
            }
            run += batch.len();
        }
        Ok(run)
    }

    /// Returns how many leading blocks came. One that was evicted since the look-up makes those
    /// behind it useless too.
    async fn load(&self, rank: usize, blocks: &[u64], stats: &mut ReplayStats) -> Result<usize> {
        let mut order = blocks.to_vec();
        if self.layout.calls == Calls::Vllm && !order.is_empty() {
            order.rotate_left(rank % blocks.len());
        }
        let mut gone = BTreeSet::new();
        for batch in order.chunks(self.layout.calls.read_batch()) {
            let pieces = self.layout.pieces(batch, rank..rank + 1);
            gone.extend(self.get(rank, pieces, stats).await?);
        }
        Ok(blocks.iter().take_while(|it| !gone.contains(it)).count())
    }

    async fn save(&self, rank: usize, blocks: &[u64], stats: &mut ReplayStats) -> Result<()> {
        let mut pieces = self.layout.pieces(blocks, rank..rank + 1);
        if self.layout.calls != Calls::Plain {
            let mut found = self.exist(rank, &pieces).await?.into_iter();
            pieces.retain(|_| found.next() == Some(false));
        }
        match pieces.is_empty() {
            true => Ok(()),
            false => self.put(rank, pieces, stats).await,
        }
    }

    async fn exist(&self, rank: usize, pieces: &[Piece]) -> Result<Vec<bool>> {
        let keys = self.layout.keys(pieces);
        let found = self.clients[rank].batch_exists(&keys).await;
        let found: Result<_, _> = found.into_iter().collect();
        found.context("an exists failed")
    }

    /// Checks the bytes that came, and returns the blocks of the pieces that were not found.
    async fn get(
        &self,
        rank: usize,
        pieces: Vec<Piece>,
        stats: &mut ReplayStats,
    ) -> Result<Vec<u64>> {
        // A buffer may still hold these very bytes from an earlier request.
        let targets = contents::clear(self.pool.take(pieces.len()).await?).await?;
        let keys = self.layout.keys(&pieces);
        let submitted = Instant::now();
        let outcomes = self.clients[rank].batch_get(&keys, targets).await;
        stats.get_latencies.record(submitted.elapsed());

        let (mut read, mut read_pieces) = (Vec::new(), Vec::new());
        let (mut buffers, mut gone) = (Vec::new(), Vec::new());
        for (piece, outcome) in pieces.into_iter().zip(outcomes) {
            let block = piece.block;
            match outcome.result {
                Ok(found) => {
                    let len = found.len;
                    ensure!(
                        len == self.layout.piece_size,
                        "the store returned {len} bytes for block {block}"
                    );
                    stats.read_bytes += len as u64;
                    if let Source::Transport(protocol) = found.source {
                        stats.get_protocols.insert(protocol);
                    }
                    read.extend(outcome.buffers);
                    read_pieces.push(piece);
                }
                Err(Error::NotFound) => {
                    buffers.extend(outcome.buffers);
                    gone.push(block);
                }
                Err(error) => return Err(error).context(format!("cannot get block {block}")),
            }
        }
        buffers.extend(contents::check(read, read_pieces).await?);
        self.pool.give_back(buffers);
        Ok(gone)
    }

    async fn put(&self, rank: usize, pieces: Vec<Piece>, stats: &mut ReplayStats) -> Result<()> {
        let values = contents::fill(self.pool.take(pieces.len()).await?, pieces.clone()).await?;
        let (keys, options) = (self.layout.keys(&pieces), PutOptions::default());
        let submitted = Instant::now();
        let outcomes = self.clients[rank].batch_put(&keys, values, &options).await;
        stats.put_latencies.record(submitted.elapsed());

        let mut buffers = Vec::with_capacity(pieces.len());
        for (Piece { block, .. }, outcome) in pieces.into_iter().zip(outcomes) {
            match outcome.result {
                Ok(Stored::Written { protocol, .. }) => {
                    stats.written_bytes += self.layout.piece_size as u64;
                    stats.put_protocols.insert(protocol);
                }
                Ok(_) => {}
                Err(Error::NoSpace | Error::OverQuota) => {
                    stats.refused_bytes += self.layout.piece_size as u64
                }
                Err(error) => return Err(error).context(format!("cannot put block {block}")),
            }
            buffers.extend(outcome.buffers);
        }
        self.pool.give_back(buffers);
        Ok(())
    }
}

impl ReplayStats {
    fn add(&mut self, other: Self) {
        self.requests += other.requests;
        self.total_blocks += other.total_blocks;
        self.hit_blocks += other.hit_blocks;
        self.read_bytes += other.read_bytes;
        self.written_bytes += other.written_bytes;
        self.refused_bytes += other.refused_bytes;
        self.get_latencies.merge(&other.get_latencies);
        self.put_latencies.merge(&other.put_latencies);
        self.get_protocols.extend(other.get_protocols);
        self.put_protocols.extend(other.put_protocols);
    }
}
