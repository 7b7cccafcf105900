//! How much of its file system a disk takes. It reserves that before it offers it.
//!
//! A capacity that fits is taken whole, for good. Any other disk holds at most [`RATIO`] times what
//! its file system has to spare, as the queues of a switch do with a shared buffer. Disks that follow
//! this rule end up with equal shares, without knowing of each other, and yield to other programs.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::io::Errno;
use store_protocol::limits::DISK_BLOCK_BYTES;

use super::folder;

const RATIO: u64 = 8;

/// Reserved beyond what is in use. No disk writes as much before the master hears of more.
const AHEAD_BYTES: u64 = 8 << 30;

/// What a disk finds of its file system, and does to it.
pub(super) trait Volume: Send {
    fn usage(&self) -> io::Result<VolumeUsage>;

    /// Makes the data file `len` long, and reserves what it gains over `from`.
    fn resize(&self, from: u64, len: u64) -> io::Result<()>;
}

#[derive(Clone, Copy)]
pub(super) struct VolumeUsage {
    total: u64,
    available: u64,
    /// By the data file.
    held: u64,
}

/// The size of one disk.
pub(super) struct Space {
    /// `None` once the size is final.
    volume: Option<Box<dyn Volume>>,
    capacity: u64,
    offered: u64,
    /// Of the data file. It exceeds the offer until the master has moved out of the rest.
    len: u64,
}

impl Space {
    /// What the data file holds below `capacity` stays [reserved](Self::reserved).
    pub(super) fn reserve(
        journal: &File,
        data: &Arc<File>,
        capacity: u64,
        pool: Option<PoolLimit>,
    ) -> io::Result<Self> {
        let capacity = whole_blocks(capacity);
        let len = data.metadata()?.len();
        if len > capacity {
            data.set_len(capacity)?;
        }
        let len = len.min(capacity).next_multiple_of(DISK_BLOCK_BYTES);
        let usage = data.usage()?;
        let fits = pool.is_none() && capacity <= usage.available + usage.held;
        if fits && data.resize(len, capacity).is_ok() {
            // Failing that, objects are served all the same, and only lack a record.
            let flags = FallocateFlags::KEEP_SIZE;
            let _ = fallocate(journal, flags, 0, journal_bytes(capacity));
            // A copy of the folder may have holes.
            let _ = fallocate(data, flags, 0, len);
            return Ok(Self::fixed(capacity));
        }
        let _ = fallocate(data, FallocateFlags::KEEP_SIZE, 0, len);
        let volume: Box<dyn Volume> = match pool {
            Some(pool) => Box::new((data.clone(), pool)),
            None => Box::new(data.clone()),
        };
        let mut space = Self::shared(volume, capacity, len);
        if let Err(error) = space.adjust(0, 0) {
            tracing::warn!(%error, "cannot reserve space for the disk; will try again");
        }
        Ok(space)
    }

    pub(super) fn fixed(capacity: u64) -> Self {
        Self {
            volume: None,
            capacity,
            offered: capacity,
            len: capacity,
        }
    }

    fn shared(volume: Box<dyn Volume>, capacity: u64, len: u64) -> Self {
        Self {
            volume: Some(volume),
            capacity,
            offered: len,
            len,
        }
    }

    /// At least a block, since an offer of none says that there is no disk.
    pub(super) fn offered(&self) -> u64 {
        self.offered.max(DISK_BLOCK_BYTES)
    }

    pub(super) fn reserved(&self) -> u64 {
        self.len.max(self.offered())
    }

    /// Moves toward its share. No copy lies past `used_end`, and `memory_bytes` more may come at once.
    pub(super) fn adjust(&mut self, used_end: u64, memory_bytes: u64) -> io::Result<()> {
        let Some(volume) = &self.volume else {
            return Ok(());
        };
        // Writes that were on their way may have lengthened the file again.
        self.len = self.len.max(used_end);
        if self.len > self.offered && used_end <= self.offered {
            volume.resize(self.len, self.offered)?;
            self.len = self.offered;
        }
        let mut usage = volume.usage()?;
        if self.len == self.offered && self.offered > usage.share() + usage.share() / 64 {
            // In steps, since others may be giving up the same excess at this moment.
            self.offered = whole_blocks(usage.share().max(self.offered - self.offered / 8));
            return Ok(());
        }
        let wanted = used_end.saturating_add(whole_blocks(memory_bytes) + AHEAD_BYTES);
        let wanted = wanted.min(self.capacity);
        while self.offered < wanted.min(usage.share()) {
            // And others may be taking the same room.
            let step = whole_blocks(usage.available / 16).max(DISK_BLOCK_BYTES);
            let offered = wanted.min(usage.share()).min(self.offered + step);
            if offered > self.len {
                volume.resize(self.len, offered)?;
            }
            (self.offered, self.len) = (offered, self.len.max(offered));
            usage = volume.usage()?;
        }
        Ok(())
    }
}

impl VolumeUsage {
    /// A tenth of the file system is not to spare, or half of what a nearly full one has left.
    fn share(&self) -> u64 {
        let within_reach = self.available.saturating_add(self.held);
        let spare = within_reach - (self.total / 10).min(within_reach / 2);
        whole_blocks(spare / (RATIO + 1) * RATIO)
    }
}

impl Volume for Arc<File> {
    fn usage(&self) -> io::Result<VolumeUsage> {
        let stat = fstatvfs(self)?;
        Ok(VolumeUsage {
            total: stat.f_blocks.saturating_mul(stat.f_frsize),
            available: stat.f_bavail.saturating_mul(stat.f_frsize),
            held: self.metadata()?.blocks() * 512,
        })
    }

    fn resize(&self, from: u64, len: u64) -> io::Result<()> {
        if len <= from {
            return self.set_len(len);
        }
        match fallocate(self, FallocateFlags::empty(), from, len - from) {
            Ok(()) => Ok(()),
            // NFS before 4.2 can reserve nothing.
            Err(Errno::OPNOTSUPP) => self.set_len(len),
            Err(error) => self.set_len(from).and(Err(error.into())),
        }
    }
}

/// A limit on the disks in the folders of one root, which they share as they would a file system.
pub(super) struct PoolLimit {
    root: PathBuf,
    bytes: u64,
}

impl PoolLimit {
    pub(super) fn around(subfolder: &Path, bytes: u64) -> Option<Self> {
        let root = subfolder.parent()?.parent()?.to_owned();
        Some(Self { root, bytes })
    }

    fn taken(&self) -> io::Result<u64> {
        let folders = fs::read_dir(&self.root)?.flatten();
        let subfolders = folders
            .flat_map(|it| fs::read_dir(it.path()))
            .flatten()
            .flatten();
        Ok(subfolders.map(|it| folder::data_bytes(&it.path())).sum())
    }
}

impl Volume for (Arc<File>, PoolLimit) {
    fn usage(&self) -> io::Result<VolumeUsage> {
        let (data, pool) = self;
        let in_pool = VolumeUsage {
            total: pool.bytes,
            available: pool.bytes.saturating_sub(pool.taken()?),
            held: data.metadata()?.len(),
        };
        Ok(std::cmp::min_by_key(
            data.usage()?,
            in_pool,
            VolumeUsage::share,
        ))
    }

    fn resize(&self, from: u64, len: u64) -> io::Result<()> {
        self.0.resize(from, len)
    }
}

/// Room for the records of objects of 64 KiB, and on a small disk for those of any size.
fn journal_bytes(capacity: u64) -> u64 {
    (capacity / 256).max((capacity / 32).min(1 << 20))
}

fn whole_blocks(bytes: u64) -> u64 {
    bytes - bytes % DISK_BLOCK_BYTES
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const TOTAL: u64 = 1 << 40;

    /// A file on a file system, of which `taken` is in use.
    struct SimulatedVolume {
        taken: Arc<AtomicU64>,
        held: AtomicU64,
    }

    impl Volume for SimulatedVolume {
        fn usage(&self) -> io::Result<VolumeUsage> {
            Ok(VolumeUsage {
                total: TOTAL,
                available: TOTAL - self.taken.load(SeqCst),
                held: self.held.load(SeqCst),
            })
        }

        fn resize(&self, _: u64, len: u64) -> io::Result<()> {
            let gain = len.wrapping_sub(self.held.swap(len, SeqCst));
            self.taken.fetch_add(gain, SeqCst);
            Ok(())
        }
    }

    fn space_on(taken: &Arc<AtomicU64>) -> Space {
        let (taken, held) = (taken.clone(), AtomicU64::new(0));
        Space::shared(Box::new(SimulatedVolume { taken, held }), u64::MAX, 0)
    }

    #[test]
    fn it_reserves_room_for_the_memory_and_some_more_ahead_of_its_use() {
        let mut space = space_on(&Arc::default());
        for used_end in [0, 1 << 30, 9 << 30] {
            space.adjust(used_end, 64 << 30).unwrap();
            assert_eq!(space.offered(), used_end + (64 << 30) + AHEAD_BYTES);
        }
    }

    proptest! {
        #[test]
        fn busy_disks_settle_on_like_shares_and_leave_room_whenever_each_starts(
            starts in vec(0..200_u32, 1..=16),
            foreign in 0..TOTAL * 99 / 100,
        ) {
            let taken = Arc::new(AtomicU64::new(foreign));
            let mut disks: Vec<_> = starts.iter().map(|_| space_on(&taken)).collect();
            let (free, mut settled) = (TOTAL - foreign, Vec::new());
            for round in 0..600 {
                for (disk, _) in disks.iter_mut().zip(&starts).filter(|(_, at)| **at <= round) {
                    disk.adjust(disk.offered, 0).unwrap();
                    prop_assert!(TOTAL - taken.load(SeqCst) >= free / 100);
                }
                if round == 500 {
                    settled = disks.iter().map(Space::offered).collect();
                }
            }
            prop_assert!(disks.iter().map(Space::offered).eq(settled.iter().copied()));
            let (least, most) = (settled.iter().min().unwrap(), settled.iter().max().unwrap());
            prop_assert!(*most <= least + least / 4, "{:?}", settled);
            prop_assert!((free * 2 / 5..free * 19 / 20).contains(&settled.iter().sum()));
        }
    }
}
