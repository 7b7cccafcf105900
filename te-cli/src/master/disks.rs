//! The flags that give a disk to the donors that have none.

use std::{
    env,
    path::{self, Component, Path},
};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use store_master::DiskGrant;

use crate::gflags::{self, given};

/// Mooncake's default, and its word for no limit.
const UNLIMITED: u64 = i64::MAX as u64;
const LEAST_LIMIT: ByteSize = ByteSize::kib(64);

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case")]
pub(super) struct DiskGrantFlags {
    /// Donors with no disk of their own get one under this folder, which their hosts must have
    #[arg(long, value_name = "FOLDER")]
    root_fs_dir: Option<String>,
    /// The most that each of those disks takes [default: what its file system can spare]
    #[arg(long, value_name = "SIZE", value_parser = limit)]
    quota_bytes: Option<u64>,
    /// The most that they take of that folder together
    #[arg(long, value_name = "SIZE", value_parser = limit)]
    global_file_segment_size: Option<u64>,
}

impl DiskGrantFlags {
    pub(super) fn use_cluster_id(&self) -> bool {
        given(&self.root_fs_dir).is_some()
    }

    pub(super) fn grant(&self, cluster: &str) -> Result<Option<DiskGrant>> {
        for name in ["MOONCAKE_ENABLE_DFS", "MOONCAKE_DFS_ENABLED"] {
            if env::var(name).is_ok_and(|it| gflags::truth(it.trim()) == Some(true)) {
                bail!("kvferry cannot honour {name}: unset it, and give --root_fs_dir");
            }
        }
        let [disk_bytes, total_bytes] = [self.quota_bytes, self.global_file_segment_size]
            .map(|limit| limit.filter(|it| (1..UNLIMITED).contains(it)));
        let Some(root) = given(&self.root_fs_dir) else {
            ensure!(
                disk_bytes.or(total_bytes).is_none(),
                "--quota_bytes and --global_file_segment_size would limit nothing without \
                 --root_fs_dir; limit a donor's own disk with --disk-capacity or \
                 MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES"
            );
            return Ok(None);
        };
        let mut parts = Path::new(cluster).components();
        ensure!(
            parts.all(|it| matches!(it, Component::Normal(_))),
            "the cluster's name {cluster:?} is no folder within --root_fs_dir"
        );
        let folder = path::absolute(root)?.join(cluster);
        let folder = folder.to_str().context("--root_fs_dir must be UTF-8")?;
        let mut grant = DiskGrant::new(folder);
        (grant.disk_bytes, grant.total_bytes) = (disk_bytes, total_bytes);
        Ok(Some(grant))
    }
}

fn limit(text: &str) -> Result<u64, String> {
    let size = (text.parse().map(ByteSize).or_else(|_| text.parse())).ok();
    let size = size.filter(|&it| it == ByteSize(0) || it >= LEAST_LIMIT);
    (size.map(|it| it.as_u64()))
        .ok_or_else(|| format!("give at least {LEAST_LIMIT}, or 0 for no limit"))
}
