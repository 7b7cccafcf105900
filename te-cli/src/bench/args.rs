use std::time::Duration;

use anyhow::{Context, Result};
use clap::{ValueEnum, builder::PossibleValue, value_parser};
use transfer_engine::Operation;

use crate::{engine_flags::EngineFlags, gflags, units};

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case", mut_args = gflags::boolean)]
pub(crate) struct Args {
    /// A target serves until it is stopped
    #[arg(long, value_enum, ignore_case = true, default_value = "initiator")]
    pub(super) mode: Mode,
    /// The target's name [default: start a target on this host]
    #[arg(long, value_name = "NAME")]
    pub(super) segment_id: Option<String>,
    /// What the initiator does to the target's memory
    #[arg(long, value_enum, ignore_case = true, default_value = "read")]
    pub(super) operation: Direction,
    /// Bytes per request
    #[arg(long, value_name = "SIZE", default_value = "65536", value_parser = units::size)]
    pub(super) block_size: usize,
    /// Requests per batch
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub(super) batch_size: u32,
    /// Submitting threads, each with one batch in flight
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = value_parser!(u16).range(1..=1024))]
    pub(super) threads: u16,
    /// How long to run, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "10", value_parser = units::seconds)]
    pub(super) duration: Duration,
    /// Each of the target's buffers, raised to block_size x batch_size x threads [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub(super) buffer_size: Option<usize>,
    /// Write a pattern to the target, read it back and compare
    #[arg(long)]
    pub(super) verify: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub(super) json: bool,
    /// The unit of throughput; a small b counts bits
    #[arg(long, value_enum, value_name = "UNIT", default_value = "GB")]
    pub(super) report_unit: Unit,
    /// Decimals of throughput
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(..=17))]
    pub(super) report_precision: u8,
    /// Fill host buffers before the run; GPU memory needs no faulting in
    #[arg(long, default_value = "true")]
    pub(super) init_mem: bool,
    /// Put the buffers on GPUs, instead of one on each NUMA node
    #[arg(long)]
    pub(super) use_vram: bool,
    /// The GPU for --use_vram, or -1 for a buffer on each
    #[arg(
        long,
        value_name = "N",
        default_value_t = 0,
        allow_negative_numbers = true
    )]
    #[arg(value_parser = value_parser!(i32).range(-1..=1023))]
    pub(super) gpu_id: i32,
    /// Does nothing: there is one engine
    #[arg(long, default_value = "classic", value_parser = ["classic"])]
    backend: String,
    #[command(flatten)]
    pub(super) engine: EngineFlags,
}

impl Args {
    /// How many bytes the threads' batches cover together.
    pub(super) fn span(&self) -> Result<usize> {
        let blocks = self.batch_size as usize * usize::from(self.threads);
        blocks
            .checked_mul(self.block_size)
            .context("block_size x batch_size x threads is too large")
    }

    pub(super) fn for_own_target(&self) -> Result<[String; 8]> {
        Ok([
            "--mode=target".to_owned(),
            format!("--block_size={}", self.block_size),
            format!("--batch_size={}", self.batch_size),
            format!("--threads={}", self.threads),
            format!("--buffer_size={}", self.buffer_size.unwrap_or(self.span()?)),
            format!("--init_mem={}", self.init_mem),
            format!("--use_vram={}", self.use_vram),
            format!("--gpu_id={}", self.gpu_id),
        ])
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(super) enum Mode {
    Initiator,
    Target,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(super) enum Direction {
    Read,
    Write,
}

impl From<Direction> for Operation {
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::Read => Self::Read,
            Direction::Write => Self::Write,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Unit {
    pub(super) name: &'static str,
    pub(super) bytes: f64,
}

const UNITS: [Unit; 9] = [
    Unit::new("GB", 1e9),
    Unit::new("MB", 1e6),
    Unit::new("KB", 1e3),
    Unit::new("GiB", (1 << 30) as f64),
    Unit::new("MiB", (1 << 20) as f64),
    Unit::new("KiB", (1 << 10) as f64),
    Unit::new("Gb", 1e9 / 8.0),
    Unit::new("Mb", 1e6 / 8.0),
    Unit::new("Kb", 1e3 / 8.0),
];

impl Unit {
    const fn new(name: &'static str, bytes: f64) -> Self {
        Self { name, bytes }
    }
}

impl ValueEnum for Unit {
    fn value_variants<'a>() -> &'a [Self] {
        &UNITS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(self.name.into())
    }
}
