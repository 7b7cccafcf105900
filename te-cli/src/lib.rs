//! The `kvferry` command, as a function.

#![forbid(unsafe_code)]

mod bench;
mod child;
mod engine_flags;
mod gflags;
mod latency;
mod logging;
mod master;
mod metadata_server;
mod node;
mod pattern;
mod replay;
mod secret_flag;
mod service;
mod units;

use std::{ffi::OsString, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};

use crate::child::Launcher;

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
    Master(Box<master::Args>),
    /// Lend memory to a store until stopped
    Node(node::Args),
    /// Serve Mooncake's HTTP metadata routes until stopped
    MetadataServer(metadata_server::Args),
    /// Measure the transfer engine, with the flags of Mooncake's transfer_engine_bench
    Bench(bench::Args),
    /// Replay a trace of requests against a store, checking every byte
    Replay(replay::Args),
}

/// Runs the command line `args`, whose first item is the program's name.
///
/// Returns 0 on success, 1 on failure, and 2 for a command line that is wrong.
pub fn run(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    run_with_launcher(Vec::new(), args).into()
}

/// Like [`run`], inside another program. `launcher` is the command line that starts `kvferry` again,
/// such as `python -m kvferry`.
pub fn run_with_launcher(launcher: Vec<OsString>, args: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match parse(args.into_iter().collect()) {
        Ok(command) => command,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { 2 } else { 0 };
        }
    };
    match execute(command, &Launcher(launcher)) {
        Ok(()) => 0,
        Err(error) => {
            eprintln!("error: {error:#}");
            1
        }
    }
}

fn parse(mut args: Vec<OsString>) -> Result<Command, clap::Error> {
    let parse = |args| Cli::try_parse_from(gflags::respell(&mut Cli::command(), args)?);
    let command = parse(args.clone())?.command;
    if let Command::Master(master) = &command
        && let Some(flags) = master.flags_from_file()?
    {
        // In front, so that the command line wins.
        args.splice(2..2, flags);
        return Ok(parse(args)?.command);
    }
    Ok(command)
}

fn execute(command: Command, launcher: &Launcher) -> anyhow::Result<()> {
    logging::start(match &command {
        Command::MetadataServer(args) => args.log_level,
        _ => None,
    })?;
    tokio::runtime::Runtime::new()?.block_on(async {
        match command {
            Command::Master(args) => master::run(*args).await,
            Command::Node(args) => node::run(args).await,
            Command::MetadataServer(args) => metadata_server::run(args).await,
            Command::Bench(args) => bench::run(args, launcher).await,
            Command::Replay(args) => replay::run(args, launcher).await,
        }
    })
}
