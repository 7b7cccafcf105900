//! A paged cache into and out of a GPU, against one large pinned copy.
//!
//! The measurement is part of the GPU tests, so that one program can be carried to a GPU host.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::figures::{Comparison, Section};
use crate::cargo;
use crate::command::CommandExt;

const BUILD: &str = "test --release --package memory-cuda --test gpu --no-run";
const PROGRAM: &str = "kvferry-gpu-check";

/// By how the name of some work begins and ends.
const GOALS: [(&str, &str, f64); 3] = [
    ("get", "64 KiB", 0.85),
    ("get", "8 KiB", 0.7),
    ("put", "", 0.6),
];

/// In GB/s, for each round.
#[derive(Deserialize)]
struct Measured {
    work: String,
    kvferry: Vec<f64>,
    pinned: Vec<f64>,
}

/// Builds the program into `folder`, and says how to run it elsewhere.
pub(super) fn build(folder: &Path) -> Result<PathBuf> {
    let built = cargo::build(BUILD)?;
    let tests = built.iter().find(|program| program.is("test", "gpu"));
    let program = folder.join(PROGRAM);
    fs::create_dir_all(folder)?;
    fs::copy(
        &tests.context("cargo built no GPU tests")?.executable,
        &program,
    )?;
    println!(
        "\nTo test and measure a host that has only a driver, copy {} there and run:\n  \
         KVFERRY_TEST_GPU=real ./{PROGRAM} --skip stand_in --include-ignored --test-threads=1 --nocapture",
        program.display()
    );
    Ok(program)
}

pub(super) fn measure(program: &Path) -> Result<Section> {
    let is_real = Path::new("/dev/nvidiactl").exists();
    let mut command = Command::new(program);
    command.args(["--exact", "speed::speed", "--ignored", "--nocapture"]);
    command.env(
        "KVFERRY_TEST_GPU",
        if is_real { "real" } else { "stand-in" },
    );
    let output = command.stderr(Stdio::inherit()).read()?;

    let method = "One call moves a cache of keys x layers x piece between GPU 0 and another \
                  process, in turns with one pinned copy of 1 GiB in the same direction. A first \
                  call finds nothing pinned. Every byte is checked.";
    let mut section = match is_real {
        true => Section::new("GPU", method),
        false => Section::new(
            "GPU, on the stand-in",
            format!("{method} This host has no GPU, so the figures say nothing about one."),
        ),
    };
    for line in output.lines().filter(|line| line.starts_with('{')) {
        let Measured {
            work,
            kvferry,
            pinned,
        } = serde_json::from_str(line)?;
        let fits =
            |(start, end, _): &&(&str, &str, f64)| work.starts_with(start) && work.ends_with(end);
        let goal = GOALS.iter().find(fits).filter(|_| is_real).map(|it| it.2);
        let (ours, theirs) = (kvferry.into_iter().collect(), pinned.into_iter().collect());
        let comparison =
            Comparison::new((&work, "GB/s"), &ours, ("one pinned copy", &theirs), goal);
        section.comparisons.push(comparison);
    }
    Ok(section)
}
