//! A take-over while clients read, replace and remove.

use std::{
    env,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use store_client::{Client, RemoveOptions};
use te_testkit::eventually_async;
use tokio::task::{block_in_place, spawn_blocking};

use super::*;

const LONGEST_GET: Duration = Duration::from_secs(2);

/// The keys past the objects, which the writer keeps changing.
const CHURN: u64 = 2 * BATCH;

/// Each has a [`BLOCK`].
fn objects() -> u64 {
    env::var("KVFERRY_TEST_OBJECTS").map_or(4096, |it| it.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn no_object_in_memory_is_lost_and_no_get_waits_long() {
    let bytes = objects() * BLOCK as u64;
    let store = Store::start(&format!("--capacity={}", bytes + (16 << 20))).await;
    replace_under_load(&store).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_object_on_disk_is_lost_and_no_get_waits_long() {
    let bytes = objects() * BLOCK as u64;
    let (memory, disk) = (bytes / 4, 2 * bytes);
    let flags = format!("--capacity={memory} --disk-dir=DISK --disk-capacity={disk}");
    replace_under_load(&Store::start(&flags).await).await;
}

/// The master confirms a put with the next, so the old node always has one that is only prepared.
#[tokio::test(flavor = "multi_thread")]
async fn puts_around_the_switch_are_known_to_a_later_master() {
    let (port, folder) = (Port::reserve(), TempDir::new().unwrap());
    let (path, number) = (folder.path().display(), port.number());
    let master_line = format!("XDG_STATE_HOME={path} master --port={number} --metrics_port=0");
    let (mut master, address) = serve(&master_line);
    let node = format!("node --master={address} --capacity=64MiB");
    let (_old, client) = (serve(&node), connect(&address, "tcp").await);

    let successor = spawn_blocking(move || serve(&format!("{node} --take-over")));
    let mut keys = Vec::new();
    while !successor.is_finished() {
        let key = keys.len().to_string();
        let value = Buffer::allocate(64, Access::Local).unwrap();
        client.put(&key, value).await.result.unwrap();
        keys.push(key);
    }
    let _new = successor.await.unwrap();

    master.kill();
    let _master = serve(&master_line);
    let has_all = async || {
        client
            .batch_exists(&keys)
            .await
            .iter()
            .all(|it| matches!(it, Ok(true)))
    };
    eventually_async(TIMEOUT, has_all).await;
}

async fn replace_under_load(store: &Store) {
    let (old, objects) = (serve(&store.node).0, objects());
    put(&store.client, 0..objects, 0).await;

    let is_over = Arc::new(AtomicBool::new(false));
    let mut readers = Vec::new();
    for protocols in ["local,tcp", "tcp"] {
        let client = connect(&store.address, protocols).await;
        readers.push(tokio::spawn(read(client, objects, is_over.clone())));
    }
    let writer = tokio::spawn(write(store.client.clone(), objects, is_over.clone()));
    let started = Instant::now();
    let (new, _) = block_in_place(|| store.replace(old, ""));
    let took = started.elapsed();
    is_over.store(true, Relaxed);

    let rounds = writer.await.unwrap();
    println!(
        "{}\n{objects} objects, replaced in {took:.1?} under {rounds} rounds of writes",
        new.output()
    );
    for reader in readers {
        let (gets, longest) = reader.await.unwrap();
        println!("{gets} gets of {BATCH} keys, the longest in {longest:.2?}");
        assert!(gets > 0 && longest <= LONGEST_GET);
    }
    check(&store.client, 0..objects, 0).await;
}

/// Returns the number of gets, and the longest time that one took.
async fn read(client: Client, objects: u64, is_over: Arc<AtomicBool>) -> (u64, Duration) {
    let (mut gets, mut longest, mut rng) = (0, Duration::ZERO, fastrand::Rng::with_seed(objects));
    while !is_over.load(Relaxed) {
        let (first, started) = (rng.u64(..=objects - BATCH), Instant::now());
        check(&client, first..first + BATCH, 0).await;
        (gets, longest) = (gets + 1, longest.max(started.elapsed()));
    }
    (gets, longest)
}

async fn write(client: Client, first: u64, is_over: Arc<AtomicBool>) -> u64 {
    let mut version = 0;
    while !is_over.load(Relaxed) {
        version += 1;
        put(&client, first..first + CHURN, version).await;
        check(&client, first..first + CHURN, version).await;
        let (names, ..) = batches(first..first + BATCH).next().unwrap();
        let removed = client.batch_remove(&names, &RemoveOptions::default()).await;
        removed.into_iter().for_each(Result::unwrap);
        let found = client.batch_exists(&names).await;
        assert!(found.into_iter().all(|it| !it.unwrap()));
    }
    version
}
