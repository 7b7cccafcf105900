//! Nodes with a disk, through crashes, restarts and damage.

mod granted;
mod migration;
mod orphans;
mod space;

use std::{
    fs,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use store_client::{Client, Error, PutOptions};
use te_testkit::{Port, Process, TIMEOUT, assert_pattern, eventually, eventually_async, pattern};
use tempfile::TempDir;
use transfer_engine::{Access, Buffer, Engine, EngineConfig};

use crate::{
    failure,
    kvferry::{command, report, serve},
    master::ask,
};

const BLOCK: usize = 16 << 10;
/// The blocks that a node's memory holds.
const IN_MEMORY: u64 = 8;
const NODE: &str = "node --protocol=tcp --capacity=128KiB --hand-over-timeout=0";

/// A master with a roster, a client, and a folder for one node at a time.
struct Store {
    master: Process,
    client: Client,
    ports: [Port; 2],
    folder: TempDir,
}

impl Store {
    async fn start() -> Self {
        let (ports, folder) = ([Port::reserve(), Port::reserve()], TempDir::new().unwrap());
        let master = start_master(&ports, folder.path());
        let engine = Engine::start(EngineConfig::default()).await.unwrap();
        let address = ports[0].address().to_string();
        let client = Client::connect(engine, &address, Default::default());
        Self {
            master,
            client: client.await.unwrap(),
            ports,
            folder,
        }
    }

    fn node_line(&self) -> String {
        let (master, disk) = (self.ports[0].address(), self.folder.path().join("disk"));
        format!(
            "{NODE} --master={master} --disk-dir={} --disk-capacity=64MiB",
            disk.display()
        )
    }

    fn start_node(&self) -> Process {
        serve(&self.node_line()).0
    }

    /// A node with memory for 256 blocks, and the default time to hand them over.
    fn start_large_node(&self) -> Process {
        serve(&self.node_line().replace(NODE, "node --capacity=4MiB")).0
    }

    fn data_file(&self) -> PathBuf {
        self.folder.path().join("disk/kvferry-0/data")
    }

    async fn block(&self) -> Buffer {
        self.client
            .engine()
            .allocate(BLOCK, Access::Local)
            .await
            .unwrap()
    }

    /// Gives each key the pattern that its number and `version` decide.
    async fn put(&self, keys: Range<u64>, version: u64) {
        for key in keys {
            let mut value = self.block().await;
            pattern(seed(key, version), 0, value.bytes_mut().unwrap());
            let (name, options) = ([key.to_string()], PutOptions::default().replace(true));
            let mut puts = self.client.batch_put(&name, [value], &options).await;
            puts.remove(0).result.unwrap();
        }
    }

    /// How many of `keys` have a value. Each must be of `version`, in every byte.
    async fn hits(&self, keys: Range<u64>, version: u64) -> u64 {
        let mut hits = 0;
        for key in keys {
            let get = self.client.get(key.to_string(), self.block().await).await;
            if !matches!(get.result, Err(Error::NotFound)) {
                assert_eq!(get.result.unwrap().len, BLOCK);
                assert_pattern(seed(key, version), 0, get.buffers[0].bytes().unwrap());
                hits += 1;
            }
        }
        hits
    }

    async fn remove(&self, keys: Range<u64>) {
        for key in keys {
            self.client.remove(key.to_string()).await.unwrap();
        }
    }

    fn metric(&self, name: &str) -> f64 {
        let (_, page) = ask(&self.ports[1], "GET /metrics");
        let value = page.lines().find_map(|line| line.strip_prefix(name));
        value.map_or(0.0, |it| it.trim().parse().unwrap())
    }
}

fn seed(key: u64, version: u64) -> u64 {
    (version << 32) | key
}

fn start_master(ports: &[Port; 2], folder: &Path) -> Process {
    let [rpc, admin] = ports.each_ref().map(Port::number);
    let roster = folder.join("roster");
    let line = format!(
        "master -port={rpc} -metrics_port={admin} -default_kv_lease_ttl=0 -roster_file={}",
        roster.display()
    );
    serve(&line).0
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_killed_while_writing_serves_what_reached_its_disk_and_nothing_outdated() {
    let store = Store::start().await;
    let mut node = store.start_node();
    store.put(0..60, 1).await;
    store.put(0..10, 2).await;
    let data = fs::File::open(store.data_file()).unwrap();
    let has_grown = async || {
        let mut block = [0; 64];
        data.read_exact_at(&mut block, 150 * BLOCK as u64).unwrap();
        block != [0; 64]
    };
    tokio::select! {
        () = store.put(60..u64::MAX, 1) => unreachable!(),
        () = async {
            eventually_async(TIMEOUT, has_grown).await;
            // So late that the disk is likely to keep the old bytes whole.
            store.remove(10..20).await;
            store.put(20..30, 2).await;
            node.kill();
        } => {}
    }
    store.remove(30..40).await;

    let _node = store.start_node();
    assert_eq!(store.hits(0..10, 2).await, 10);
    assert_eq!(store.hits(10..20, 1).await, 0);
    // The last of these were only in memory, and must not give way to their first values.
    store.hits(20..30, 2).await;
    assert_eq!(store.hits(30..40, 1).await, 0);
    assert_eq!(store.hits(40..100, 1).await, 60);
    assert!(store.hits(100..400, 1).await >= 30);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_only_node_saves_its_memory_to_its_disk_on_sigterm() {
    let store = Store::start().await;
    let mut node = store.start_large_node();
    store.put(0..400, 1).await;
    assert!(node.terminate().success());
    node.wait_for_line("objects lost with their only copy: 0");

    let _node = store.start_large_node();
    assert_eq!(store.hits(0..400, 1).await, 400);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_stops_after_its_master_saves_its_memory_and_brings_back_nothing_outdated() {
    let mut store = Store::start().await;
    let mut node = store.start_large_node();
    store.put(0..400, 1).await;
    store.put(380..390, 2).await;
    assert!(store.master.terminate().success());
    assert!(node.terminate().success());
    node.wait_for_line("objects lost with their only copy: 0");

    store.master = start_master(&store.ports, store.folder.path());
    let keys: Vec<_> = (390..400).map(|key: u64| key.to_string()).collect();
    for removed in store.client.batch_remove(&keys, &Default::default()).await {
        assert!(matches!(removed, Err(Error::NotFound)), "{removed:?}");
    }
    let _node = store.start_large_node();
    assert_eq!(store.hits(0..380, 1).await, 380);
    assert_eq!(store.hits(380..390, 2).await, 10);
    assert_eq!(store.hits(390..400, 1).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_outlasts_an_orderly_restart_of_its_node_and_the_master() {
    let mut store = Store::start().await;
    let mut node = store.start_node();
    store.put(0..50, 1).await;
    store.remove(0..5).await;
    assert!(node.terminate().success());
    assert!(store.master.terminate().success());

    store.master = start_master(&store.ports, store.folder.path());
    let _node = store.start_node();
    let on_disk = 45 - IN_MEMORY;
    let (status, _) = report(&format!("status --master={}", store.ports[0].address()));
    for part in [&status, &status["donors"][0]] {
        assert_eq!(part["disk_used_bytes"], on_disk * BLOCK as u64);
        assert_eq!(part["disk_capacity_bytes"], 64 << 20);
    }
    let (_, page) = ask(&store.ports[1], "GET /");
    assert_eq!(
        page.matches("592.0 KiB of 64.0 MiB (0.9%)").count(),
        2,
        "{page}"
    );
    assert_eq!(store.hits(0..5, 1).await, 0);
    assert_eq!(store.hits(5..50, 1).await, on_disk);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flipped_bit_costs_one_miss_and_a_warning_and_puts_go_on() {
    let store = Store::start().await;
    let mut node = store.start_node();
    store.put(0..20 + IN_MEMORY, 1).await;
    assert!(node.terminate().success());
    let mut data = fs::read(store.data_file()).unwrap();
    data[7 * BLOCK + 99] ^= 4;
    fs::write(store.data_file(), data).unwrap();

    let mut node = store.start_node();
    assert_eq!(store.hits(0..20, 1).await, 19);
    let warning = node.wait_for_line("checksum");
    assert!(warning.contains("WARN"), "{warning}");
    eventually(TIMEOUT, || {
        store.metric("master_disk_failures_total") == 1.0
            && store.metric("master_disk_loaded_bytes_total") == (19 * BLOCK) as f64
    });
    store.put(0..20, 2).await;
    assert_eq!(store.hits(0..20, 2).await, 20);
}

#[test]
fn a_replay_with_little_memory_and_a_disk_hits_all_that_it_can_and_leaves_no_files() {
    let folder = TempDir::new().unwrap();
    let hits = |flags: &str| {
        let (report, _) = report(&format!("replay --requests=60 {flags}"));
        assert_eq!(report["refused_blocks"], 0);
        report["hit_blocks"].as_u64().unwrap()
    };
    let disk = format!(
        "--disk-dir={} --disk-capacity=256MiB",
        folder.path().display()
    );
    let unlimited = hits("--capacity=256MiB");
    assert!(hits("--capacity=256KiB") < unlimited * 3 / 4);
    assert_eq!(hits(&format!("--capacity=256KiB {disk}")), unlimited);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    let mut long = Process::spawn(command(&format!("replay --capacity=256KiB {disk}")));
    long.wait_for_line("started a store");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(long.terminate().code(), Some(1));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_disk_that_cannot_be_had_is_refused_with_the_cause() {
    let (_master, master) = serve("master --rpc_port=0 --metrics_port=0");
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("file"), "").unwrap();
    let (disk, under_file) = (folder.path().join("disk"), folder.path().join("file/disk"));
    let (disk, under_file) = (disk.to_str().unwrap(), under_file.to_str().unwrap());
    for command in [&format!("{NODE} --master={master}"), "replay --requests=1"] {
        let unmakeable = format!("--disk-dir={under_file} --disk-capacity=1MiB");
        for (flags, code, causes) in [
            (
                "--disk-capacity=1MiB".to_owned(),
                2,
                ["required", "--disk-dir"],
            ),
            (
                format!("--disk-dir={disk} --disk-capacity=4095"),
                2,
                ["--disk-capacity", "4KiB"],
            ),
            (unmakeable, 1, [under_file, "Not a directory"]),
        ] {
            let log = failure(&format!("{command} {flags}"), code);
            assert!(causes.iter().all(|it| log.contains(it)), "{log}");
        }
    }
    let log = failure(
        &format!("replay --disk-dir={disk} --disk-capacity=4KiB --requests=1"),
        1,
    );
    assert!(log.contains("raise --disk-capacity"), "{log}");
}
