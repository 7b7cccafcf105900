//! The `kvferry` command, as a function.

#![forbid(unsafe_code)]

mod admission_flags;
mod bench;
mod child;
mod completions;
mod deferred_log;
mod detach;
mod disk_flags;
mod doctor;
mod engine_flags;
mod ephemeral_engine;
mod exit;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gflags;
mod ignored;
mod latency;
mod logging;
mod master;
mod metadata_server;
mod mooncake;
mod node;
mod objects;
mod output;
mod pattern;
mod replay;
mod service;
mod settings;
mod status;
mod units;

use std::{ffi::OsString, process::ExitCode, thread};

use clap::{
    Args, CommandFactory, FromArgMatches, Parser, Subcommand,
    error::{ContextKind, ContextValue, ErrorKind},
};
use te_net::text::{is_unprintable, one_line};
use tracing::level_filters::LevelFilter;

use crate::{child::Launcher, deferred_log::DeferredLog, logging::LogFlags};
// For the Python package, whose log has the same limits. Not a stable interface.
#[doc(hidden)]
pub use crate::logging::LogQueue;

/// Moves and stores LLM KV cache across an inference cluster
#[derive(Debug, Parser)]
#[command(name = "kvferry", version, propagate_version = true)]
#[command(args_override_self = true, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "Flags take `-` or `_` between their words. \
    Each can also be set by a variable, KVFERRY_<FLAG>, or in the file that --config names.";

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the store's master until stopped
    Master(Box<master::Args>),
    /// Lend memory to a store until stopped
    Node(node::Args),
    /// Show a store's donors, clients, hit rate and throughput
    Status(status::Args),
    /// Serve Mooncake's HTTP metadata routes until stopped
    MetadataServer(metadata_server::Args),
    /// Measure the transfer engine, with the flags of Mooncake's transfer_engine_bench
    Bench(bench::Args),
    /// Replay a trace of requests against a store, checking every byte
    Replay(replay::Args),
    /// Check this host, the metadata store, the master and the paths to a peer
    Doctor(doctor::Args),
    /// Store a file under a key
    Put(objects::put::Args),
    /// Copy a key's value to a file
    Get(objects::get::Args),
    /// List keys
    Ls(objects::ls::Args),
    /// Remove keys
    Rm(objects::rm::Args),
    /// Print the script that completes commands and flags in a shell
    Completions(completions::Args),
}

impl Command {
    /// A command that is run for its answer does not tell how it got there.
    fn log_level(&self) -> LevelFilter {
        match self {
            Self::Status(_)
            | Self::Doctor(_)
            | Self::Put(_)
            | Self::Get(_)
            | Self::Ls(_)
            | Self::Rm(_) => LevelFilter::WARN,
            _ => LevelFilter::INFO,
        }
    }
}

/// Runs the command line `args`, whose first item is the program's name.
///
/// Returns 0 on success, 2 for a command line that is wrong, 3 if a key has no value or `status`
/// finds no donor, 4 for a value that was kept from a put or a remove, 5 if `doctor` finds a
/// problem, and otherwise 1.
pub fn run(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    run_with_launcher(Vec::new(), args).into()
}

/// Like [`run`], inside Python. `launcher` is the command line that starts `kvferry` again,
/// such as `python -m kvferry`.
pub fn run_with_launcher(launcher: Vec<OsString>, args: impl IntoIterator<Item = OsString>) -> u8 {
    let args: Vec<_> = args.into_iter().collect();
    let mut deferred = DeferredLog::default();
    let (name, command, log) = match parse(args.clone(), &mut deferred) {
        Ok(parsed) => parsed,
        Err(error) => {
            let error = printable(error);
            let _ = error.print();
            return if error.use_stderr() { 2 } else { 0 };
        }
    };
    let launcher = Launcher::new(launcher, args, &log);
    match log
        .start(name, command.log_level())
        .map(|()| deferred.flush())
        .and_then(|()| execute(command, &launcher))
    {
        Ok(()) => 0,
        Err(error) => {
            log.report(&error);
            exit::status_of(&error)
        }
    }
}

/// The commands, with the flags that they all have.
fn program() -> clap::Command {
    Cli::command().mut_subcommands(|command| match command.get_name() {
        "completions" => command,
        _ => LogFlags::augment_args(command.next_help_heading("Settings and log"))
            .arg(settings::config_flag())
            .mut_args(gflags::boolean)
            .mut_args(mooncake::in_cluster),
    })
}

/// Gives the program's name, its command and its log.
///
/// Weaker settings go in front of the command line, since the last use of a flag wins.
fn parse(
    mut args: Vec<OsString>,
    deferred: &mut DeferredLog,
) -> Result<(&'static str, Command, LogFlags), clap::Error> {
    let mooncakes_name = mooncake::take_prefix(&mut args)?;
    let parser = mooncakes_name.map_or_else(program, |_| mooncake::program());
    let mut args = gflags::translate(parser.clone(), args, deferred)?;
    // A setting may yet supply a flag that is required.
    let given = |args: &[_]| {
        parser
            .clone()
            .ignore_errors(true)
            .try_get_matches_from(args)
    };

    let [translated, defaults] = match given(&args)?.subcommand_matches("node") {
        Some(node) if mooncakes_name.is_some() => {
            mooncake::client::translate(node).map_err(usage_error)?
        }
        _ => Default::default(),
    };
    prepend(&mut args, translated);
    let settings = settings::flags(&program(), &given(&args)?).map_err(usage_error)?;
    prepend(&mut args, settings);
    prepend(&mut args, defaults);

    let mut matches = parser.clone().try_get_matches_from(&args)?;
    if let Command::Master(master) = Cli::from_arg_matches(&matches)?.command
        && let Some(path) = master.file()
    {
        let flags = master::config_file::flags(&parser, path, deferred).map_err(usage_error)?;
        prepend(&mut args, flags);
        matches = parser.try_get_matches_from(&args)?;
    }
    let command = Cli::from_arg_matches(&matches)?.command;
    let log = match (&command, matches.subcommand()) {
        (Command::Completions(_), _) | (_, None) => LogFlags::default(),
        (_, Some((_, flags))) => {
            ignored::check(flags, deferred)?;
            LogFlags::from_arg_matches(flags)?
        }
    };
    Ok((mooncakes_name.unwrap_or("kvferry"), command, log))
}

fn prepend(args: &mut Vec<OsString>, flags: Vec<OsString>) {
    let after_command = args.len().min(2);
    args.splice(after_command..after_command, flags);
}

fn usage_error(error: anyhow::Error) -> clap::Error {
    let message = one_line(&format!("{error:#}")) + "\n";
    clap::Error::raw(ErrorKind::InvalidValue, message)
}

/// clap quotes a word that it refuses as it is, and a script may have taken that from anywhere.
fn printable(mut error: clap::Error) -> clap::Error {
    for kind in [
        ContextKind::InvalidArg,
        ContextKind::InvalidSubcommand,
        ContextKind::InvalidValue,
    ] {
        if let Some(ContextValue::String(word)) = error.get(kind)
            && word.contains(is_unprintable)
        {
            error.insert(kind, ContextValue::String(one_line(word)));
            // The tips quote it too.
            error.remove(ContextKind::Suggested);
        }
    }
    error
}

fn execute(command: Command, launcher: &Launcher) -> anyhow::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if let Command::Master(master) = &command
        && let Some(threads) = master.threads()
    {
        runtime.worker_threads(threads.min(thread::available_parallelism()?).get());
    }
    let work = async {
        match command {
            Command::Master(args) => master::run(*args).await,
            Command::Node(args) => node::run(args, launcher).await,
            Command::Status(args) => status::run(args).await,
            Command::MetadataServer(args) => metadata_server::run(args).await,
            Command::Bench(args) => bench::run(args, launcher).await,
            Command::Replay(args) => replay::run(args, launcher).await,
            Command::Doctor(args) => doctor::run(args, launcher).await,
            Command::Put(args) => objects::put::run(args).await,
            Command::Get(args) => objects::get::run(args).await,
            Command::Ls(args) => objects::ls::run(args).await,
            Command::Rm(args) => objects::rm::run(args).await,
            Command::Completions(args) => completions::run(&args),
        }
    };
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(logging::counting_suppressed(work));
    // Dropping it would wait for ever for a read from a disk that hangs.
    runtime.shutdown_timeout(std::time::Duration::from_secs(2));
    result
}
