//! What a donor spends on each key, counted at the allocator.

use std::alloc::System;
use std::ops::Range;
use std::process::Command;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use store_protocol::{Extent, Orders, Spill};
use te_testkit::{TIMEOUT, eventually};
use transfer_engine::{Access, Buffer};

use super::*;
use crate::core::Core;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const KEY_BYTES: usize = 68;
const MAX_BYTES_PER_KEY: usize = 200;

/// What glibc adds to an allocation, at most.
const ALLOCATION_OVERHEAD: usize = 24;

/// The keys that come or go between two counts.
const STEP: usize = 500;
const KEYS: usize = 16 * STEP;
const CAPACITY: u64 = 1 << 40;

/// A data file that keeps nothing.
struct NullFile;

impl DiskFile for NullFile {
    fn len(&self) -> io::Result<u64> {
        Ok(0)
    }

    fn read(&self, _: &mut [u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::UnexpectedEof.into())
    }

    fn write(&self, _: &[u8], _: u64) -> io::Result<()> {
        Ok(())
    }

    fn erase_some(&self, range: Range<u64>) -> io::Result<u64> {
        Ok(range.end)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

/// A donor's core and disk, and the master's part in them.
struct Rig {
    core: Core,
    disk: Disk,
    memory: LentMemory,
    sequence: u64,
    /// As after some hours of use, since longer numbers take more room.
    serial: u64,
}

impl Rig {
    fn open(path: &Path) -> Self {
        let folder = Folder::claim_within(path, Duration::from_secs(60)).unwrap();
        let (journal, _) = folder.open_files().unwrap();
        let (config, space) = (DiskConfig::new(path, CAPACITY), Space::fixed(CAPACITY));
        let (journal, data, index) = (Arc::new(journal), Arc::new(NullFile), Default::default());
        let (disk, contents) = Disk::start(config, folder, journal, data, space, index).unwrap();
        Self {
            core: Core::from_disk(contents),
            disk,
            memory: LentMemory::new(Buffer::allocate(1, Access::ReadWrite).unwrap()),
            sequence: 0,
            serial: 1 << 32,
        }
    }

    fn issue(&mut self) -> Id {
        self.serial += 1;
        let (epoch, serial) = (u64::MAX / 3, self.serial);
        Id { epoch, serial }
    }

    async fn obey(&mut self, orders: Orders) {
        self.sequence += 1;
        let orders = Orders {
            sequence: self.sequence,
            fence_below: Some(self.issue()),
            ..orders
        };
        let effects = self.core.obey(Duration::ZERO, Duration::ZERO, orders);
        let effects = effects.unwrap();
        self.disk.forget(&effects.forgotten_on_disk);
        let deadline = Instant::now() + Duration::from_secs(60);
        let dropped = self.disk.spill(effects.spills, &mut self.memory, deadline);
        assert_eq!(dropped.await, []);
        self.disk.flush().await;
        self.disk.sync().await.unwrap();
    }

    /// Puts a key for each of the disk's `blocks`, and leaves it there or else in memory.
    async fn put(&mut self, blocks: &[usize], is_on_disk: bool) -> Vec<Id> {
        let (mut orders, mut placements) = (Orders::default(), Vec::new());
        let extent = |addr, len| vec![Extent { addr, len }];
        for &block in blocks {
            let source = Commit {
                version: self.issue(),
                placement: self.issue(),
                key: vec![b'k'; KEY_BYTES].into(),
                len: 1,
                extents: extent(self.memory.region().addr(), 1),
                replicas: 1,
                ..Commit::default()
            };
            let mut placement = source.placement;
            if is_on_disk {
                placement = self.issue();
                let addr = CAPACITY / 2 + block as u64 * DISK_BLOCK_BYTES;
                let copy = Commit {
                    placement,
                    extents: extent(addr, DISK_BLOCK_BYTES),
                    is_on_disk,
                    ..source.clone()
                };
                let source = source.placement;
                orders.spills.push(Spill { source, copy });
                orders.forgets.push(source);
            }
            orders.commits.push(source);
            placements.push(placement);
        }
        self.obey(orders).await;
        placements
    }

    async fn forget(&mut self, forgets: Vec<Id>) {
        let orders = Orders {
            forgets,
            ..Orders::default()
        };
        self.obey(orders).await;
    }

    /// Waits for the disk's threads too, since what they free would count against the next rig.
    async fn close(self) {
        self.disk.close().await;
        eventually(TIMEOUT, || !has_disk_threads());
    }

    fn bytes_per_key(&self, empty: usize) -> usize {
        (heap_bytes() - empty) / self.core.usage().copies
    }
}

fn has_disk_threads() -> bool {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let mut names = threads.flat_map(|it| std::fs::read_to_string(it.path().join("comm")));
    names.any(|name| name.starts_with("kvferry-"))
}

fn heap_bytes() -> usize {
    let stats = ALLOCATOR.stats();
    let allocations = stats.allocations - stats.deallocations;
    stats.bytes_allocated - stats.bytes_deallocated + allocations * ALLOCATION_OVERHEAD
}

fn resident_bytes() -> usize {
    te_testkit::status_kib(std::process::id(), "RssAnon") << 10
}

/// The allocator's count leaves out the holes between allocations, so those have to be few.
fn check_holes() {
    let (heap, resident) = (heap_bytes(), resident_bytes());
    let copy = |serial| Commit {
        placement: Id { epoch: 1, serial },
        key: vec![b'k'; KEY_BYTES].into(),
        ..Commit::default()
    };
    let _manifest: Manifest = (0..100_000).map(copy).collect();
    let (heap, resident) = (heap_bytes() - heap, resident_bytes() - resident);
    assert!(resident < heap + heap / 3, "{resident} bytes for {heap}");
}

/// The bytes for each key at every step, as a donor fills, replaces keys at random, loses most of
/// them at random, and starts again.
async fn measure(is_on_disk: bool) -> Vec<usize> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("only");
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[0; 32]);
    let (mut held, mut figures) = (Vec::with_capacity(KEYS), Vec::with_capacity(100));
    let mut rig = Rig::open(&path);
    let empty = heap_bytes();
    for step in 0..KEYS / STEP * 3 - 3 {
        let mut blocks = Vec::from_iter(held.len()..held.len() + STEP);
        if step >= KEYS / STEP {
            let victim = |_| held.swap_remove(rng.next_u32() as usize % held.len());
            let forgets;
            (forgets, blocks) = (0..STEP).map(victim).unzip();
            rig.forget(forgets).await;
        }
        if step < KEYS / STEP * 2 {
            let placements = rig.put(&blocks, is_on_disk).await;
            held.extend(
                placements
                    .into_iter()
                    .zip(&blocks)
                    .map(|(id, &at)| (id, at)),
            );
        }
        drop(blocks);
        figures.push(rig.bytes_per_key(empty));
    }
    rig.close().await;
    if is_on_disk {
        let rig = Rig::open(&path);
        assert_eq!(rig.core.usage().copies, 3 * STEP);
        figures.push(rig.bytes_per_key(empty));
    }
    figures
}

#[tokio::test]
async fn a_key_of_68_bytes_costs_under_200_in_memory_and_on_disk_at_every_fill() {
    // The allocator counts for the whole process, so the test needs one to itself.
    const IS_ALONE: &str = "KVFERRY_TEST_IS_ALONE";
    if std::env::var_os(IS_ALONE).is_none() {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        alone.args(["footprint", "--nocapture"]).env(IS_ALONE, "1");
        return assert!(alone.status().unwrap().success());
    }
    check_holes();
    for is_on_disk in [false, true] {
        let figures = measure(is_on_disk).await;
        println!("on disk: {is_on_disk}; bytes for each key: {figures:?}");
        let allowed = KEY_BYTES..MAX_BYTES_PER_KEY;
        assert!(figures.iter().all(|it| allowed.contains(it)));
    }
}
