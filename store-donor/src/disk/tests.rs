//! A whole disk, on files that lose power.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};
use store_protocol::Extent;
use tempfile::TempDir;
use transfer_engine::{Access, Buffer, Memory};

use super::*;

const BLOCK: u64 = DISK_BLOCK_BYTES;
const BLOCKS: u64 = 12;
const SECTOR: usize = 512;
const TIMEOUT: Duration = Duration::from_secs(60);

/// A file whose writes are durable only once they are synced.
#[derive(Default)]
struct SimulatedFile {
    image: Mutex<Image>,
    is_stalled: AtomicBool,
    hangs_on_reads: AtomicBool,
    has_begun_a_read: AtomicBool,
    is_full: AtomicBool,
    fails_to_sync: AtomicBool,
}

#[derive(Clone, Default)]
struct Image {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
}

fn overwrite(file: &mut Vec<u8>, at: usize, bytes: &[u8]) {
    file.resize(file.len().max(at + bytes.len()), 0);
    file[at..][..bytes.len()].copy_from_slice(bytes);
}

fn wait_while(flag: &AtomicBool) {
    while flag.load(SeqCst) {
        thread::sleep(Duration::from_millis(1));
    }
}

impl DiskFile for SimulatedFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.image.lock().cached.len() as u64)
    }

    fn read(&self, into: &mut [u8], at: u64) -> io::Result<()> {
        self.has_begun_a_read.store(true, SeqCst);
        wait_while(&self.hangs_on_reads);
        let image = self.image.lock();
        io::Read::read_exact(&mut image.cached.get(at as usize..).unwrap_or(&[]), into)
    }

    fn write(&self, bytes: &[u8], at: u64) -> io::Result<()> {
        wait_while(&self.is_stalled);
        let (mut image, at) = (self.image.lock(), at as usize);
        if self.is_full.load(SeqCst) && at + bytes.len() > image.cached.len() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        overwrite(&mut image.cached, at, bytes);
        image.unsynced.push((at, bytes.to_vec()));
        Ok(())
    }

    fn erase_some(&self, range: Range<u64>) -> io::Result<u64> {
        self.write_zeros(range.clone()).map(|()| range.end)
    }

    fn sync(&self) -> io::Result<()> {
        if self.fails_to_sync.load(SeqCst) {
            return Err(io::Error::other("a bad sector"));
        }
        let mut image = self.image.lock();
        image.durable = image.cached.clone();
        image.unsynced.clear();
        Ok(())
    }
}

impl SimulatedFile {
    /// What a killed process leaves.
    fn after_kill(&self) -> Self {
        Self {
            image: self.image.lock().clone().into(),
            ..Self::default()
        }
    }

    /// Keeps, loses or tears each unsynced write.
    fn after_power_cut(&self, rng: &mut TestRng) -> Self {
        let cut = self.after_kill();
        let mut image = cut.image.lock();
        for (at, bytes) in mem::take(&mut image.unsynced) {
            let (fate, grain) = (rng.next_u32() % 3, SECTOR.min(bytes.len().div_ceil(3)));
            for (at, part) in (at..).step_by(grain).zip(bytes.chunks(grain)) {
                if fate == 0 || fate == 1 && rng.next_u32().is_multiple_of(2) {
                    overwrite(&mut image.durable, at, part);
                }
            }
        }
        image.cached = image.durable.clone();
        drop(image);
        cut
    }

    fn contains(&self, bytes: &[u8]) -> bool {
        let image = self.image.lock();
        image.durable.windows(bytes.len()).any(|it| it == bytes)
    }
}

/// A disk from one start to the next, and the master's part in it.
struct Rig {
    disk: Disk,
    journal: Arc<SimulatedFile>,
    data: Arc<SimulatedFile>,
    memory: LentMemory,
    copies: BTreeMap<u64, Commit>,
    parent: TempDir,
}

fn id(serial: u64) -> Id {
    Id { epoch: 1, serial }
}

fn key_of(serial: u64) -> Vec<u8> {
    format!("key {serial:04}{}", ".".repeat(serial as usize % 7 * 90)).into()
}

fn value_of(serial: u64, len: u64) -> Vec<u8> {
    let mut value = format!("val {serial:04}").repeat(len as usize / 8 + 1);
    value.truncate(len as usize);
    value.into()
}

impl Rig {
    fn new() -> Self {
        let parent = tempfile::tempdir().unwrap();
        Self::open(parent, SimulatedFile::default(), SimulatedFile::default())
    }

    fn open(parent: TempDir, journal: SimulatedFile, data: SimulatedFile) -> Self {
        let folder = Folder::claim_within(&parent.path().join("only"), TIMEOUT).unwrap();
        let (journal, data) = (Arc::new(journal), Arc::new(data));
        let opened = Disk::start(
            DiskConfig::new(parent.path(), BLOCKS * BLOCK),
            folder,
            journal.clone(),
            data.clone(),
            Space::fixed(BLOCKS * BLOCK),
            JournalIndex::default(),
        );
        let (disk, DiskContents { manifest, .. }) = opened.unwrap();
        let memory = Memory::allocate((BLOCKS * BLOCK) as usize).unwrap();
        Self {
            disk,
            journal,
            data,
            memory: LentMemory::new(Buffer::new(memory, Access::ReadWrite)),
            copies: (manifest.copies().map(|it| (it.placement.serial, it))).collect(),
            parent,
        }
    }

    /// The next start, on what `end` makes of each file at this moment.
    fn restart(self, mut end: impl FnMut(&SimulatedFile) -> SimulatedFile) -> Self {
        let (journal, data) = (end(&self.journal), end(&self.data));
        drop(self.disk);
        Self::open(self.parent, journal, data)
    }

    fn front(&self, len: u64) -> Vec<Extent> {
        let addr = self.memory.region().addr();
        vec![Extent { addr, len }]
    }

    fn free_blocks(&self) -> Vec<Extent> {
        let taken: Vec<_> = self.copies.values().flat_map(|it| &it.extents).collect();
        let blocks = (0..BLOCKS).map(|nth| Extent {
            addr: nth * BLOCK,
            len: BLOCK,
        });
        blocks.filter(|it| !taken.contains(&it)).collect()
    }

    async fn spill(&mut self, serial: u64, len: u64) {
        let copy = Commit {
            placement: id(serial),
            key: key_of(serial).into(),
            len,
            extents: self.free_blocks()[..len.div_ceil(BLOCK) as usize].to_vec(),
            ..Commit::default()
        };
        let from = self.front(len);
        let mut source = self.memory.take_object(&from, len).unwrap();
        source.copy_in(0, &value_of(serial, len));
        self.memory.give_back_all(source.0);
        self.copies.insert(serial, copy.clone());
        let (spills, deadline) = (vec![PendingSpill { copy, from }], Instant::now() + TIMEOUT);
        let dropped = self.disk.spill(spills, &mut self.memory, deadline).await;
        assert_eq!(dropped, []);
    }

    fn forget(&mut self, serial: u64) {
        self.copies.remove(&serial);
        self.disk.forget(&[id(serial)]);
    }

    /// Returns once the threads have done all that they were given.
    async fn settle(&self) {
        until(|| self.disk.shared.copies.lock().buffered.is_empty()).await;
        let (done, seen) = oneshot::channel();
        self.disk.journal_jobs.send(JournalJob::Sync(done)).unwrap();
        let _ = seen.await;
    }

    fn load(
        &mut self,
        serial: u64,
        cancel: CancellationToken,
    ) -> impl Future<Output = (ObjectBuffers, bool)> + use<> {
        let Commit { len, extents, .. } = self.copies[&serial].clone();
        let load = Load {
            len,
            source: id(serial),
            from: extents,
            ..Load::default()
        };
        let target = self.memory.take_object(&self.front(len), len).unwrap();
        self.disk.load(load, target, cancel)
    }

    /// Whether the copy can be read. Panics if it gives other bytes than its own.
    async fn serves(&mut self, serial: u64) -> bool {
        let len = self.copies[&serial].len;
        let (target, is_read) = self.load(serial, Default::default()).await;
        let mut bytes = vec![0; len as usize];
        target.copy_out(&mut bytes);
        self.memory.give_back_all(target.0);
        assert!(!is_read || bytes == value_of(serial, len));
        is_read
    }

    fn serials(&self) -> Vec<u64> {
        self.copies.keys().copied().collect()
    }
}

async fn until(is_so: impl Fn() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !is_so() {
        assert!(Instant::now() < deadline);
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

fn rng(seed: [u8; 32]) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &seed)
}

#[derive(Clone, Debug)]
enum Step {
    Spill(u64),
    Forget(prop::sample::Index),
    Wipe,
    Settle,
    Sync,
    Kill,
    PowerCut,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => (1..=3 * BLOCK).prop_map(Step::Spill),
        4 => any::<prop::sample::Index>().prop_map(Step::Forget),
        1 => Just(Step::Wipe),
        3 => Just(Step::Settle),
        3 => Just(Step::Sync),
        1 => Just(Step::Kill),
        2 => Just(Step::PowerCut),
    ]
}

async fn run(steps: Vec<Step>, mut rng: TestRng) {
    // The copies that may be found: those that it had when it last synced or opened, and later ones.
    let (mut rig, mut allowed) = (Rig::new(), Vec::new());
    for (serial, step) in (0..).zip(steps.into_iter().chain([Step::PowerCut])) {
        match step {
            Step::Spill(len) => {
                while (rig.free_blocks().len() as u64) < len.div_ceil(BLOCK) {
                    rig.forget(rig.serials()[0]);
                }
                rig.spill(serial, len).await;
                allowed.push(serial);
            }
            Step::Forget(_) if rig.copies.is_empty() => {}
            Step::Forget(which) => rig.forget(*which.get(&rig.serials())),
            Step::Wipe => {
                rig.copies.clear();
                rig.disk.wipe();
            }
            Step::Settle => {
                until(|| rig.disk.buffer.available_permits() == BUFFER_BYTES as usize).await;
            }
            Step::Sync => {
                rig.disk.sync().await.unwrap();
                allowed = rig.serials();
            }
            Step::Kill | Step::PowerCut => {
                rig = rig.restart(|file| match step {
                    Step::Kill => file.after_kill(),
                    _ => file.after_power_cut(&mut rng),
                });
                let taken: usize = rig.copies.values().map(|it| it.extents.len()).sum();
                assert_eq!(taken + rig.free_blocks().len(), BLOCKS as usize, "overlap");
                for serial in rig.serials() {
                    assert!(allowed.contains(&serial), "{serial} is back");
                    rig.serves(serial).await;
                }
                allowed = rig.serials();
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(2),
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_power_cut_brings_back_no_synced_forget_no_overlap_and_no_wrong_bytes(
        steps in vec(step(), 0..60),
        seed: [u8; 32],
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        runtime.unwrap().block_on(run(steps, rng(seed)));
    }
}

#[tokio::test]
async fn unasked_it_makes_writes_durable_and_erases_forgotten_values_and_keys() {
    let mut rig = Rig::new();
    for serial in 0..3 {
        rig.spill(serial, 5000).await;
    }
    until(|| rig.journal.contains(&key_of(2)) && rig.data.contains(&value_of(2, 8))).await;
    rig.forget(1);
    until(|| !rig.journal.contains(&key_of(1)) && !rig.data.contains(&value_of(1, 8))).await;

    // A crash cuts this one short.
    rig.forget(0);
    rig.disk.sync().await.unwrap();
    let mut rig = rig.restart(|file| file.after_power_cut(&mut rng([0; 32])));
    until(|| !rig.data.contains(&value_of(0, 8))).await;
    assert_eq!(rig.serials(), [2]);
    assert!(rig.serves(2).await);
}

#[tokio::test]
async fn a_sync_does_not_wait_for_buffered_bytes_and_a_forgotten_buffer_is_never_listed() {
    let mut rig = Rig::new();
    rig.spill(0, 100).await;
    rig.settle().await;
    rig.data.is_stalled.store(true, SeqCst);
    for serial in 1..4 {
        rig.spill(serial, 100).await;
    }
    (0..3).for_each(|serial| rig.forget(serial));
    timeout(TIMEOUT, rig.disk.sync()).await.unwrap().unwrap();
    rig.data.is_stalled.store(false, SeqCst);
    rig.settle().await;
    assert_eq!(rig.restart(SimulatedFile::after_kill).serials(), [3]);
}

#[tokio::test]
async fn a_read_that_hangs_holds_neither_memory_nor_folder_and_lands_nowhere() {
    const LEN: u64 = 3 * BLOCK;
    let mut rig = Rig::new();
    rig.spill(0, LEN).await;
    rig.settle().await;
    rig.data.hangs_on_reads.store(true, SeqCst);
    let cancel = CancellationToken::new();
    let loading = rig.load(0, cancel.clone());
    until(|| rig.data.has_begun_a_read.load(SeqCst)).await;

    // As a donor does before it joins a master, leaves or is taken over.
    cancel.cancel();
    let (mut target, is_read) = loading.await;
    assert!(!is_read);
    target.copy_in(0, &value_of(1, LEN));
    let subfolder = rig.disk.subfolder().to_owned();
    rig.disk.close_for_successor().await.unwrap();
    Folder::claim_within(&subfolder, TIMEOUT).unwrap();

    rig.data.hangs_on_reads.store(false, SeqCst);
    until(|| Arc::strong_count(&rig.data) == 1).await;
    assert!(target.0[0].to_vec().unwrap() == value_of(1, LEN));
}

#[tokio::test]
async fn a_forget_that_a_kill_left_in_the_page_cache_is_durable_once_the_disk_is_open() {
    let mut rig = Rig::new();
    rig.spill(0, 100).await;
    rig.settle().await;
    let mut rig = rig.restart(SimulatedFile::after_kill);
    rig.journal.fails_to_sync.store(true, SeqCst);
    rig.forget(0);
    rig.settle().await;
    assert!(rig.journal.contains(&key_of(0)));
    assert!(
        !rig.restart(SimulatedFile::after_kill)
            .journal
            .contains(&key_of(0))
    );
}

#[tokio::test]
async fn a_full_file_system_fails_no_sync_and_the_journal_reuses_its_gaps() {
    let mut rig = Rig::new();
    rig.spill(0, 100).await;
    rig.settle().await;
    rig.journal.is_full.store(true, SeqCst);
    for serial in 1..=200 {
        rig.spill(serial, 100).await;
        rig.settle().await;
        rig.forget(serial - 1);
        rig.disk.sync().await.unwrap();
    }
    assert_eq!(rig.restart(SimulatedFile::after_kill).serials(), [200]);
}

#[tokio::test]
async fn a_sync_that_failed_fails_for_good_and_a_close_then_leaves_nothing() {
    let mut rig = Rig::new();
    rig.spill(0, 100).await;
    rig.settle().await;
    rig.journal.fails_to_sync.store(true, SeqCst);
    rig.forget(0);
    assert!(rig.disk.sync().await.is_err());
    rig.journal.fails_to_sync.store(false, SeqCst);
    assert!(rig.disk.sync().await.is_err());

    let folder = &rig.disk.folder;
    let (subfolder, donor) = (folder.path().to_owned(), folder.state().donor);
    rig.disk.close().await;
    let next = Folder::claim_within(&subfolder, TIMEOUT).unwrap();
    assert_ne!(next.state().donor, donor);
}

#[tokio::test]
async fn an_abandoned_subfolder_starts_under_a_new_id() {
    let parent = tempfile::tempdir().unwrap();
    let config = DiskConfig::new(parent.path(), BLOCK);
    let (disk, first) = Disk::open(&config, "").await.unwrap();
    let subfolder = disk.subfolder().to_owned();
    disk.abandon();
    let opened = Disk::open_subfolder(
        DiskConfig::new(subfolder, BLOCK),
        TIMEOUT,
        JournalIndex::default(),
    )
    .await;
    let (_, second) = opened.unwrap();
    assert!(second.donor != first.donor && second.start_count == 1);
}
