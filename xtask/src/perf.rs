//! `cargo xtask perf`: the figures of the engine, the store and registration, from a release build.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::cargo::{self, Program};
use crate::command::CommandExt;
use crate::lab::{self, Lab};
use crate::packages::{self, Installer};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

const ENGINE_BLOCK_SIZES: [u64; 3] = [4 * KIB, 64 * KIB, MIB];

/// Block size, concurrency, and a limit on the requests that keeps large blocks to a few gigabytes.
const REPLAYS: [(u64, u32, Option<u32>); 4] = [
    (4 * KIB, 1, None),
    (4 * KIB, 16, None),
    (64 * KIB, 16, Some(2000)),
    (MIB, 16, Some(200)),
];

/// The pages in one get, and their size.
const PREFETCHES: [(u32, u64); 4] = [(1, 4 * KIB), (32, 4 * KIB), (32, 64 * KIB), (8, MIB)];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A FAST '25 trace for the store to replay [default: a generated one]
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The transports allowed: auto, tcp, rdma, or a list such as rdma,tcp
    #[arg(long, default_value = "auto")]
    protocol: String,
    /// Also measure registration in the lab, which takes some minutes
    #[arg(long)]
    lab: bool,
    #[command(flatten)]
    lab_options: lab::Options,
}

pub(crate) fn run(args: Args, installer: &Installer) -> Result<()> {
    if let Some(trace) = &args.trace {
        ensure!(
            trace.is_file(),
            "the trace {} is not a file",
            trace.display()
        );
    }
    let programs = build(installer)?;
    let find = |kind, name| programs.iter().find(|program| program.is(kind, name));
    let kvferry = find("bin", "kvferry").context("te-cli built no `kvferry`")?;
    measure_engine(&kvferry.executable, &args)?;
    measure_store(&kvferry.executable, &args)?;
    let prefetch = find("example", "prefetch").context("store-client built no `prefetch`")?;
    measure_prefetch(&kvferry.executable, &prefetch.executable, &args)?;

    let Some(registration) = find("example", "registration") else {
        ensure!(!args.lab, "--lab needs a build with RDMA");
        println!("\nRegistration: not measured, since this build has no RDMA.");
        return Ok(());
    };
    Command::new(&registration.executable).run()?;
    if args.lab {
        let lab = Lab::new(args.lab_options);
        installer.provide(&lab.packages())?;
        let three_rounds: [OsString; 3] =
            [(&registration.executable).into(), "real".into(), "3".into()];
        let status = lab.run(&three_rounds)?;
        ensure!(status == 0, "the lab ended with status {status}");
    }
    Ok(())
}

fn build(installer: &Installer) -> Result<Vec<Program>> {
    // One command, so that the programs share one build of the libraries.
    const BUILD: &str =
        "build --release --package te-cli --bin kvferry --package store-client --example prefetch";
    const REGISTRATION: &str =
        "--package transport-rdma --example registration --features transport-rdma/simulated";
    installer
        .provide(packages::BUILD)
        .and_then(|()| cargo::build(&format!("{BUILD} {REGISTRATION}")))
        .or_else(|error| {
            eprintln!("warning: {error:#}");
            println!("Going on without RDMA and etcd.");
            cargo::build(&format!("{BUILD} --no-default-features"))
        })
}

fn measure_engine(kvferry: &Path, args: &Args) -> Result<()> {
    println!("\nEngine: two processes on this host, 2 threads, batches of 128; latency per batch");
    let table = Table::start([
        "transport",
        "operation",
        "block",
        "GB/s",
        "requests/s",
        "p50 us",
        "p99 us",
    ]);
    for block_size in ENGINE_BLOCK_SIZES {
        for operation in ["read", "write"] {
            let mut bench = Command::new(kvferry);
            bench.args(["bench", "--threads=2", "--batch_size=128", "--duration=4"]);
            bench.args([
                format!("--block_size={block_size}"),
                format!("--operation={operation}"),
            ]);
            let report: Bench = report(bench, args)?;
            table.row([
                report.transport,
                operation.to_owned(),
                size(block_size),
                format!("{:.2}", report.gb_per_second),
                format!("{:.0}", report.requests_per_second),
                format!("{:.0}", report.latency_us.p50),
                format!("{:.0}", report.latency_us.p99),
            ]);
        }
    }
    Ok(())
}

fn measure_store(kvferry: &Path, args: &Args) -> Result<()> {
    let trace = args
        .trace
        .as_deref()
        .unwrap_or("a generated trace".as_ref());
    println!(
        "\nStore: {}, 2 GiB of capacity, every byte checked",
        trace.display()
    );
    let table = Table::start([
        "transport",
        "block",
        "concurrency",
        "requests",
        "hit rate",
        "seconds",
        "get GB/s",
        "put GB/s",
        "get p50 us",
        "get p99 us",
    ]);
    for (block_size, concurrency, requests) in REPLAYS {
        let mut replay = Command::new(kvferry);
        replay
            .arg("replay")
            .args(args.trace.as_ref().map(std::path::absolute).transpose()?);
        replay.args(["--block-size", &size(block_size), "--capacity", "2GiB"]);
        replay.arg(format!("--concurrency={concurrency}"));
        replay.args(requests.map(|requests| format!("--requests={requests}")));
        let report: Replay = report(replay, args)?;
        table.row([
            report.transport,
            size(block_size),
            concurrency.to_string(),
            report.requests.to_string(),
            format!("{:.1}%", report.hit_rate * 100.0),
            format!("{:.1}", report.seconds),
            format!("{:.2}", report.get_gb_per_second),
            format!("{:.2}", report.put_gb_per_second),
            format!("{:.0}", report.get_latency_us.p50),
            format!("{:.0}", report.get_latency_us.p99),
        ]);
    }
    Ok(())
}

fn measure_prefetch(kvferry: &Path, prefetch: &Path, args: &Args) -> Result<()> {
    let mut master = Command::new(kvferry);
    let master = Service::start(master.args(["master", "--rpc_port=0", "--metrics_port=0"]))?;
    let mut node = Command::new(kvferry);
    node.args(["node", "--capacity=512MiB", "--master", &master.address]);
    node.args(["--protocol", &args.protocol]);
    let _donors = [Service::start(&mut node)?, Service::start(&mut node)?];

    println!("\nPrefetch: eight gets in flight against one, from two donor processes on this host");
    let table = Table::start([
        "transport",
        "pages/get",
        "page",
        "added delay",
        "gets/s, 1",
        "gets/s, 8",
        "gain",
    ]);
    for (pages, page_size) in PREFETCHES {
        let json = Command::new(prefetch)
            .args([pages.to_string(), page_size.to_string()])
            .args([&master.address, &args.protocol])
            .read()?;
        let report: Prefetch = serde_json::from_str(&json)
            .with_context(|| format!("cannot read prefetch's report {json}"))?;
        table.row([
            report.transport,
            pages.to_string(),
            size(page_size),
            "none".to_owned(),
            format!("{:.0}", report.one_at_a_time),
            format!("{:.0}", report.eight_in_flight),
            format!("{:.2}x", report.eight_in_flight / report.one_at_a_time),
        ]);
    }
    Ok(())
}

fn report<T: DeserializeOwned>(mut kvferry: Command, args: &Args) -> Result<T> {
    let json = kvferry
        .arg(format!("--protocol={}", args.protocol))
        .arg("--json")
        .read()?;
    serde_json::from_str(&json).with_context(|| format!("cannot read kvferry's report {json}"))
}

#[derive(Deserialize)]
struct Bench {
    transport: String,
    gb_per_second: f64,
    requests_per_second: f64,
    latency_us: Latency,
}

#[derive(Deserialize)]
struct Replay {
    transport: String,
    requests: u64,
    hit_rate: f64,
    seconds: f64,
    get_gb_per_second: f64,
    put_gb_per_second: f64,
    get_latency_us: Latency,
}

/// In gets per second.
#[derive(Deserialize)]
struct Prefetch {
    transport: String,
    one_at_a_time: f64,
    eight_in_flight: f64,
}

#[derive(Deserialize)]
struct Latency {
    p50: f64,
    p99: f64,
}

/// A `kvferry` command that serves until its input closes, and so never outlives this program.
struct Service {
    process: Child,
    address: String,
}

impl Service {
    fn start(kvferry: &mut Command) -> Result<Self> {
        kvferry.envs([("KVFERRY_CHILD", "1"), ("KVFERRY_LOG", "warn")]);
        let spawned = kvferry.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = spawned.with_context(|| format!("cannot run {kvferry:?}"))?;
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().expect("it was piped")).read_line(&mut line)?;
        let address = line.trim_end().strip_prefix("listening on ");
        let address = address.with_context(|| format!("{kvferry:?} did not start; see above"))?;
        Ok(Self {
            process,
            address: address.to_owned(),
        })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.process.wait();
    }
}

/// Prints each row as it is measured, so the headings alone set the widths.
struct Table<const COLUMNS: usize> {
    widths: [usize; COLUMNS],
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    const MIN_WIDTH: usize = 7;

    fn start(headings: [&str; COLUMNS]) -> Self {
        let table = Self {
            widths: headings.map(|heading| heading.len().max(Self::MIN_WIDTH)),
        };
        table.row(headings.map(str::to_owned));
        table.row(table.widths.map(|width| "-".repeat(width)));
        table
    }

    fn row(&self, cells: [String; COLUMNS]) {
        let cells = cells
            .iter()
            .zip(self.widths)
            .map(|(cell, width)| format!("{cell:>width$}"));
        println!("{}", cells.collect::<Vec<_>>().join("  "));
    }
}

fn size(bytes: u64) -> String {
    match bytes {
        MIB.. => format!("{}MiB", bytes / MIB),
        _ => format!("{}KiB", bytes / KIB),
    }
}
