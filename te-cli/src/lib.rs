//! The `kvferry` command, as a function.

#![forbid(unsafe_code)]

mod bench;
mod child;
mod engine_flags;
mod gflags;
mod latency;
mod master;
mod node;
mod pattern;
mod replay;
mod service;
mod units;

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// Moves and stores LLM KV cache across an inference cluster
#[derive(Debug, Parser)]
#[command(name = "kvferry", version, args_override_self = true, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "Flags take `-` or `_` between their words. \
    KVFERRY_LOG sets the log level, such as `debug` or `warn`.";

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the store's master until stopped
    Master(master::Args),
    /// Lend memory to a store until stopped
    Node(node::Args),
    /// Measure the transfer engine, with the flags of Mooncake's transfer_engine_bench
    Bench(bench::Args),
    /// Replay a trace of requests against a store, checking every byte
    Replay(replay::Args),
}

/// Runs the command line `args`, whose first item is the program's name.
///
/// Returns 0 on success, 1 on failure, and 2 for a command line that is wrong.
pub fn run(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let cli = match gflags::respell(&mut Cli::command(), args).and_then(Cli::try_parse_from) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { 2 } else { 0 });
        }
    };
    start_logging();
    match execute(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> anyhow::Result<()> {
    tokio::runtime::Runtime::new()?.block_on(async {
        match command {
            Command::Master(args) => master::run(args).await,
            Command::Node(args) => node::run(args).await,
            Command::Bench(args) => bench::run(args).await,
            Command::Replay(args) => replay::run(args).await,
        }
    })
}

fn start_logging() {
    let filter = EnvFilter::builder()
        .with_env_var("KVFERRY_LOG")
        .with_default_directive(LevelFilter::INFO.into())
        .from_env_lossy();
    // A program that embeds the command may have a subscriber of its own.
    let _ = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(io::stderr().is_terminal())
        .with_writer(io::stderr)
        .try_init();
}
