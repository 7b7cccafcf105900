//! Runs a store of real processes under load, kills and freezes them, and checks every byte read.
//!
//! `cargo xtask chaos` builds and starts it.

#[allow(unsafe_code)]
mod board;
mod cluster;
mod disks;
mod footprint;
mod history;
mod load;
mod member;
mod run;
mod schedule;
mod value;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

/// Runs a store under load and faults.
#[derive(Parser)]
enum Cli {
    /// Start clusters, put them through faults and judge them
    Run {
        /// The `kvferry` program
        kvferry: PathBuf,
        /// How long the faults go on
        #[arg(long)]
        length: humantime::Duration,
        /// Decides the faults and the load [default: a random one]
        #[arg(long)]
        seed: Option<u64>,
        /// The clusters that run side by side
        #[arg(long, value_delimiter = ',', default_value = "elected,lone")]
        topology: Vec<cluster::Topology>,
    },
    /// Be one of a run's writers or readers
    #[command(hide = true)]
    Load(load::Args),
}

fn main() -> Result<()> {
    match Cli::parse() {
        Cli::Run {
            kvferry,
            length,
            seed,
            topology,
        } => run::run(
            &kvferry,
            &topology,
            *length,
            seed.unwrap_or_else(|| fastrand::u64(..)),
        ),
        Cli::Load(args) => load::run(args),
    }
}
