//! `cargo xtask fuzz`: runs the targets in `testing/fuzz` under libFuzzer.

use std::fs;

use anyhow::Result;

use crate::cargo::{cargo, root, target_dir};
use crate::command::CommandExt;

/// The coverage that libFuzzer steers by. The sanitizers would need nightly Rust.
const RUSTFLAGS: &str = "--cfg=fuzzing -Cdebug-assertions -Coverflow-checks -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The targets to run, in turn [default: all]
    targets: Vec<String>,
    /// How long each runs
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Build without optimisation, which is quicker, and tries fewer inputs
    #[arg(long)]
    dev: bool,
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    if args.targets.is_empty() {
        for file in fs::read_dir(root().join("testing/fuzz/fuzz_targets"))? {
            let path = file?.path();
            args.targets
                .extend(path.file_stem().map(|it| it.display().to_string()));
        }
    }
    for target in &args.targets {
        let folder = target_dir()?.join("fuzz").join(target);
        fs::create_dir_all(folder.join("corpus"))?;
        // With a target named, the flags spare build scripts and macros.
        cargo("run --package=kvferry-fuzz --target=host-tuple")
            .env("RUSTFLAGS", RUSTFLAGS)
            .args((!args.dev).then_some("--release"))
            .args(["--bin", target, "--", "-dict=testing/fuzz/words.dict"])
            .args(["-timeout=10", "-len_control=0", "-max_len=1024"])
            .arg(format!("-max_total_time={}", args.seconds))
            .arg(format!("-artifact_prefix={}/", folder.display()))
            .arg(folder.join("corpus"))
            .run()?;
    }
    Ok(())
}
