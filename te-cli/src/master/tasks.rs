//! The flags that bound copy and move tasks.

use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use store_master::TaskLimits;

use crate::units;

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case")]
pub(super) struct TaskFlags {
    /// The copy and move tasks that may wait for their turn
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    max_total_pending_tasks: usize,
    /// The tasks that may be under way
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    max_total_processing_tasks: usize,
    /// The finished tasks that can still be asked about
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    max_total_finished_tasks: usize,
    /// How often a task tries again after finding no room or failing to read
    #[arg(long, value_name = "N", default_value_t = 10)]
    max_retry_attempts: u32,
    /// How long a task may wait for its turn, in seconds or with a unit; 0 is for ever
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = units::seconds)]
    pending_task_timeout_sec: Duration,
    /// How long a task may then take, in seconds or with a unit; 0 is for ever
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = units::seconds)]
    processing_task_timeout_sec: Duration,
}

impl TaskFlags {
    pub(super) fn configure(&self, limits: &mut TaskLimits) {
        let timeout = |time: Duration| Some(time).filter(|it| !it.is_zero());
        limits.max_pending = self.max_total_pending_tasks;
        limits.max_processing = self.max_total_processing_tasks;
        limits.max_finished = self.max_total_finished_tasks;
        limits.max_retries = self.max_retry_attempts;
        limits.pending_timeout = timeout(self.pending_task_timeout_sec);
        limits.processing_timeout = timeout(self.processing_task_timeout_sec);
    }
}
