//! The release's Rust examples, built on today's crates. The variable `EXAMPLE` names the one to
//! run, which leaves the arguments to it.

#![forbid(unsafe_code)]

mod fragments;

use std::process::{ExitCode, Termination};

type Program = (&'static str, fn() -> ExitCode);

include!(concat!(env!("OUT_DIR"), "/programs.rs"));

fn main() -> ExitCode {
    let chosen = std::env::var("EXAMPLE").expect("EXAMPLE names an example");
    match PROGRAMS.iter().find(|(name, _)| *name == chosen) {
        Some((_, main)) => main(),
        None => fragments::run(&chosen).report(),
    }
}
