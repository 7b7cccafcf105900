//! Times registering and unregistering untouched memory in each mode, on simulated devices and on
//! the host's. The arguments choose one of the two, and the number of rounds.
//!
//! ```sh
//! cargo run -p transport-rdma --features simulated --example registration
//! cargo xtask lab -- target/debug/examples/registration real 3
//! ```

use std::{
    env, fs,
    num::NonZeroUsize,
    process::ExitCode,
    time::{Duration, Instant},
};

use transport_core::{Access, Buffer, Error, Identity, Result, SegmentDescriptor, Transport};
use transport_rdma::{RdmaConfig, RdmaTransport, RegistrationMode, simulated};

const MODES: [RegistrationMode; 3] = [
    RegistrationMode::Sequential,
    RegistrationMode::Parallel,
    RegistrationMode::Automatic,
];
const MIB: usize = 1 << 20;
const ROUNDS: usize = 5;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    if let Err(error) = run().await {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

async fn run() -> Result<()> {
    let usage = || Error::Invalid("usage: registration [simulated|real [ROUNDS]]".into());
    let rounds = match env::args().nth(2) {
        Some(rounds) => rounds.parse::<NonZeroUsize>().map_err(|_| usage())?.get(),
        None => ROUNDS,
    };
    match env::args().nth(1).as_deref() {
        Some("simulated") => on_simulated_devices(rounds).await,
        Some("real") => on_real_devices(rounds).await,
        Some(_) => Err(usage()),
        None => {
            on_simulated_devices(rounds).await?;
            match on_real_devices(rounds).await {
                Err(lack @ Error::Unsupported { .. }) => println!("\nNo real devices: {lack}"),
                measured => measured?,
            }
            Ok(())
        }
    }
}

async fn on_simulated_devices(rounds: usize) -> Result<()> {
    let delay = Duration::from_millis(4);
    let bench = Bench::new(rounds, |identity, config| {
        simulated::transport(identity, config, 8, delay)
    })?;
    bench.heading(&format!("simulated devices that take {delay:?} a call"));
    for count in [1, 8] {
        bench.rows(count, 64 << 10).await?;
    }
    Ok(())
}

async fn on_real_devices(rounds: usize) -> Result<()> {
    let bench = Bench::new(rounds, RdmaTransport::new)?;
    // Our memory asks for huge pages, which fault less often. Other allocators' may have none.
    for (forbid_huge, pages) in [(true, "small pages"), (false, "huge pages where granted")] {
        rustix::thread::disable_transparent_huge_pages(forbid_huge)
            .map_err(|cause| Error::io("choose the size of pages", cause.into()))?;
        bench.heading(&format!("real devices, untouched memory in {pages}"));
        for count in [1, 64] {
            bench.rows(count, 512 * MIB / count).await?;
        }
    }
    Ok(())
}

struct Bench {
    /// One for each of [`MODES`].
    transports: Vec<RdmaTransport>,
    rounds: usize,
}

impl Bench {
    fn new(
        rounds: usize,
        start: impl Fn(Identity, RdmaConfig) -> Result<RdmaTransport>,
    ) -> Result<Self> {
        let transports = MODES.iter().map(|&mode| {
            let mut config = RdmaConfig::default();
            config.registration = mode;
            start(Identity::new("bench"), config)
        });
        let transports = transports.collect::<Result<_>>()?;
        Ok(Self { transports, rounds })
    }

    fn heading(&self, devices: &str) {
        let mut descriptor = SegmentDescriptor::new(&Identity::new("bench"));
        self.transports[0].describe(&mut descriptor);
        let (count, rounds) = (descriptor.devices.len(), self.rounds);
        println!("\nRegistration: {count} {devices}; median ms of {rounds} rounds");
        println!(
            "      call         regions  huge  sequential  parallel  automatic  speed-up  over best"
        );
    }

    /// Measures calls that have `count` regions of `len` bytes.
    async fn rows(&self, count: usize, len: usize) -> Result<()> {
        let mut times: [[Vec<Duration>; MODES.len()]; 2] = Default::default();
        let mut least_huge = usize::MAX;
        for round in 0..self.rounds {
            // Each mode takes its turn at going first.
            for mode in (round..round + MODES.len()).map(|turn| turn % MODES.len()) {
                let allocate = |_| Ok(Buffer::allocate(len, Access::ReadWrite)?.region().clone());
                let regions = (0..count).map(allocate).collect::<Result<Vec<_>>>()?;
                let transport = &self.transports[mode];
                times[0][mode].push(time(transport.register(&regions)).await?);
                least_huge = least_huge.min(bytes_in_huge_pages());
                times[1][mode].push(time(transport.unregister(&regions)).await?);
            }
        }
        let regions = format!("{count} x {}", bytesize::ByteSize(len as u64));
        let huge = (100 * least_huge / (count * len)).min(100);
        for (call, times) in ["register", "unregister"].into_iter().zip(times) {
            let [sequential, parallel, automatic] = times.map(median_millis);
            let speed_up = sequential / automatic;
            let over_best = 100.0 * (automatic / sequential.min(parallel).min(automatic) - 1.0);
            println!(
                "{call:>10}  {regions:>14}  {huge:>3}%  {sequential:>10.1}  {parallel:>8.1}  \
                 {automatic:>9.1}  {speed_up:>7.1}x  {over_best:>8.0}%"
            );
        }
        Ok(())
    }
}

async fn time(call: impl Future<Output = Result<()>>) -> Result<Duration> {
    let started = Instant::now();
    call.await.map(|()| started.elapsed())
}

fn median_millis(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e3
}

fn bytes_in_huge_pages() -> usize {
    let totals = fs::read_to_string("/proc/self/smaps_rollup").unwrap_or_default();
    let mut words = (totals.split_whitespace()).skip_while(|&word| word != "AnonHugePages:");
    words.nth(1).and_then(|kib| kib.parse().ok()).unwrap_or(0) << 10
}
