//! The flags by which Mooncake's users keep their objects, and keep them near.

use tempfile::TempDir;

use crate::{failure, pool::Master};

const NEVER_EVICT: &str = "--eviction_high_watermark_ratio=1.0 --eviction_ratio=0.0";
const ONLY_TO_DISK: &str =
    "--enable_offload=true --offload_on_evict=true --offload_force_evict=false";

/// No lease keeps what the flags would not, and none of them is said to be idle.
fn master(flags: &str) -> Master {
    let master = Master::start(&format!("--default_kv_lease_ttl=0 {flags}"));
    let log = master.process.output();
    assert!(!log.contains("no effect"), "{log}");
    master
}

fn disk(folder: &TempDir, capacity: &str) -> String {
    format!(
        "--disk-dir={} --disk-capacity={capacity}",
        folder.path().display()
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_that_never_evicts_refuses_what_does_not_fit() {
    let master = master(NEVER_EVICT);
    let (_node, user) = (master.node("--capacity=32MiB"), master.user("").await);
    let stored = user.put(0..60).await;
    assert_eq!(stored, Vec::from_iter(0..32));
    assert_eq!(user.hits(0..60).await, stored);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_node_s_disk_takes_what_leaves_the_memory_of_any() {
    let (master, folder) = (master(ONLY_TO_DISK), TempDir::new().unwrap());
    let with_disk = format!("--capacity=32MiB {}", disk(&folder, "256MiB"));
    let _nodes = ["--capacity=32MiB", &with_disk].map(|flags| master.node(flags));
    let user = master.user("").await;
    let stored = user.put(0..160).await;
    assert_eq!(stored.len(), 160);
    assert_eq!(user.hits(0..160).await, stored);
}

#[tokio::test(flavor = "multi_thread")]
async fn with_no_disk_only_forced_eviction_makes_room() {
    for (flags, stored) in [("", 4), ("--offload_force_evict=true", 10)] {
        let master = master(&format!("{ONLY_TO_DISK} {flags}"));
        let (_node, user) = (master.node("--capacity=4MiB"), master.user("").await);
        assert_eq!(user.put(0..10).await.len(), stored);
        assert_eq!(user.hits(0..10).await.len(), 4);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_that_may_not_evict_keeps_its_objects() {
    let (master, folder) = (
        master("--enable_disk_eviction=false"),
        TempDir::new().unwrap(),
    );
    let _node = master.node(&format!("--capacity=1MiB {}", disk(&folder, "4MiB")));
    let user = master.user("").await;
    assert_eq!(user.put(0..12).await.len(), 12);
    assert_eq!(user.hits(0..4).await, [0, 1, 2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn local_first_keeps_puts_on_their_writer_s_host() {
    let master = master("--allocation_strategy=local_first");
    let hosts = ["127.0.0.2", "127.0.0.3"];
    let nodes = hosts.map(|host| master.node(&format!("--capacity=48MiB --listen={host}")));
    for (host, (_, node)) in hosts.iter().zip(&nodes) {
        let user = master.user_on(host, host).await;
        let keys: Vec<_> = user.put(0..40).await.iter().map(u64::to_string).collect();
        let stats = user.0.batch_stat(&keys).await;
        let segments: Vec<_> = stats
            .into_iter()
            .flat_map(|it| it.unwrap().segments)
            .collect();
        assert_eq!(segments, vec![node.clone(); 40]);
    }
}

#[test]
fn a_flag_that_would_not_do_what_it_says_is_warned_of_or_refused() {
    let log = Master::start("--allocation_strategy=free_ratio_first")
        .process
        .output();
    assert!(log.contains("--allocation_strategy has no effect"), "{log}");
    assert!(failure("master --allocation_strategy=nearest", 2).contains("--allocation_strategy"));
    assert!(failure("master --offload_on_evict", 1).contains("without --enable_offload"));
}
