//! `cargo xtask fuzz`: runs the targets in `testing/fuzz` with cargo-fuzz.

use std::fs;

use anyhow::{Context, Result};

use crate::cargo::{cargo, root};
use crate::command::CommandExt;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The target to run [default: each in turn]
    target: Option<String>,
    /// How long each runs
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Build without optimisation, which is quicker, and tries fewer inputs
    #[arg(long)]
    dev: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let all = cargo("fuzz list")
        .read()
        .context("this needs cargo-fuzz; run `cargo install cargo-fuzz`")?;
    // So that what is fuzzed has the dependencies that are shipped.
    fs::copy(
        root().join("Cargo.lock"),
        root().join("testing/fuzz/Cargo.lock"),
    )?;
    for target in args.target.unwrap_or(all).lines() {
        // The sanitizers need nightly Rust.
        cargo("fuzz run --sanitizer=none --debug-assertions")
            .args(args.dev.then_some("--dev"))
            .args([target, "--", "-dict=testing/fuzz/words.dict", "-timeout=10"])
            .args(["-len_control=0", "-max_len=1024"])
            .arg(format!("-max_total_time={}", args.seconds))
            .run()?;
    }
    Ok(())
}
