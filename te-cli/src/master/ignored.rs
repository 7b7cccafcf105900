//! The flags of `mooncake_master` that mean nothing here. Launch scripts pass them all the same.

use clap::{Arg, ArgAction, ArgMatches, Command, parser::ValueSource};
use tracing::warn;

use crate::gflags;

const SWITCHES: &str = "alsologtostderr colorlogtostderr enable_cxl \
    enable_metadata_cleanup_on_timeout enable_metric_reporting \
    enable_oplog enable_snapshot enable_snapshot_restore \
    log_prefix logtostderr \
    promotion_on_hit rpc_enable_tcp_no_delay \
    stop_logging_if_full_disk use_mmap_arena_allocator";

const NUMBERS: &str = "batch_oplog_retry_timeout_sec cxl_size \
    dynamic_replication_admission_qps_threshold dynamic_replication_heat_window_seconds \
    dynamic_replication_max_memory_replicas \
    global_file_segment_size \
    logbuflevel logbufsecs max_log_size max_threads \
    minloglevel \
    nof_eviction_high_watermark_ratio nof_eviction_ratio nof_heartbeat_failures_threshold \
    nof_heartbeat_interval_sec nof_heartbeat_probe_timeout_ms offload_cap_ratio \
    offloading_queue_limit oplog_batch_max_entries oplog_poll_interval_ms \
    promotion_admission_threshold promotion_max_per_heartbeat \
    promotion_queue_limit put_start_release_timeout_sec quota_bytes rpc_conn_timeout_seconds \
    rpc_thread_num snapshot_child_timeout_seconds snapshot_interval_seconds \
    snapshot_retention_count stderrthreshold v";

const TEXTS: &str = "cxl_path dynamic_replication_mode \
    log_dir max_kv_soft_pin_ttl memory_allocator mmap_arena_pool_size pod_name \
    pod_namespace root_fs_dir snapshot_backup_dir snapshot_catalog_backend_connstring \
    snapshot_catalog_backend_type snapshot_catalog_store_connstring snapshot_catalog_store_type \
    snapshot_object_store_type snapshot_payload_backend_type snapshot_payload_store_type \
    vmodule";

/// How the names of the flags about Mooncake's disk tier begin.
const ABOUT_DISKS: &str = "global_file_segment_size offload promotion_ quota_bytes root_fs_dir";
pub(super) const DISK_HINT: &str = ", whose master uses the disk of every node that has --disk-dir";

/// Those that were given.
#[derive(Debug)]
pub(super) struct Ignored(Vec<&'static str>);

impl Ignored {
    pub(super) fn warn(&self) {
        for flag in &self.0 {
            let hint = match ABOUT_DISKS
                .split_whitespace()
                .any(|it| flag.starts_with(it))
            {
                true => DISK_HINT,
                false => "",
            };
            warn!("--{flag} has no effect in kvferry{hint}");
        }
    }
}

impl clap::Args for Ignored {
    fn augment_args(command: Command) -> Command {
        let flags = |names: &'static str| {
            names
                .split_whitespace()
                .map(|name| Arg::new(name).long(name).hide(true))
        };
        let number = |flag: Arg| {
            flag.value_parser(clap::value_parser!(f64))
                .allow_negative_numbers(true)
        };
        command
            .args(flags(SWITCHES).map(|flag| gflags::boolean(flag.action(ArgAction::SetTrue))))
            .args(flags(NUMBERS).map(number))
            .args(flags(TEXTS))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Ignored {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let all = [SWITCHES, NUMBERS, TEXTS]
            .into_iter()
            .flat_map(str::split_whitespace);
        let was_given = |name: &&str| matches.value_source(name) == Some(ValueSource::CommandLine);
        Ok(Self(all.filter(was_given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}
