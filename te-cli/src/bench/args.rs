use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use tracing::warn;
use transfer_engine::Operation;

use super::report::Unit;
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
    /// The target's buffer, raised to block_size x batch_size x threads [default: 1GiB]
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
    /// Fill the buffers before the run
    #[arg(long, default_value = "true")]
    pub(super) init_mem: bool,
    /// Does nothing: devices are always discovered
    #[arg(long)]
    auto_discovery: bool,
    /// Does nothing: choose devices with --device_name
    #[arg(long, value_name = "FILE")]
    nic_priority_matrix: Option<PathBuf>,
    /// Only false is accepted: buffers are in host memory
    #[arg(long)]
    use_vram: bool,
    /// Does nothing without --use_vram
    #[arg(
        long,
        value_name = "N",
        default_value_t = 0,
        allow_negative_numbers = true
    )]
    gpu_id: i32,
    /// Does nothing: there is one engine
    #[arg(long, default_value = "classic", value_parser = ["classic"])]
    backend: String,
    #[command(flatten)]
    pub(super) engine: EngineFlags,
}

impl Args {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            !self.use_vram,
            "GPU memory is not supported; pass --use_vram=false"
        );
        if self.nic_priority_matrix.is_some() {
            warn!("--nic_priority_matrix does nothing; choose devices with --device_name");
        }
        self.span().map(drop)
    }

    /// How many bytes the threads' batches cover together.
    pub(super) fn span(&self) -> Result<usize> {
        let blocks = self.batch_size as usize * usize::from(self.threads);
        blocks
            .checked_mul(self.block_size)
            .context("block_size x batch_size x threads is too large")
    }

    pub(super) fn for_own_target(&self) -> Result<[String; 6]> {
        Ok([
            "--mode=target".to_owned(),
            format!("--block_size={}", self.block_size),
            format!("--batch_size={}", self.batch_size),
            format!("--threads={}", self.threads),
            format!("--buffer_size={}", self.buffer_size.unwrap_or(self.span()?)),
            format!("--init_mem={}", self.init_mem),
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
