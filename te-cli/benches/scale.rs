//! What a master's index costs as it grows, measured on a real master and two real donors.
//!
//! `cargo bench -p te-cli --bench scale [-- KEYS...]`

use std::ops::Range;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use store_client::{Client, PutOptions};
use te_testkit::{Port, Process};
use tokio::runtime::Runtime;
use transfer_engine::{Access, Buffer, Engine, EngineConfig};

/// As long as SGLang's: a hash in hexadecimal, and a suffix.
const KEY_BYTES: usize = 68;
const VALUE_BYTES: usize = 64;
const DONORS: usize = 2;

const FILL_BATCH: usize = 4096;
/// The keys of a lookup or an evicting put.
const BATCH: usize = 32;
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_secs(2);
/// Between one timed lookup and the next, and one evicting put and the next.
const PAUSE: Duration = Duration::from_millis(1);

fn main() -> Result<()> {
    let sizes = std::env::args().skip(1).filter(|it| it != "--bench");
    let mut sizes: Vec<usize> = sizes.map(|it| it.parse()).collect::<Result<_, _>>()?;
    if sizes.is_empty() {
        sizes = vec![1_000_000, 10_000_000];
    }
    sizes.into_iter().try_for_each(measure)
}

fn measure(keys: usize) -> Result<()> {
    let port = Port::reserve();
    let start_master = || serve(&format!("master --port {}", port.number()));
    let mut master = start_master();
    let (address, share) = (port.address(), keys * VALUE_BYTES / DONORS);
    let node = format!("node --master {address} --capacity {share}");
    let _donors = [(); DONORS].map(|()| serve(&node));
    let (reader, mut writer) = (Caller::new(&port)?, Caller::new(&port)?);

    let empty = resident_bytes(&master)?;
    let bytes_per_key = |master: &Process| -> Result<f64> {
        Ok((resident_bytes(master)? - empty) as f64 / keys as f64 - KEY_BYTES as f64)
    };
    for first in (0..keys).step_by(FILL_BATCH) {
        writer.put(first..keys.min(first + FILL_BATCH))?;
    }
    println!("{keys} keys");
    println!("  bytes beside each key: {:.0}", bytes_per_key(&master)?);

    let mut rebuilds = Vec::new();
    for _ in 0..3 {
        master.kill();
        master = start_master();
        let listening = Instant::now();
        ensure!(reader.look_up(keys - BATCH..keys) == BATCH, "keys are lost");
        rebuilds.push(listening.elapsed());
        let found = reader.runtime.block_on(reader.client.usage())?.objects;
        ensure!(found == keys as u64, "only {found} keys are back");
    }
    println!("  rebuild: {:.2?}", quantile(&mut rebuilds, 0.5));
    println!("  bytes after that: {:.0}", bytes_per_key(&master)?);

    let (started, mut hits) = (Instant::now(), 0);
    while started.elapsed() < ROUND {
        hits += reader.look_up((0..8 * BATCH).map(|_| fastrand::usize(..keys)));
    }
    let rate = hits as f64 / started.elapsed().as_secs_f64();
    println!("  lookups of one caller: {rate:.0} keys/s");
    // Leases would keep those from eviction.
    thread::sleep(store_master::Config::default().lease);

    compare_latencies(&reader, &mut writer, keys)?;
    println!("  bytes after that: {:.0}", bytes_per_key(&master)?);
    Ok(())
}

/// Times lookups in rounds that alternate between an idle master and one that is evicting.
fn compare_latencies(reader: &Caller, writer: &mut Caller, keys: usize) -> Result<()> {
    let time_lookups = |times: &mut Vec<Duration>| {
        let started = Instant::now();
        while started.elapsed() < ROUND {
            let asked = Instant::now();
            reader.look_up((0..BATCH).map(|_| fastrand::usize(..keys)));
            times.push(asked.elapsed());
            thread::sleep(PAUSE);
        }
    };
    let (mut idle, mut evicting, mut next) = (Vec::new(), Vec::new(), keys);
    for _ in 0..ROUNDS {
        time_lookups(&mut idle);
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                time_lookups(&mut evicting);
                is_over.store(true, Ordering::Relaxed);
            });
            while !is_over.load(Ordering::Relaxed) {
                writer.put(next..next + BATCH)?;
                next += BATCH;
                thread::sleep(PAUSE);
            }
            anyhow::Ok(())
        })?;
    }
    let evictions = reader.runtime.block_on(reader.client.usage())?.evictions;
    let rate = evictions as f64 / (ROUND.as_secs_f64() * ROUNDS as f64);
    for (label, share) in [("p50", 0.5), ("p99", 0.99)] {
        let (idle, evicting) = (quantile(&mut idle, share), quantile(&mut evicting, share));
        let ratio = evicting.div_duration_f64(idle);
        println!(
            "  {label} of a lookup of {BATCH} keys: {idle:.0?} idle, \
             {evicting:.0?} at {rate:.0} evictions/s ({ratio:.2}x)"
        );
    }
    Ok(())
}

/// A client with a thread of its own, as another process would be.
struct Caller {
    client: Client,
    values: Vec<Buffer>,
    runtime: Runtime,
}

impl Caller {
    fn new(master: &Port) -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build()?;
        let mut config = store_client::Config::default();
        config.timeout = Duration::from_secs(60);
        let engine = runtime.block_on(Engine::start(EngineConfig::default()))?;
        let pool = runtime.block_on(engine.allocate(FILL_BATCH * VALUE_BYTES, Access::Local))?;
        let master = master.address().to_string();
        Ok(Self {
            client: runtime.block_on(Client::connect(engine, &master, config))?,
            values: pool.into_chunks(VALUE_BYTES).collect(),
            runtime,
        })
    }

    fn put(&mut self, numbers: Range<usize>) -> Result<()> {
        let keys: Vec<_> = numbers.map(key).collect();
        let values = self.values.split_off(self.values.len() - keys.len());
        let options = PutOptions::default();
        let put = self.client.batch_put(&keys, values, &options);
        for outcome in self.runtime.block_on(put) {
            outcome.result?;
            self.values.extend(outcome.buffers);
        }
        Ok(())
    }

    /// Asks where the keys lie, and counts the hits.
    fn look_up(&self, numbers: impl Iterator<Item = usize>) -> usize {
        let keys: Vec<_> = numbers.map(key).collect();
        let stats = self.runtime.block_on(self.client.batch_stat(&keys));
        stats.iter().flatten().count()
    }
}

fn key(number: usize) -> [u8; KEY_BYTES] {
    let mut key = [b'k'; KEY_BYTES];
    key[..8].copy_from_slice(&(number as u64).to_le_bytes());
    key
}

fn serve(arguments: &str) -> Process {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvferry"));
    command.args(arguments.split_whitespace());
    let mut process = Process::spawn(command);
    process.wait_for_line("listening on ");
    process
}

fn resident_bytes(process: &Process) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id()))?;
    let line = status.lines().find_map(|it| it.strip_prefix("VmRSS:"));
    let kib = line.context("no VmRSS")?.trim_end_matches("kB").trim();
    Ok(kib.parse::<u64>()? << 10)
}

fn quantile(times: &mut [Duration], share: f64) -> Duration {
    times.sort_unstable();
    times[(times.len() as f64 * share) as usize]
}
