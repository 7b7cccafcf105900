//! Memory that all processes of a run share, so that what one has learned outlives its death.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::{Result, ensure};
use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::cluster::{CLIENTS, DONORS, WRITERS};
use crate::disks::SoleCopy;
use crate::history::History;
use crate::load::LANES;
use crate::value::KEYS;

/// Holds only atomic integers, which start at zero.
#[repr(C)]
pub(crate) struct Board {
    pub(crate) keys: [History; KEYS],
    pub(crate) sole_copies: [SoleCopy; KEYS],
    /// Of each donor, counted once it is dead.
    pub(crate) kills: [Counter; DONORS],
    /// The successes of each lane of each client.
    pub(crate) lanes: [[Counter; LANES]; CLIENTS],
    /// The new copies that were seen on each donor.
    pub(crate) donors: [Counter; DONORS],
    /// The puts of a long value that each writer has begun.
    pub(crate) long_puts: [Counter; WRITERS],
    pub(crate) puts: Counter,
    pub(crate) upserts: Counter,
    /// Puts and upserts together, by the transport of their first copy.
    pub(crate) local_puts: Counter,
    pub(crate) tcp_puts: Counter,
    pub(crate) removes: Counter,
    /// The calls of `remove_all` that the schedule has asked for, and that have succeeded.
    pub(crate) sweeps_due: Counter,
    pub(crate) sweeps: Counter,
    pub(crate) hits: Counter,
    pub(crate) misses: Counter,
    pub(crate) failures: Counter,
    pub(crate) evictions: Counter,
    pub(crate) bytes_checked: Counter,
    pub(crate) fullest_disks_percent: Counter,
    pub(crate) bytes_loaded: Counter,
    /// Hits on values that a killed donor has found on its disk.
    pub(crate) hits_after_kills: Counter,
    pub(crate) flipped_bits: Counter,
    pub(crate) disk_failures: Counter,
    pub(crate) longest_call_millis: Counter,
}

impl Board {
    /// Makes a board, and the path by which others open it for as long as this process lives.
    pub(crate) fn create() -> Result<(&'static Self, PathBuf)> {
        let file = Box::leak(Box::new(File::from(memfd_create(
            "store-chaos",
            MemfdFlags::CLOEXEC,
        )?)));
        file.set_len(size_of::<Self>() as u64)?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        Ok((Self::open(path.as_ref())?, path.into()))
    }

    pub(crate) fn open(path: &Path) -> Result<&'static Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let map = Box::leak(Box::new(MmapRaw::map_raw(&file)?));
        ensure!(map.len() == size_of::<Self>(), "this is no board");
        // SAFETY: the mapping is page-aligned, long enough and never unmapped. Any bytes are a
        // valid board, and every process reaches them through atomics alone.
        Ok(unsafe { &*map.as_ptr().cast() })
    }
}

#[repr(transparent)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, SeqCst);
    }

    pub(crate) fn raise_to(&self, value: u64) {
        self.0.fetch_max(value, SeqCst);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }
}
