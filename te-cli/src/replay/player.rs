use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
    vec,
};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use store_client::{AsyncGetContext, Client, Error, PutOptions, Source, Stored, Token};
use tokio::task::JoinSet;
use transfer_engine::{Buffer, Protocol};

use super::{Args, contents, pool::Pool, trace::Prompt};
use crate::latency::Latencies;

/// Treats each request as an inference server does: it gets the leading run of cached blocks, and
/// puts the rest.
#[derive(Debug)]
pub(super) struct Player {
    client: Client,
    context: AsyncGetContext,
    concurrency: usize,
    pool: Pool,
    /// Keeps this run's keys apart from what a long-running store holds of earlier ones.
    run: u64,
    prompts: Mutex<vec::IntoIter<Prompt>>,
    fetching: Mutex<HashMap<Token, (Job, Instant)>>,
    progress: ProgressBar,
}

/// A request in progress.
#[derive(Debug)]
struct Job {
    ids: Prompt,
    keys: Vec<String>,
    /// One for each key, except while the store has some.
    blocks: Vec<Buffer>,
    hits: usize,
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub(super) requests: u64,
    pub(super) total_blocks: u64,
    pub(super) hit_blocks: u64,
    pub(super) read_blocks: u64,
    pub(super) written_blocks: u64,
    pub(super) refused_blocks: u64,
    pub(super) get_latencies: Latencies,
    pub(super) put_latencies: Latencies,
    pub(super) get_protocols: BTreeSet<Protocol>,
    pub(super) put_protocols: BTreeSet<Protocol>,
}

impl Player {
    pub(super) async fn new(client: Client, prompts: Vec<Prompt>, args: &Args) -> Result<Self> {
        let (engine, concurrency) = (client.engine(), args.concurrency.into());
        let longest = prompts.iter().map(Vec::len).max().unwrap_or(0);
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len} requests, {eta} left")?;
        let progress = ProgressBar::new(prompts.len() as u64).with_style(style);
        Ok(Self {
            pool: Pool::new(engine, args.gpu, args.block_size, longest, concurrency).await?,
            context: AsyncGetContext::new(&client, concurrency),
            client,
            concurrency,
            run: fastrand::u64(..),
            prompts: Mutex::new(prompts.into_iter()),
            fetching: Mutex::default(),
            progress: progress.with_finish(ProgressFinish::AndClear),
        })
    }

    pub(super) async fn play(self) -> Result<Tally> {
        let player = Arc::new(self);
        let mut workers: JoinSet<_> = (0..player.concurrency)
            .map(|_| player.clone().work())
            .collect();
        let mut sum = Tally::default();
        while let Some(tally) = workers.join_next().await {
            sum.add(tally??);
        }
        Ok(sum)
    }

    async fn work(self: Arc<Self>) -> Result<Tally> {
        let mut tally = Tally::default();
        while let Some(mut job) = self.next_job().await? {
            if job.hits > 0 {
                self.submit_get(job).await?;
                // Whichever get ends first, which may be another worker's.
                job = self.collect_get(&mut tally).await?;
            }
            self.put_the_rest(&mut job, &mut tally).await?;
            tally.requests += 1;
            tally.total_blocks += job.ids.len() as u64;
            tally.hit_blocks += job.hits as u64;
            self.pool.give_back(job.blocks);
            self.progress.inc(1);
        }
        Ok(tally)
    }

    async fn next_job(&self) -> Result<Option<Job>> {
        let Some(ids) = self.prompts.lock().next() else {
            return Ok(None);
        };
        let blocks = self.pool.take(ids.len()).await?;
        let keys: Vec<_> = ids
            .iter()
            .map(|id| format!("replay_{:016x}_{id}", self.run))
            .collect();
        let mut hits = 0;
        for exists in self.client.batch_exists(&keys).await {
            if !exists.context("an exists failed")? {
                break;
            }
            hits += 1;
        }
        Ok(Some(Job {
            ids,
            keys,
            blocks,
            hits,
        }))
    }

    async fn submit_get(&self, mut job: Job) -> Result<()> {
        let targets = job.blocks.split_off(job.blocks.len() - job.hits);
        // A block may still hold these very bytes from an earlier request.
        let targets = contents::clear(targets).await?;
        // Locked first, so that whoever collects the get finds its job.
        let (mut fetching, submitted) = (self.fetching.lock(), Instant::now());
        let token = self.context.submit(&job.keys[..job.hits], targets)?;
        fetching.insert(token, (job, submitted));
        Ok(())
    }

    async fn collect_get(&self, tally: &mut Tally) -> Result<Job> {
        let completed = self.context.wait_any(None).await?;
        let job = self.fetching.lock().remove(&completed.token);
        let (mut job, submitted) = job.context("a get finished that was never submitted")?;
        tally.get_latencies.record(submitted.elapsed());

        let (mut read, mut read_ids) = (Vec::new(), Vec::new());
        for (index, outcome) in completed.outcomes.into_iter().enumerate() {
            let id = job.ids[index];
            match outcome.result {
                Ok(found) => {
                    let (len, expected) = (found.len, outcome.buffers[0].len());
                    ensure!(
                        len == expected,
                        "the store returned {len} bytes for block {id}"
                    );
                    tally.read_blocks += 1;
                    if let Source::Transport(protocol) = found.source {
                        tally.get_protocols.insert(protocol);
                    }
                    read.extend(outcome.buffers);
                    read_ids.push(id);
                }
                // Evicted since the exists, which makes the blocks behind it useless too.
                Err(Error::NotFound) => {
                    job.hits = job.hits.min(index);
                    job.blocks.extend(outcome.buffers);
                }
                Err(error) => return Err(error).context(format!("cannot get block {id}")),
            }
        }
        job.blocks.extend(contents::check(read, read_ids).await?);
        Ok(job)
    }

    async fn put_the_rest(&self, job: &mut Job, tally: &mut Tally) -> Result<()> {
        let (ids, keys) = (&job.ids[job.hits..], &job.keys[job.hits..]);
        if ids.is_empty() {
            return Ok(());
        }
        let values = contents::fill(job.blocks.split_off(job.hits), ids.to_vec()).await?;
        let submitted = Instant::now();
        let outcomes = self
            .client
            .batch_put(keys, values, &PutOptions::default())
            .await;
        tally.put_latencies.record(submitted.elapsed());

        for (id, outcome) in ids.iter().zip(outcomes) {
            match outcome.result {
                Ok(Stored::Written { protocol, .. }) => {
                    tally.written_blocks += 1;
                    tally.put_protocols.insert(protocol);
                }
                Ok(_) => {}
                Err(Error::NoSpace) => tally.refused_blocks += 1,
                Err(error) => return Err(error).context(format!("cannot put block {id}")),
            }
            job.blocks.extend(outcome.buffers);
        }
        Ok(())
    }
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.requests += other.requests;
        self.total_blocks += other.total_blocks;
        self.hit_blocks += other.hit_blocks;
        self.read_blocks += other.read_blocks;
        self.written_blocks += other.written_blocks;
        self.refused_blocks += other.refused_blocks;
        self.get_latencies.merge(&other.get_latencies);
        self.put_latencies.merge(&other.put_latencies);
        self.get_protocols.extend(other.get_protocols);
        self.put_protocols.extend(other.put_protocols);
    }
}
