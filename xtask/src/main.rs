//! `cargo xtask`: set-up, tests, benchmarks and the Soft-RoCE lab.

#![forbid(unsafe_code)]

mod cargo;
mod chaos;
mod checks;
mod command;
mod dist;
mod downloads;
mod fuzz;
mod jobs;
mod lab;
mod mooncake;
mod packages;
mod perf;
mod ptx;
mod python;
mod servers;
mod standalone;
mod suites;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::packages::Installer;

/// Set-up, tests and benchmarks for kvferry.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
struct Cli {
    #[command(subcommand)]
    task: Task,
    /// Install missing Debian packages without asking, with sudo if need be
    #[arg(long, short, global = true)]
    yes: bool,
}

#[derive(Subcommand)]
enum Task {
    /// Install the Debian packages that the other commands need
    Setup,
    /// Run every check and test, those in the lab included
    Test(checks::Args),
    /// Run a store under load while killing and freezing its processes, and check every byte
    Chaos(chaos::Args),
    /// Feed made-up input to every parser
    Fuzz(fuzz::Args),
    /// Build in release, measure the engine and the store, and write a report
    Perf(perf::Args),
    /// Measure one part, for `perf`
    #[command(hide = true)]
    Measure { order: String },
    /// Build portable wheels of the Python package and of its Mooncake names
    #[command(visible_alias = "wheel")]
    Dist(dist::Args),
    /// Run real SGLang, vLLM and LMCache servers on the CPU, with faults; needs micromamba
    Servers(servers::Args),
    /// Run a command with RDMA devices: the host's, or Soft-RoCE in a virtual machine
    Lab(lab::Args),
}

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> Result<ExitCode> {
    let installer = Installer { yes: cli.yes };
    match cli.task {
        Task::Setup => {
            installer.install(&packages::ALL.concat())?;
            eprintln!("Every package is installed.");
        }
        Task::Test(args) => checks::run(args, &installer)?,
        Task::Chaos(args) => chaos::run(args, &installer)?,
        Task::Fuzz(args) => fuzz::run(args)?,
        Task::Perf(args) => perf::run(args, &installer)?,
        Task::Measure { order } => perf::measure(&order)?,
        Task::Dist(args) => dist::run(args, &installer)?,
        Task::Servers(args) => servers::run(args, &installer)?,
        Task::Lab(args) => return lab::run(args, &installer).map(ExitCode::from),
    }
    Ok(ExitCode::SUCCESS)
}
