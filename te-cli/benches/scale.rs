//! What a master's index costs as it grows, measured on a real master and two real donors.
//!
//! `cargo bench -p te-cli --bench scale [-- KEYS...]`
//!
//! `KVFERRY_PROGRAM` names another build of `kvferry` to measure.

use std::ops::Range;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use store_client::{Client, PutOptions, RemoveOptions};
use te_testkit::{Port, Process, status_kib};
use tokio::runtime::Runtime;
use transfer_engine::{Access, Buffer, Engine, EngineConfig};

/// As long as SGLang's: a hash in hexadecimal, and a suffix.
const KEY_BYTES: usize = 68;
const VALUE_BYTES: usize = 64;
const DONORS: usize = 2;

const FILL_BATCH: usize = 1024;
/// The keys of a timed lookup, and of one of those that go back to back.
const BATCH: usize = 32;
const RATE_BATCH: usize = 256;
/// Enough that the roster reaches its limit for a donor that held half of them.
const REWRITTEN_KEYS: usize = 1_500_000;
const ROUND: Duration = Duration::from_secs(2);
/// Between one timed lookup and the next.
const PAUSE: Duration = Duration::from_millis(1);

type Key = [u8; KEY_BYTES];
type Ask = fn(&Caller, &[Key]) -> Result<usize>;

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
    let mut donors = [(); DONORS].map(|()| serve(&node));
    let (reader, mut writer) = (Caller::new(&port)?, Caller::new(&port)?);
    let config = store_master::Config::default();

    let (empty, empty_donor) = (resident(&master), resident(&donors[0]));
    let bytes_per_key =
        |master: &Process| (resident(master).own - empty.own) / keys as f64 - KEY_BYTES as f64;
    println!("{keys} keys");
    let watch = Watch {
        reader: &reader,
        keys: AtomicUsize::new(1),
    };
    watch.during("growth", || watch.put(&mut writer, 0..keys))?;
    println!(
        "  master's bytes beside each key: {:.0}",
        bytes_per_key(&master)
    );
    let donor = resident(&donors[0]);
    let held = (keys / DONORS) as f64;
    println!(
        "  donor's bytes for each key, with the key: {:.0}, and {:.0} shared for its {VALUE_BYTES} of value",
        (donor.own - empty_donor.own) / held,
        (donor.shared - empty_donor.shared) / held,
    );

    let mut rebuilds = Vec::new();
    for _ in 0..3 {
        master.kill();
        master = start_master();
        let listening = Instant::now();
        ensure!(
            reader.look_up(&Vec::from_iter((keys - BATCH..keys).map(key)))? == BATCH,
            "keys are lost"
        );
        rebuilds.push(listening.elapsed());
        let found = reader.objects()?;
        ensure!(found == keys, "only {found} keys are back");
    }
    println!("  rebuild: {:.2?}", quantile(&mut rebuilds, 0.5));
    println!("  master's bytes after that: {:.0}", bytes_per_key(&master));

    watch.during("idling", || rest(ROUND))?;
    for (what, ask) in [
        ("where they lie", Caller::look_up as Ask),
        ("whether they exist", Caller::count),
    ] {
        let (started, mut hits) = (Instant::now(), 0);
        while started.elapsed() < ROUND {
            hits += ask(&reader, &random_keys(RATE_BATCH, keys))?;
        }
        let rate = hits as f64 / started.elapsed().as_secs_f64();
        println!("  keys/s of one caller that asks {what}, {RATE_BATCH} to a call: {rate:.0}");
    }
    // Leases would keep those from eviction.
    watch.during("the end of those leases", || rest(config.lease + ROUND / 4))?;

    let written = keys + keys / 2;
    watch.during("eviction", || watch.put(&mut writer, keys..written))?;
    println!("  master's bytes after that: {:.0}", bytes_per_key(&master));

    watch.during("a donor's death", || {
        donors[0].kill();
        let deadline = Instant::now() + 6 * config.donor_timeout;
        while writer.objects()? > keys / DONORS {
            ensure!(Instant::now() < deadline, "its keys stay in the index");
            thread::sleep(100 * PAUSE);
        }
        Ok(())
    })?;
    // The roster notes each of these that the dead donor may hold.
    let latest = keys.max(written.saturating_sub(REWRITTEN_KEYS))..written;
    watch.during("puts of its keys", || watch.put(&mut writer, latest))?;

    watch.during("remove_all", || {
        let options = RemoveOptions::default().force(true);
        writer
            .runtime
            .block_on(writer.client.remove_all(&options))?;
        ensure!(writer.objects()? == 0, "keys are left");
        Ok(())
    })
}

/// Times lookups of random keys among those that have been put.
struct Watch<'a> {
    reader: &'a Caller,
    keys: AtomicUsize,
}

impl Watch<'_> {
    fn during(&self, label: &str, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        let (started, mut times) = (Instant::now(), Vec::new());
        thread::scope(|scope| {
            let work = scope.spawn(work);
            while times.is_empty() || !work.is_finished() {
                let (keys, asked) = (self.keys.load(Ordering::Relaxed), Instant::now());
                self.reader.look_up(&random_keys(BATCH, keys))?;
                times.push(asked.elapsed());
                thread::sleep(PAUSE);
            }
            work.join().expect("the work does not panic")
        })?;
        let [p50, p99, longest] = [0.5, 0.99, 1.0].map(|it| quantile(&mut times, it));
        println!(
            "  lookups of {BATCH} keys during {label} ({:.1?}): \
             p50 {p50:.0?}, p99 {p99:.0?}, longest {longest:.1?}",
            started.elapsed()
        );
        Ok(())
    }

    fn put(&self, writer: &mut Caller, numbers: Range<usize>) -> Result<()> {
        for first in numbers.clone().step_by(FILL_BATCH) {
            let end = numbers.end.min(first + FILL_BATCH);
            writer.put(first..end)?;
            self.keys.fetch_max(end, Ordering::Relaxed);
        }
        Ok(())
    }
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

    fn objects(&self) -> Result<usize> {
        Ok(self.runtime.block_on(self.client.usage())?.objects as usize)
    }

    /// Asks where the keys lie, and counts the hits.
    fn look_up(&self, keys: &[Key]) -> Result<usize> {
        let mut hits = 0;
        for stat in self.runtime.block_on(self.client.batch_stat(keys)) {
            match stat {
                Ok(_) => hits += 1,
                Err(store_client::Error::NotFound) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(hits)
    }

    /// Asks whether the keys exist, as a server does first, and counts the hits.
    fn count(&self, keys: &[Key]) -> Result<usize> {
        let answers = self.runtime.block_on(self.client.batch_exists(keys));
        answers.into_iter().map(|it| Ok(usize::from(it?))).sum()
    }
}

fn rest(duration: Duration) -> Result<()> {
    thread::sleep(duration);
    Ok(())
}

fn random_keys(count: usize, among: usize) -> Vec<Key> {
    (0..count).map(|_| key(fastrand::usize(..among))).collect()
}

fn key(number: usize) -> Key {
    let mut key = [b'k'; KEY_BYTES];
    key[..8].copy_from_slice(&(number as u64).to_le_bytes());
    key
}

fn serve(arguments: &str) -> Process {
    let program = std::env::var_os("KVFERRY_PROGRAM");
    let mut command = Command::new(program.unwrap_or(env!("CARGO_BIN_EXE_kvferry").into()));
    command.args(arguments.split_whitespace());
    let mut process = Process::spawn(command);
    process.wait_for_line("listening on ");
    process
}

/// A process's bytes in memory, apart from its program.
struct Resident {
    own: f64,
    /// Lent memory is among these.
    shared: f64,
}

fn resident(process: &Process) -> Resident {
    let bytes = |field| (status_kib(process.id(), field) << 10) as f64;
    Resident {
        own: bytes("RssAnon"),
        shared: bytes("RssShmem"),
    }
}

fn quantile(times: &mut [Duration], share: f64) -> Duration {
    times.sort_unstable();
    times[((times.len() - 1) as f64 * share) as usize]
}
