//! The disks that a master gives with `--root_fs_dir`.

use std::{fs, path::Path};

use te_testkit::{TIMEOUT, eventually};
use tempfile::TempDir;

use crate::{
    failure,
    master::ask,
    pool::{MIB, Master},
};

const NODE: &str = "--capacity=2MiB --hand-over-timeout=0";

fn start_master(root: &TempDir, flags: &str) -> Master {
    Master::start(&format!("--root_fs_dir={} {flags}", root.path().display()))
}

/// The length of each disk's data under `folder`.
fn disks(folder: &Path) -> Vec<u64> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let of = |it: fs::DirEntry| match it.file_name() == "data" {
        true => vec![it.metadata().unwrap().len()],
        false => disks(&it.path()),
    };
    entries.flat_map(of).collect()
}

fn shows(master: &Master, lines: &[String]) -> bool {
    let page = ask(&master.admin, "GET /metrics").1;
    lines.iter().all(|line| page.lines().any(|it| it == line))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_with_no_disk_gets_one_which_mooncakes_metrics_describe() {
    let root = TempDir::new().unwrap();
    let master = start_master(&root, "--cluster_id=blue --quota_bytes=16MiB");
    assert!(!master.process.output().contains("no effect"));
    let _node = master.node(NODE);
    assert_eq!(disks(&root.path().join("blue")), [15 << 20]);

    let user = master.user("").await;
    assert_eq!(user.put(0..6).await.len(), 6);
    eventually(TIMEOUT, || {
        shows(
            &master,
            &[format!("master_allocated_file_size_bytes {}", 4 * MIB)],
        )
    });
    // The last two puts are in memory.
    assert_eq!(user.hits(4..7).await, [4, 5]);
    assert_eq!(user.hits(0..3).await, [0, 1, 2]);
    let expected = [
        ("total_get_nums_", 6),
        ("valid_get_nums_", 5),
        ("mem_cache_hit_nums_", 2),
        ("mem_cache_hit_bytes_total", 2 * MIB),
        ("file_cache_hit_nums_", 3),
        ("file_cache_hit_bytes_total", 3 * MIB),
        ("master_total_file_capacity_bytes", 15 * MIB),
    ];
    let expected = expected.map(|(name, value)| format!("{name} {value}"));
    eventually(TIMEOUT, || shows(&master, &expected));

    let _successor = master.node(&format!("{NODE} --take-over"));
    assert_eq!(user.hits(0..6).await.len(), 6);
}

#[test]
fn the_disks_share_the_limit_on_their_folder_and_one_of_a_nodes_own_is_left_alone() {
    let (root, own) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let master = start_master(&root, "--global_file_segment_size=32MiB");
    let flags = format!("--disk-dir={} --disk-capacity=1MiB", own.path().display());
    let _nodes = ["", "", "", &flags].map(|flags| master.node(&format!("{NODE} {flags}")));
    assert_eq!(disks(own.path()), [1 << 20]);
    eventually(TIMEOUT, || {
        let disks = disks(root.path());
        assert!(
            disks.len() == 3 && disks.iter().sum::<u64>() <= 32 << 20,
            "{disks:?}"
        );
        disks.iter().all(|&it| it >= 2 << 20)
    });
}

#[test]
fn a_disk_or_a_limit_that_cannot_be_had_stops_the_start() {
    let master = Master::start("--root_fs_dir=/dev/null/cache");
    let log = failure(&format!("node --master={} {NODE}", master.address), 1);
    assert!(log.contains("/dev/null/cache"), "{log}");
    for line in [
        "master --quota_bytes=1GiB",
        "master --global_file_segment_size=1GiB",
        "MOONCAKE_ENABLE_DFS=1 master",
        "master --root_fs_dir=/dev/null --cluster_id=../blue",
        "master --root_fs_dir=/dev/null --cluster_id=/blue",
    ] {
        assert!(failure(line, 1).contains("--root_fs_dir"));
    }
}
