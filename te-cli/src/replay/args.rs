use std::{path::PathBuf, time::Duration};

use clap::value_parser;

use super::calls::Calls;
use crate::{disk_flags::DiskFlags, engine_flags::EngineFlags, gflags, units};

#[derive(Debug, clap::Args)]
#[command(mut_args = gflags::boolean)]
pub(crate) struct Args {
    /// A FAST '25 trace: JSON Lines with `hash_ids`, which may be compressed with xz [default: generated conversations]
    pub(super) trace: Option<PathBuf>,
    /// Whose way of calling the store to follow
    #[arg(long, value_name = "SERVER", default_value = "plain")]
    pub(super) calls: Calls,
    /// How many ranks the server has, each with its own client and keys
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=64))]
    pub(super) ranks: u8,
    /// The bytes stored for each block of a request, over all of its keys
    #[arg(long, value_name = "SIZE", default_value = "4KiB", value_parser = units::size)]
    pub(super) block_size: usize,
    /// Keep the blocks that are put and got in this GPU's memory [default: in host memory]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(u32).range(0..=1023))]
    pub(super) gpu: Option<u32>,
    /// The memory of all the donors together
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = units::size)]
    pub(super) capacity: usize,
    #[command(flatten)]
    pub(super) disk: DiskFlags,
    /// How many requests are in progress at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=4096))]
    pub(super) concurrency: u16,
    /// Replay only the first N requests
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000_000))]
    pub(super) requests: Option<u32>,
    /// How many donor processes to start
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(1..=64))]
    pub(super) donors: u8,
    /// Use this master and its donors instead of starting a store
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["capacity", "donors", "disk_dir"])]
    pub(super) master: Option<String>,
    /// How long calls wait for the master, or for room in the store
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::seconds)]
    pub(super) timeout: Duration,
    /// How soon in an outage of the master an exists fails
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::seconds)]
    pub(super) exists_timeout: Duration,
    /// Print the report as JSON
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    pub(super) engine: EngineFlags,
}
