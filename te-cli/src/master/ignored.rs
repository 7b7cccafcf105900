//! The flags of `mooncake_master` that `kvferry master` does not act on.

use crate::ignored::{Handling, Ignored};

pub(super) const FLAGS: &[Ignored] = &[
    Ignored {
        handling: Handling::Refused("nodes lend DRAM and disks, and no CXL device; leave it out"),
        flags: "enable_cxl=false",
    },
    Ignored {
        handling: Handling::Needless("a new master rebuilds the index from the donors"),
        flags: "enable_oplog=false oplog_batch_max_entries=1024 oplog_poll_interval_ms=1000
            batch_oplog_retry_timeout_sec=180 enable_snapshot=false enable_snapshot_restore=false
            snapshot_backup_dir= snapshot_child_timeout_seconds=300 snapshot_interval_seconds=600
            snapshot_retention_count=2 snapshot_object_store_type=
            snapshot_catalog_backend_connstring= snapshot_catalog_backend_type=
            snapshot_catalog_store_connstring= snapshot_catalog_store_type=
            snapshot_payload_backend_type= snapshot_payload_store_type=",
    },
    Ignored {
        handling: Handling::Needless("every get brings its object from the disk into memory"),
        flags: "promotion_on_hit=false promotion_admission_threshold=2
            promotion_max_per_heartbeat=1 promotion_queue_limit=50000",
    },
    Ignored {
        handling: Handling::Needless("a revoked put frees its space once its writer is fenced"),
        flags: "put_start_release_timeout_sec=600",
    },
    Ignored {
        handling: Handling::Needless("a node that starts takes over the records of a dead one"),
        flags: "enable_metadata_cleanup_on_timeout=false",
    },
    Ignored {
        handling: Handling::Tuning,
        flags: "cxl_path=/dev/dax0.0 cxl_size=8589934592 dynamic_replication_mode=off
            dynamic_replication_admission_qps_threshold=0.8
            dynamic_replication_heat_window_seconds=10 dynamic_replication_max_memory_replicas=2
            enable_metric_reporting=true memory_allocator=offset
            mmap_arena_pool_size=8589934592 use_mmap_arena_allocator=false
            nof_eviction_high_watermark_ratio=0.9 nof_eviction_ratio=0.05
            nof_heartbeat_failures_threshold=3 nof_heartbeat_interval_sec=10
            nof_heartbeat_probe_timeout_ms=1000 offload_cap_ratio=0.5 offloading_queue_limit=50000
            pod_name= pod_namespace= rpc_conn_timeout_seconds=0 rpc_enable_tcp_no_delay=true",
    },
];
