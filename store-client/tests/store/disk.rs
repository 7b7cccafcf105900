//! Donors with a disk behind their memory.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::PathBuf;
use std::time::Duration;

use store_client::{AsyncGetContext, Client, Error, RemoveOptions, Tier};
use store_donor::{DiskConfig, Donor};
use store_master::Master;
use te_testkit::{TIMEOUT, assert_pattern, eventually, eventually_async};
use tempfile::TempDir;

use crate::cluster::*;

/// A store of one donor.
struct Tiered {
    cluster: Cluster,
    folder: TempDir,
    pages: usize,
}

impl Tiered {
    async fn start(config: store_master::Config, pages: usize) -> Self {
        Self {
            cluster: Cluster::start(config, &[]).await,
            folder: tempfile::tempdir().unwrap(),
            pages,
        }
    }

    async fn lend(&self, disk_pages: usize) -> Donor {
        let mut config = store_donor::Config::new(self.pages * PAGE);
        config.join_timeout = TIMEOUT;
        config.outage_timeout = Some(Duration::ZERO);
        config.disk = Some(DiskConfig::new(
            self.folder.path(),
            (disk_pages * PAGE) as u64,
        ));
        Donor::start(engine().await, &self.cluster.address, config)
            .await
            .unwrap()
    }

    /// Leaves the pages of the seeds below `count` on the closed disk, in that order.
    async fn with_closed_disk(count: u64) -> Self {
        let tiered = Self::start(master_config(), 1).await;
        let donor = tiered.lend(64).await;
        for seed in 0..=count {
            store(&tiered.cluster.client, [seed], 1).await;
        }
        assert_eq!(donor.shutdown().await.lost_objects, Some(1));
        tiered
    }

    async fn restart_master(&mut self) {
        self.cluster.master.shutdown().await;
        self.cluster.master = Master::start(&self.cluster.address, master_config())
            .await
            .unwrap();
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join("kvferry-0").join(name)
    }

    fn holds(&self, file: &str, bytes: &[u8]) -> bool {
        let contents = fs::read(self.file(file)).unwrap();
        contents.windows(bytes.len()).any(|it| it == bytes)
    }
}

/// The seeds below `count` that have their page. Every other must be a miss.
async fn hits(client: &Client, count: u64) -> Vec<u64> {
    let targets = blank_pages(client, count as usize).await;
    let outcomes = client.batch_get(&keys(0..count), targets).await;
    let is_hit = |&seed: &u64| match &outcomes[seed as usize] {
        outcome if matches!(outcome.result, Err(Error::NotFound)) => false,
        outcome => {
            assert_found(outcome, seed, PAGE);
            true
        }
    };
    (0..count).filter(is_hit).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_get_serves_batches_that_are_larger_than_the_memory_and_leased() {
    let tiered = Tiered::start(leasing_config(), 4).await;
    let (_donor, client) = (tiered.lend(256).await, &tiered.cluster.client);
    store(client, 0..200, 1).await;
    check_pages(client, 0..200).await;

    let state = client
        .batch_get_submit(&keys(0..50), blank_pages(client, 50).await)
        .await;
    assert_pages(&client.batch_get_complete(state).await, 0..50);

    let context = AsyncGetContext::new(client, 8);
    let mut tokens = Vec::new();
    for first in (0..160).step_by(20) {
        let targets = blank_pages(client, 20).await;
        tokens.push((
            context.submit(&keys(first..first + 20), targets).unwrap(),
            first,
        ));
    }
    for _ in 0..tokens.len() {
        let done = context.wait_any(None).await.unwrap();
        let &(_, first) = tokens
            .iter()
            .find(|(token, _)| *token == done.token)
            .unwrap();
        assert_pages(&done.outcomes, first..first + 20);
    }

    let session = client.begin_reads(&keys([190])).await;
    let range = [(blank(client, 9).await, 100)];
    let outcome = session.batch_read(&keys([190]), [range]).await.remove(0);
    assert_pattern(190, 100, &bytes_of(&outcome.buffers));
    let stat = client.batch_stat(&keys([191])).await.remove(0).unwrap();
    assert_eq!((stat.len, stat.segments.len()), (PAGE, 1));
    assert_eq!(client.usage().await.unwrap().evictions, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stat_gives_the_tier_that_a_value_is_in() {
    let tiered = Tiered::start(master_config(), 4).await;
    let (_donor, client) = (tiered.lend(64).await, &tiered.cluster.client);
    for seed in 0..30 {
        store(client, [seed], 1).await;
    }
    let tiers = async || -> Vec<_> {
        let stats = client.batch_stat(&keys(0..30)).await;
        stats.into_iter().map(|it| it.unwrap().tier).collect()
    };
    let before = tiers().await;
    assert_eq!(before.iter().filter(|&&it| it == Tier::Memory).count(), 4);

    let cold = before.iter().position(|&it| it == Tier::Disk).unwrap();
    assert_found(&get_page(client, cold as u64).await, cold as u64, PAGE);
    assert_eq!(tiers().await[cold], Tier::Memory);
    assert_found(&get_page(client, cold as u64).await, cold as u64, PAGE);
    assert_eq!(client.disk_reads(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn objects_of_any_size_come_back_whole_from_a_fragmented_disk() {
    let tiered = Tiered::start(master_config(), 1300).await;
    let (donor, client) = (tiered.lend(2700).await, &tiered.cluster.client);
    store(client, 100..2800, 1).await;
    client
        .batch_remove(&keys((100..2800).step_by(2)), &RemoveOptions::default())
        .await;

    let lens = [1, PAGE - 1, PAGE + 1, 1299 * PAGE + 7, 70_001, 1300 * PAGE];
    for (seed, len) in (0..).zip(lens) {
        upsert(client, &key(seed), seed, len).await;
    }
    // So that they come from the file, and not from the buffer.
    donor.shutdown().await;
    let _donor = tiered.lend(2700).await;
    for (seed, len) in (0..5).zip(lens) {
        assert_found(
            &client.get(key(seed), blank(client, len).await).await,
            seed,
            len,
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_keeps_what_is_on_disk_less_what_was_removed_or_replaced_meanwhile() {
    let mut tiered = Tiered::with_closed_disk(4).await;
    tiered.cluster.add_donor(1).await;
    let client = &tiered.cluster.client.clone();
    assert_fails!(client.remove(key(1)).await, Error::NotFound);
    upsert(client, &key(2), 99, PAGE).await;
    tiered.cluster.donors.remove(0).shutdown().await;

    let donor = tiered.lend(64).await;
    assert_eq!(hits(client, 5).await, [0, 3]);

    donor.shutdown().await;
    tiered.restart_master().await;
    // A start that fails is no crash.
    let mut config = store_donor::Config::new(0);
    config.disk = Some(DiskConfig::new(tiered.folder.path(), 64 * PAGE as u64));
    assert!(
        Donor::start(engine().await, &tiered.cluster.address, config)
            .await
            .is_err()
    );
    let _donor = tiered.lend(64).await;
    assert_eq!(hits(client, 5).await, [0, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_donor_that_leaves_with_no_master_evicts_from_its_disk_only_if_that_master_would() {
    for (evict_from_disk, kept) in [(true, [1, 2]), (false, [0, 1])] {
        let mut config = master_config();
        config.evict_from_disk = evict_from_disk;
        let mut tiered = Tiered::start(config, 1).await;
        let (donor, client) = (tiered.lend(2).await, &tiered.cluster.client.clone());
        for seed in 0..3 {
            store(client, [seed], 1).await;
        }
        tiered.cluster.master.shutdown().await;
        donor.hand_over(TIMEOUT).await;

        let master = Master::start(&tiered.cluster.address, master_config()).await;
        tiered.cluster.master = master.unwrap();
        let _donor = tiered.lend(64).await;
        assert_eq!(hits(client, 3).await, kept);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crashed_disk_brings_back_no_removed_object_whichever_master_it_meets() {
    for is_same_master in [true, false] {
        let mut tiered = Tiered::with_closed_disk(3).await;
        let (donor, client) = (tiered.lend(64).await, &tiered.cluster.client.clone());
        client.remove(key(1)).await.unwrap();
        eventually_async(TIMEOUT, async || !tiered.holds("journal", key(1).as_ref())).await;
        let crashed =
            ["state", "journal"].map(|it| (tiered.file(it), fs::read(tiered.file(it)).unwrap()));
        donor.shutdown().await;
        crashed
            .into_iter()
            .for_each(|(path, bytes)| fs::write(path, bytes).unwrap());

        if !is_same_master {
            tiered.restart_master().await;
        }
        let _donor = tiered.lend(64).await;
        assert_eq!(hits(client, 3).await, [0, 2]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_costs_the_objects_that_it_touches() {
    let tiered = Tiered::with_closed_disk(8).await;
    let open = |name| {
        File::options()
            .read(true)
            .write(true)
            .open(tiered.file(name))
            .unwrap()
    };
    let flip = |file: &File, at| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, at).unwrap();
        file.write_all_at(&[byte[0] ^ 1], at).unwrap();
    };
    let (data, journal, page) = (open("data"), open("journal"), PAGE as u64);
    flip(&journal, 30);
    flip(&data, 2 * page + 77);
    data.write_all_at(&[0; 512], 4 * page + 512).unwrap();
    data.set_len(7 * page + 100).unwrap();

    let (_donor, client) = (tiered.lend(64).await, &tiered.cluster.client);
    assert_eq!(hits(client, 8).await, [1, 3, 5, 6]);
    store(client, [2], 1).await;
    check_pages(client, 1..4).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_that_was_given_less_room_keeps_what_fits_and_evicts_the_oldest() {
    let tiered = Tiered::with_closed_disk(8).await;
    let (_donor, client) = (tiered.lend(3).await, &tiered.cluster.client);
    store(client, [8], 1).await;
    store(client, [9], 1).await;
    let found = client.batch_probe(&keys(0..10)).await;
    let found: Vec<_> = (0..10)
        .filter(|&seed| matches!(found[seed], Ok(true)))
        .collect();
    assert_eq!(found, [1, 2, 8, 9]);
    assert!(fs::metadata(tiered.file("data")).unwrap().len() <= 3 * PAGE as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_that_takes_no_write_leaves_a_store_of_memory() {
    let tiered = Tiered::start(master_config(), 2).await;
    fs::create_dir(tiered.file("")).unwrap();
    symlink("/dev/full", tiered.file("data")).unwrap();
    let (_donor, client) = (tiered.lend(64).await, &tiered.cluster.client);
    for seed in 0..10 {
        store(client, [seed], 1).await;
    }
    eventually_async(TIMEOUT, async || client.usage().await.unwrap().objects == 2).await;
    assert_eq!(hits(client, 10).await, [8, 9]);
}

#[tokio::test(flavor = "multi_thread")]
async fn objects_stay_their_tenant_s_through_restarts_of_the_master_and_the_donor() {
    let mut tiered = Tiered::start(master_config(), 1).await;
    let donor = tiered.lend(64).await;
    let mut tenants = Vec::new();
    for (seed, name) in (0..).zip(["", "red", "blue"]) {
        let client = tiered.cluster.tenant(name).await;
        upsert(&client, "shared", seed, PAGE).await;
        store(&client, [seed], 1).await;
        tenants.push(client);
    }
    // The last object is in memory alone, and all are on the disk once it has been read.
    let check = async || {
        for (seed, client) in (0..).zip(&tenants) {
            assert_eq!(hits(client, 3).await, [seed]);
            let shared = client.get("shared", blank(client, PAGE).await).await;
            assert_found(&shared, seed, PAGE);
        }
    };
    tiered.restart_master().await;
    tiered.cluster.wait_for_donors(1).await;
    check().await;

    donor.shutdown().await;
    let donor = tiered.lend(64).await;
    check().await;

    donor.shutdown().await;
    tiered.restart_master().await;
    let _donor = tiered.lend(64).await;
    check().await;
}

/// The files are those of release 0.1. They must open for ever: never edit them.
#[tokio::test(flavor = "multi_thread")]
async fn a_disk_of_the_first_format_opens_whole() {
    let tiered = Tiered::start(master_config(), 1).await;
    fs::create_dir(tiered.file("")).unwrap();
    for (name, bytes) in [
        ("state", &include_bytes!("disk_format_1/state")[..]),
        ("journal", include_bytes!("disk_format_1/journal")),
        ("data", include_bytes!("disk_format_1/data")),
    ] {
        fs::write(tiered.file(name), bytes).unwrap();
    }
    let (_donor, client) = (tiered.lend(16).await, &tiered.cluster.client);
    let red = tiered.cluster.tenant("red").await;
    assert!(!red.exists("old").await.unwrap());
    let outcome = client.get("old", blank(client, 22).await).await;
    assert_eq!(outcome.result.unwrap().len, 22);
    assert_eq!(bytes_of(&outcome.buffers), b"written by release 0.1");
}

/// A store whose folder has the files that `kvferry node` of format 1 left after puts of `first`,
/// `removed` and `third`, and a remove of the second. It was then `closed` or `killed`.
async fn with_first_format(ending: &str) -> Tiered {
    let tiered = Tiered::start(master_config(), 1).await;
    let root = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/store/disk_format_1");
    fs::create_dir(tiered.file("")).unwrap();
    for name in ["state", "journal", "data"] {
        fs::copy(root.join(ending).join(name), tiered.file(name)).unwrap();
    }
    tiered
}

#[tokio::test(flavor = "multi_thread")]
async fn a_closed_disk_of_the_first_format_keeps_its_id_and_objects_wherever_its_migration_stops() {
    // A start that fails has migrated, and met no master. A crash may undo all but one file's part.
    for migrated in ["none", "state", "journal", "data"] {
        let tiered = with_first_format("closed").await;
        let before =
            ["state", "journal", "data"].map(|it| (it, fs::read(tiered.file(it)).unwrap()));
        let mut config = store_donor::Config::new(0);
        config.disk = Some(DiskConfig::new(tiered.folder.path(), 16 * PAGE as u64));
        let started = Donor::start(engine().await, &tiered.cluster.address, config).await;
        assert!(started.is_err());
        for (name, bytes) in before.iter().filter(|(name, _)| *name != migrated) {
            fs::write(tiered.file(name), bytes).unwrap();
        }

        let (_donor, client) = (tiered.lend(16).await, &tiered.cluster.client);
        let (old, new) = (&before[0].1, fs::read(tiered.file("state")).unwrap());
        assert_eq!((new[8], &new[16..24]), (2, &old[16..24]));
        for key in ["first", "third"] {
            let outcome = client.get(key, blank(client, 3000).await).await;
            assert_eq!(
                bytes_of(&outcome.buffers),
                format!("{key} ").repeat(500).as_bytes()
            );
        }
        assert!(!client.exists("removed").await.unwrap());
        eventually(TIMEOUT, || !tiered.holds("data", b"removed"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_disk_of_the_first_format_is_emptied() {
    let tiered = with_first_format("killed").await;
    assert!(tiered.holds("journal", b"removed"));
    let donor = tiered.lend(16).await;
    assert_eq!(tiered.cluster.client.usage().await.unwrap().objects, 0);
    donor.shutdown().await;
    assert!(!tiered.holds("journal", b"removed") && !tiered.holds("data", b"removed"));
}

#[tokio::test(flavor = "multi_thread")]
async fn removed_values_and_their_keys_leave_the_files_while_the_donor_runs_or_by_its_stop() {
    for stops in [false, true] {
        let tiered = Tiered::with_closed_disk(8).await;
        let (donor, client) = (tiered.lend(64).await, &tiered.cluster.client);
        let is_blank = |name| {
            fs::read(tiered.file(name))
                .unwrap()
                .iter()
                .all(|&it| it == 0)
        };
        assert!(!is_blank("data") && !is_blank("journal"));
        client.remove_all(&RemoveOptions::default()).await.unwrap();
        match stops {
            true => _ = donor.shutdown().await,
            false => eventually(TIMEOUT, || is_blank("data") && is_blank("journal")),
        }
        assert!(is_blank("data") && is_blank("journal"));
    }
}
