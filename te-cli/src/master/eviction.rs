//! The flags that say where objects go, and what may be dropped to make room for them.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use store_master::{Config, Watermark};
use tracing::{info, warn};

use crate::gflags;

/// As Mooncake's.
const EVICTION_RATIO: f64 = 0.05;

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case", mut_args = gflags::boolean)]
pub(super) struct EvictionFlags {
    /// Evict ahead of need once this share of the memory is in use [default: only on demand]
    #[arg(long, value_name = "SHARE")]
    eviction_high_watermark_ratio: Option<f64>,
    /// How far below that watermark to evict; 0 below a watermark of 1 never evicts [default: 0.05]
    #[arg(long, value_name = "SHARE")]
    eviction_ratio: Option<f64>,
    /// Allow --offload_on_evict; nodes' disks are used with or without it
    #[arg(long)]
    enable_offload: bool,
    /// Objects leave memory only for a disk, and a put that finds no room is refused
    #[arg(long)]
    offload_on_evict: bool,
    /// Drop an object that no disk takes, even with --offload_on_evict
    #[arg(long)]
    offload_force_evict: bool,
    /// A full disk evicts its oldest objects
    #[arg(long, default_value = "true")]
    enable_disk_eviction: bool,
    /// local_first keeps puts on their writer's host [default: they follow their prompt]
    #[arg(
        long,
        value_name = "NAME",
        ignore_case = true,
        hide_possible_values = true
    )]
    allocation_strategy: Option<Strategy>,
}

/// Mooncake's.
#[derive(Clone, Copy, Debug, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Strategy {
    LocalFirst,
    Random,
    FreeRatioFirst,
    SsdFreeRatioFirst,
    Cxl,
}

impl EvictionFlags {
    pub(super) fn configure(&self, config: &mut Config) -> Result<()> {
        let never_evicts =
            (self.eviction_high_watermark_ratio, self.eviction_ratio) == (Some(1.0), Some(0.0));
        config.watermark = self.watermark().filter(|_| !never_evicts);
        config.evict_from_memory = !(self.evicts_only_to_disk()? || never_evicts);
        config.evict_from_disk = self.enable_disk_eviction && !never_evicts;
        config.local_first = self.is_local_first();
        Ok(())
    }

    fn watermark(&self) -> Option<Watermark> {
        let (high, ratio) = (self.eviction_high_watermark_ratio, self.eviction_ratio);
        if high.is_none() && ratio.is_some_and(|it| it != EVICTION_RATIO) {
            warn!("--eviction_ratio has no effect without --eviction_high_watermark_ratio");
        }
        high.map(|high| Watermark::new(high, ratio.unwrap_or(EVICTION_RATIO.min(high))))
    }

    fn evicts_only_to_disk(&self) -> Result<bool> {
        let keeps = self.offload_on_evict && !self.offload_force_evict;
        ensure!(
            self.enable_offload || !keeps,
            "--offload_on_evict keeps no object without --enable_offload; give both or neither"
        );
        if self.enable_offload && !self.offload_on_evict {
            info!("no need for --enable_offload: the disk of every donor that has one is used");
        }
        Ok(keeps)
    }

    fn is_local_first(&self) -> bool {
        match self.allocation_strategy {
            Some(Strategy::LocalFirst) => true,
            Some(Strategy::Random) | None => false,
            Some(_) => {
                warn!("--allocation_strategy has no effect in kvferry, unless it is local_first");
                false
            }
        }
    }
}
