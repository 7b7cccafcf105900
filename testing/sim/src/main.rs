//! Runs a range of seeds, or replays one with a trace.

use std::process::ExitCode;

use clap::Parser;
use store_sim::{Coverage, Options, Safeguard};

/// Simulates the store under faults, and checks its guarantees at every step.
#[derive(Parser)]
struct Arguments {
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many seeds to run.
    #[arg(long, default_value_t = 1)]
    seeds: u64,
    /// Print every step.
    #[arg(long)]
    trace: bool,
    /// Take a safeguard out, to see the checks fail.
    #[arg(long)]
    without: Option<Safeguard>,
}

fn main() -> ExitCode {
    let Arguments {
        from,
        seeds,
        trace,
        without,
    } = Arguments::parse();
    let (mut total, mut failures) = (Coverage::default(), 0);
    for seed in (0..seeds).map(|nth| from.wrapping_add(nth)) {
        match store_sim::run(seed, Options { without, trace }) {
            Ok(coverage) => total += &coverage,
            Err(failure) => {
                failures += 1;
                println!("{failure}");
            }
        }
    }
    println!("{total}{failures} of {seeds} seeds failed");
    ExitCode::from(u8::from(failures > 0))
}
