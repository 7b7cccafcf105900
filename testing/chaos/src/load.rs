//! A writer or a reader: a process with one client, and several lanes of calls on it.

use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use futures::future::try_join_all;
use store_client::transfer_engine::{Access, Buffer, Engine, EngineConfig, Protocol};
use store_client::{Buffers, Client, Config, Error, PutOptions, RemoveOptions, Source, Stored};
use tokio::time::sleep;

use crate::board::{Board, Counter};
use crate::cluster::{PROTOCOLS, WRITERS};
use crate::history::History;
use crate::member::{FINDING, READY};
use crate::value::{self, KEYS};

pub(crate) const LANES: usize = 2;
/// The lanes of the writers, which share the keys among them.
const OWNERS: usize = WRITERS * LANES;
const LONGEST_BATCH: usize = 8;
/// A call may wait for the master, for room and for a donor, each for the default of 10 s.
const HANG: Duration = Duration::from_secs(30);
/// Calls fail at once in a long outage.
const ERROR_PAUSE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub(crate) struct Args {
    board: PathBuf,
    master: String,
    /// The first clients write, and the others read
    client: usize,
    seed: u64,
    /// The donors' names
    donors: Vec<String>,
}

#[tokio::main(worker_threads = 2)]
pub(crate) async fn run(args: Args) -> Result<()> {
    let board = Board::open(&args.board)?;
    let mut config = EngineConfig::default();
    config.protocols = PROTOCOLS[args.client].parse()?;
    let engine = Engine::start(config).await?;
    let mut config = Config::default();
    config.hot_cache_bytes = 1 << 20;
    let client = loop {
        match Client::connect(engine.clone(), &args.master, config.clone()).await {
            Err(Error::MasterUnreachable { .. }) => sleep(ERROR_PAUSE).await,
            connected => break connected?,
        }
    };

    let (mut seeds, mut lanes) = (Rng::with_seed(args.seed), Vec::new());
    for (index, progress) in board.lanes[args.client].iter().enumerate() {
        let pool = engine.allocate(LONGEST_BATCH * value::LONGEST + 1, Access::Local);
        let mut pool = pool.await?;
        // Touched now, so that its later use does not pass for growth.
        bytes_of(&mut pool).fill(1);
        let lane = Lane {
            client: &client,
            board,
            donors: &args.donors,
            number: args.client * LANES + index,
            progress,
            rng: seeds.fork(),
            pool,
            evictions_seen: 0,
            failures: 0,
        };
        lanes.push(lane.run());
    }
    println!("{READY}{}", engine.address());
    try_join_all(lanes).await.context(FINDING).map(drop)
}

struct Lane<'a> {
    client: &'a Client,
    board: &'a Board,
    donors: &'a [String],
    number: usize,
    progress: &'a Counter,
    rng: Rng,
    pool: Buffer,
    evictions_seen: u64,
    failures: u64,
}

impl Lane<'_> {
    async fn run(mut self) -> Result<()> {
        let is_writer = self.number < OWNERS;
        loop {
            let keys = match is_writer {
                true => self.pick(self.number..self.number + 1),
                false => self.pick(0..OWNERS),
            };
            let failures = self.failures;
            match self.rng.u8(..10) {
                _ if !is_writer => self.get(&keys).await?,
                0..4 => self.put(&keys, false).await?,
                4..8 => self.put(&keys, true).await?,
                8 => self.remove(&keys).await?,
                _ => self.get(&keys).await?,
            }
            if self.number == 0 {
                self.note_usage().await?;
            }
            if self.number == 1 && self.board.sweeps.get() < self.board.sweeps_due.get() {
                self.remove_all().await?;
            }
            if self.failures > failures {
                sleep(ERROR_PAUSE).await;
            }
        }
    }

    /// Distinct keys of the lanes `owners`. Each lane's first are hot, so that gets race with puts.
    fn pick(&mut self, owners: Range<usize>) -> Vec<usize> {
        const SHARE: usize = KEYS / OWNERS;
        let count = self.rng.usize(1..=LONGEST_BATCH);
        let key = |_| {
            let reach = self.rng.usize(1..=SHARE);
            self.rng.usize(owners.clone()) * SHARE + self.rng.usize(..reach)
        };
        let mut keys: Vec<_> = (0..count).map(key).collect();
        keys.sort_unstable();
        keys.dedup();
        keys
    }

    async fn put(&mut self, keys: &[usize], replace: bool) -> Result<()> {
        let board = self.board;
        let versions: Vec<_> = keys.iter().map(|&it| board.keys[it].begin()).collect();
        let mut values = Vec::new();
        for (&key, &version) in keys.iter().zip(&versions) {
            let mut buffer = self.pool.split_to(value::len(key, version));
            value::write(key, version, bytes_of(&mut buffer));
            values.push(self.cut(buffer));
        }
        let replicas = self.rng.u32(1..=3);
        let options = PutOptions::default().replicas(replicas);
        let (names, options) = (names(keys), options.replace(replace));
        if keys.iter().copied().any(value::is_long) {
            board.long_puts[self.number / LANES].add(1);
        }
        let call = self.client.batch_put(&names, values, &options);
        let outcomes = self.watch("put", call).await?;

        let (mut written, mut lent) = (Vec::new(), Vec::new());
        for ((&key, version), outcome) in keys.iter().zip(versions).zip(outcomes) {
            match outcome.result {
                Ok(Stored::Written { protocol, .. }) => {
                    board.keys[key].acknowledge(version);
                    [&board.puts, &board.upserts][usize::from(replace)].add(1);
                    board.local_puts.add((protocol == Protocol::Local).into());
                    board.tcp_puts.add((protocol == Protocol::Tcp).into());
                    self.progress.add(1);
                    written.push((key, version));
                }
                Ok(Stored::Duplicate | Stored::Evicted) if !replace => {}
                Ok(other) => bail!("a put of key {key} ended as {other:?}"),
                Err(error) => self.tolerate(error)?,
            }
            lent.extend(outcome.buffers);
        }
        self.take_back(lent)?;
        if replicas == 1 {
            self.credit_donors(&written).await?;
        }
        Ok(())
    }

    async fn remove(&mut self, keys: &[usize]) -> Result<()> {
        let board = self.board;
        let histories = keys.iter().map(|&key| &board.keys[key]);
        let changes: Vec<_> = histories.map(|it| (it, it.begin())).collect();
        let (names, options) = (names(keys), RemoveOptions::default().force(self.rng.bool()));
        let call = self.client.batch_remove(&names, &options);
        let results = self.watch("remove", call).await?;
        for ((history, change), result) in changes.into_iter().zip(results) {
            match result {
                Ok(()) | Err(Error::NotFound) => history.acknowledge(change),
                Err(Error::Leased) => {}
                Err(ref error) => self.tolerate(error.clone())?,
            }
            self.board.removes.add(result.is_ok().into());
        }
        Ok(())
    }

    async fn remove_all(&mut self) -> Result<()> {
        let board = self.board;
        let changes = board.keys.each_ref().map(History::begin_sweep);
        let options = RemoveOptions::default().force(true);
        let call = self.client.remove_all(&options);
        if let Err(error) = self.watch("remove_all", call).await? {
            return self.tolerate(error);
        }
        for (history, change) in board.keys.iter().zip(changes) {
            history.acknowledge_sweep(change);
        }
        board.sweeps.add(1);
        Ok(())
    }

    async fn get(&mut self, keys: &[usize]) -> Result<()> {
        let board = self.board;
        let mut targets = Vec::new();
        for &key in keys {
            let mut buffer = self.pool.split_to(value::room(key));
            // What an earlier get left here must not stand in for bytes that never came.
            bytes_of(&mut buffer).fill(0);
            targets.push(self.cut(buffer));
        }
        let floors: Vec<_> = keys.iter().map(|&key| board.keys[key].floor()).collect();
        let kills = board.kills.each_ref().map(Counter::get);
        let (names, pause) = (names(keys), Duration::from_millis(self.rng.u64(..4)));
        let call = async {
            let state = self.client.batch_get_submit(&names, targets).await;
            sleep(pause).await;
            self.client.batch_get_complete(state).await
        };
        let outcomes = self.watch("get", call).await?;

        let mut lent = Vec::new();
        for ((&key, floor), outcome) in keys.iter().zip(floors).zip(outcomes) {
            let mut target = join(outcome.buffers)?;
            match outcome.result {
                Ok(found) => {
                    let version = value::identify(key, &bytes_of(&mut target)[..found.len])
                        .and_then(|version| board.keys[key].admit(floor, version).map(|()| version))
                        .with_context(|| {
                            format!("wrong bytes for key {key} by {}", found.source)
                        })?;
                    if let Source::Transport(_) = found.source
                        && let Some(donor) = board.sole_copies[key].killed_holder(version, &kills)
                        // Or it has handed the value over before its death.
                        && self.holders(&[key]).await? == [Some(donor)]
                    {
                        board.hits_after_kills.add(1);
                    }
                    board.hits.add(1);
                    board.bytes_checked.add(found.len as u64);
                    self.progress.add(1);
                }
                Err(Error::NotFound) => board.misses.add(1),
                Err(error) => self.tolerate(error)?,
            }
            lent.push(target);
        }
        self.take_back(lent)
    }

    /// A donor shows that it works by holding values that were just written, each as its only copy.
    async fn credit_donors(&self, written: &[(usize, u64)]) -> Result<()> {
        let board = self.board;
        let keys: Vec<_> = written.iter().map(|&(key, _)| key).collect();
        for (&(key, version), holder) in written.iter().zip(self.holders(&keys).await?) {
            if let Some(donor) = holder {
                board.donors[donor].add(1);
                board.sole_copies[key].note(version, donor, board.kills[donor].get());
            }
        }
        Ok(())
    }

    /// For each key, a donor that has its value now.
    async fn holders(&self, keys: &[usize]) -> Result<Vec<Option<usize>>> {
        let stats = self
            .watch("stat", self.client.batch_stat(&names(keys)))
            .await?;
        let donor = |segment: String| {
            let donor = self.donors.iter().position(|name| *name == segment);
            donor.with_context(|| format!("{segment} is no donor"))
        };
        let segments = stats.into_iter().map(|stat| stat.ok()?.segments.pop());
        segments.map(|it| it.map(donor).transpose()).collect()
    }

    /// Each master counts from zero, so this misses some evictions.
    async fn note_usage(&mut self) -> Result<()> {
        if let Ok(usage) = self.watch("usage", self.client.usage()).await? {
            let new = usage.evictions.saturating_sub(self.evictions_seen);
            self.board.evictions.add(new);
            self.evictions_seen = usage.evictions;
            let percent = 100 * usage.disk_used_bytes / usage.disk_capacity_bytes.max(1);
            self.board.fullest_disks_percent.raise_to(percent);
        }
        Ok(())
    }

    /// Fails if `call` hangs. Time is counted in short steps, so that a freeze counts as one.
    async fn watch<T>(&self, name: &str, call: impl Future<Output = T>) -> Result<T> {
        const STEP: Duration = Duration::from_millis(100);
        let watchdog = async {
            let mut waited = Duration::ZERO;
            while waited < HANG {
                let start = Instant::now();
                sleep(STEP).await;
                waited += start.elapsed().min(2 * STEP);
                (self.board.longest_call_millis).raise_to(waited.as_millis() as u64);
            }
        };
        tokio::select! {
            result = call => Ok(result),
            () = watchdog => bail!("a {name} hangs: no result after {HANG:?}"),
        }
    }

    /// Counts an error that a fault can explain, and fails on any other.
    fn tolerate(&mut self, error: Error) -> Result<()> {
        self.failures += 1;
        self.board.failures.add(1);
        let is_explained = matches!(
            error,
            Error::MasterUnreachable { .. }
                | Error::TimedOut { .. }
                | Error::Transfer(_)
                | Error::Lapsed
                | Error::NoSpace
                | Error::Unconfirmed
        );
        ensure!(is_explained, "no fault explains this error: {error}");
        Ok(())
    }

    /// Gets and puts cut one value at different places.
    fn cut(&mut self, mut buffer: Buffer) -> Buffers {
        match self.rng.bool() {
            true => [buffer.split_to(self.rng.usize(1..buffer.len())), buffer].into(),
            false => buffer.into(),
        }
    }

    fn take_back(&mut self, mut lent: Vec<Buffer>) -> Result<()> {
        lent.push(self.pool.split_to(self.pool.len()));
        self.pool = join(lent)?;
        Ok(())
    }
}

fn join(pieces: impl IntoIterator<Item = Buffer>) -> Result<Buffer> {
    let mut pieces = pieces.into_iter();
    let mut whole = pieces.next().context("a call kept its buffers")?;
    for piece in pieces {
        ensure!(whole.join(piece).is_ok(), "a call mixed up its buffers");
    }
    Ok(whole)
}

fn bytes_of(buffer: &mut Buffer) -> &mut [u8] {
    buffer.bytes_mut().expect("the pool is local host memory")
}

fn names(keys: &[usize]) -> Vec<String> {
    keys.iter().copied().map(value::name).collect()
}
