//! A seeded simulation of the store under faults. It tests the project, and is not for users.
//!
//! The master's core, the client's core and the donor's ledger are the real ones. Engines, disks, the
//! network and the election are models, all driven by one queue of events and one random stream.

#![forbid(unsafe_code)]

mod client;
mod coverage;
mod disk;
mod donor;
mod election;
mod engine;
mod exam;
mod faults;
mod keys;
mod master;
mod network;
mod oracle;
mod prepared;
mod scenario;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use coverage::{Coverage, Seen};

use crate::world::World;

/// How to run a seed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// A safeguard to take out, which the checks should then miss.
    pub without: Option<Safeguard>,
    /// Whether to print every step.
    pub trace: bool,
}

/// A part of the protocol that the guarantees rest on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Safeguard {
    /// Donors shut out the writers whose puts were revoked.
    Fence,
    /// Readers trust no read that outlived its guard.
    ReadersCheck,
    /// The roster lists the writes that absent donors have missed.
    MissedWrites,
    /// Donors bring their copies of the roster to a new master.
    Witnesses,
    /// A master awaits a donor that has left its index.
    Grace,
    /// A master stops when its lease on the leadership ends.
    LeaderLease,
    /// A donor says that its disk has synced only once it has.
    Sync,
    /// Writers seal their puts.
    Seal,
    /// Donors keep only the prepared puts that are sealed.
    SealCheck,
}

/// A seed that broke a guarantee.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "seed {seed}, step {step}: {violation}\nreplay: cargo run -p store-sim -- --trace --from {seed}"
)]
pub struct Failure {
    /// The seed.
    pub seed: u64,
    /// The number of the step in its trace.
    pub step: u64,
    /// What went wrong.
    pub violation: Violation,
}

/// The ways to fail, each with its particulars.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "a variant's message describes it")]
pub enum Violation {
    #[error("a get returned bytes that were not put under its key: {0}")]
    WrongBytes(String),
    #[error("a get returned a value that had been removed or replaced: {0}")]
    Stale(String),
    #[error("an acknowledged put was lost: {0}")]
    Lost(String),
    #[error("a call evicted far more than it stored: {0}")]
    Wasteful(String),
    #[error("a manifest lists space that holds other bytes: {0}")]
    FalseManifest(String),
    #[error("the master broke the protocol: {0}")]
    Protocol(String),
    #[error("the store did not recover once the faults had ended: {0}")]
    Stuck(String),
    #[error("panic: {0}")]
    Panic(String),
}

type Checked<T = ()> = Result<T, Violation>;

/// Runs one seed to its end. The same seed and options always take the same steps.
pub fn run(seed: u64, options: Options) -> Result<Coverage, Failure> {
    let mut world = World::new(seed, options);
    let outcome = catch_unwind(AssertUnwindSafe(|| world.run())).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Err(Violation::Panic(text.unwrap_or_default().into()))
    });
    match outcome {
        Ok(()) => Ok(world.coverage),
        Err(violation) => Err(Failure {
            seed,
            step: world.oracle.step,
            violation,
        }),
    }
}
