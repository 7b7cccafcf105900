//! `cargo xtask chaos`: builds and starts `store-chaos`, which does the work.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, Program};
use crate::command::CommandExt;
use crate::packages::{self, Installer};

const SHORT_RUN: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How long the faults go on; fractions are allowed
    #[arg(long, value_name = "N", default_value = "10", value_parser = minutes)]
    minutes: Duration,
    /// Decides the faults and the load [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Build in release, for a heavier load
    #[arg(long)]
    release: bool,
}

pub(crate) fn run(args: Args, installer: &Installer) -> Result<()> {
    installer.provide(&[packages::BUILD, packages::REDIS].concat())?;
    let profile = if args.release { "release" } else { "dev" };
    let build = format!("build --package te-cli --package store-chaos --profile {profile}");
    command(&cargo::build(&build)?, args.minutes, args.seed)?.run()
}

pub(crate) fn short_run(programs: &[Program]) -> Result<Command> {
    command(programs, SHORT_RUN, None)
}

fn command(programs: &[Program], length: Duration, seed: Option<u64>) -> Result<Command> {
    let find = |name| {
        let is_it = |program: &&Program| program.is("bin", name) && !program.is_harness();
        let program = programs.iter().find(is_it);
        program.with_context(|| format!("cargo built no `{name}`"))
    };
    let mut command = Command::new(&find("store-chaos")?.executable);
    command
        .arg("run")
        .arg(&find("kvferry")?.executable)
        .arg(format!("--length={}ms", length.as_millis()))
        .args(seed.map(|seed| format!("--seed={seed}")));
    Ok(command)
}

fn minutes(text: &str) -> Result<Duration> {
    let minutes: f64 = text.parse()?;
    ensure!(
        minutes > 0.0 && minutes <= 1440.0,
        "a run lasts more than 0 minutes, and at most 1440"
    );
    Ok(Duration::from_secs_f64(60.0 * minutes))
}
