//! A donor's disk: a buffer, one writer, and a journal whose forgets a crash may undo until a sync.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Duration;

use store_donor::simulation::{DiskContents, PendingSpill};
use store_protocol::limits::DISK_BLOCK_BYTES;
use store_protocol::{Call, Commit, Extent, Fetched, Id, Load};

use crate::donor::DonorEvent;
use crate::engine::{Byte, is_whole, places};
use crate::keys::Key;
use crate::network::ConnectionId;
use crate::world::World;
use crate::{Checked, Safeguard, Seen, Violation};

/// A donor that has no disk has one of no blocks. Every value fits into one block.
#[derive(Default)]
pub(crate) struct Disk {
    blocks: u64,
    /// Zero until a donor has claimed it.
    owner: u64,
    start_count: u64,
    is_closed: bool,
    /// By the address of their block.
    data: BTreeMap<u64, Vec<Byte>>,
    journal: BTreeMap<Id, Commit>,
    /// The copies that have left the journal since its last sync.
    unsynced: BTreeMap<Id, Commit>,
    /// The copies whose bytes no longer fit their checksum.
    spoiled: BTreeSet<Id>,

    /// The copies on it that the donor's manifest lists, whether or not they got there.
    pub(crate) listed: BTreeMap<Id, Commit>,
    /// Those of them that a load can find.
    shelf: BTreeMap<Id, Stored>,
    buffer: VecDeque<(Commit, Vec<Byte>)>,
    pub(crate) loads: BTreeMap<Id, Load>,
    /// What the master has yet to be told of.
    pub(crate) unwritten: Vec<Commit>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stored {
    Buffered,
    Written,
    LeftByACrash,
    LeftByAClose,
}

impl Disk {
    pub(crate) fn new(blocks: u64) -> Self {
        Self {
            blocks,
            ..Self::default()
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.blocks * DISK_BLOCK_BYTES
    }

    fn is_full(&self) -> bool {
        self.listed.len() as u64 == self.blocks
    }

    pub(crate) fn forget(&mut self, placement: Id) {
        self.listed.remove(&placement);
        self.shelf.remove(&placement);
        self.unsynced.extend(self.journal.remove_entry(&placement));
    }

    /// Adds a spilled copy to the manifest.
    pub(crate) fn list(&mut self, copy: &Commit) -> Checked {
        let fits = |it: &Extent| {
            it.len == DISK_BLOCK_BYTES && it.addr.is_multiple_of(it.len) && it.addr < self.bytes()
        };
        let is_taken = self.listed.values().any(|it| it.extents == copy.extents);
        if is_taken || !matches!(&copy.extents[..], [block] if fits(block)) {
            let detail = format!("{copy:?} is spilled to space that is not free");
            return Err(Violation::FalseManifest(detail));
        }
        self.listed.insert(copy.placement, copy.clone());
        Ok(())
    }

    fn write(&mut self, copy: Commit, bytes: Vec<Byte>) {
        self.overwrite(&copy, Some(bytes));
        if let Some(stored) = self.shelf.get_mut(&copy.placement) {
            *stored = Stored::Written;
            self.journal.insert(copy.placement, copy);
        }
    }

    fn overwrite(&mut self, copy: &Commit, bytes: Option<Vec<Byte>>) {
        let overwritten = self
            .unsynced
            .values()
            .filter(|it| it.extents == copy.extents);
        self.spoiled.extend(overwritten.map(|it| it.placement));
        self.data
            .insert(copy.extents[0].addr, bytes.unwrap_or_default());
    }

    fn read(&self, load: &Load, stored: Stored) -> Option<&Vec<Byte>> {
        let mut buffered = self.buffer.iter();
        match stored {
            Stored::Buffered => {
                buffered.find_map(|(copy, bytes)| (copy.placement == load.source).then_some(bytes))
            }
            _ => self.data.get(&load.from[0].addr),
        }
    }
}

impl World {
    /// Starts a donor's incarnation with what the last one left.
    pub(crate) fn open_disk(&mut self, at: usize) -> DiskContents {
        let disk = &mut self.disks[at];
        if disk.owner == 0 || disk.blocks == 0 {
            (disk.owner, disk.is_closed) = (self.oracle.step, true);
        }
        disk.start_count += u64::from(disk.blocks > 0);
        let stored = match mem::take(&mut disk.is_closed) {
            true => Stored::LeftByAClose,
            false => Stored::LeftByACrash,
        };
        disk.listed = disk.journal.clone();
        disk.shelf = disk.journal.keys().map(|&it| (it, stored)).collect();
        DiskContents {
            donor: disk.owner,
            start_count: disk.start_count,
            manifest: disk.journal.values().cloned().collect(),
            is_migrated: false,
        }
    }

    /// Writes what is buffered, and leaves an exact journal.
    pub(crate) fn close_disk(&mut self, at: usize) {
        if self.mishap(10) {
            return self.crash_disk(at);
        }
        let disk = &mut self.disks[at];
        for (copy, bytes) in mem::take(&mut disk.buffer) {
            disk.write(copy, bytes);
        }
        disk.unsynced.clear();
        disk.is_closed = true;
        self.end_incarnation(at);
    }

    /// Loses the buffer, and perhaps some of what was written but not synced, or the whole folder.
    pub(crate) fn crash_disk(&mut self, at: usize) {
        let disk = &mut self.disks[at];
        self.coverage[Seen::BufferedSpillLost] += mem::take(&mut disk.buffer).len() as u64;
        for (placement, copy) in mem::take(&mut disk.unsynced) {
            if self.rng.bool() && disk.journal.values().all(|it| it.extents != copy.extents) {
                self.coverage.count(Seen::ForgetUndone);
                self.oracle.revived(disk.owner, placement);
                disk.journal.insert(placement, copy);
            }
        }
        match self.rng.u8(..12) {
            0 => (disk.owner, disk.journal) = Default::default(),
            1 | 2 => disk.journal.retain(|_, _| self.rng.bool()),
            3 | 4 => self.spoil_a_copy(at),
            _ => {}
        }
        self.end_incarnation(at);
    }

    fn end_incarnation(&mut self, at: usize) {
        let disk = &mut self.disks[at];
        let is_kept = |placement| disk.journal.contains_key(&placement);
        self.oracle
            .incarnation_ended(self.donors[at].id, disk.start_count, is_kept);
        disk.listed.clear();
        disk.loads.clear();
        disk.unwritten.clear();
    }

    pub(crate) fn spoil_a_copy(&mut self, at: usize) {
        let disk = &mut self.disks[at];
        let written = disk.shelf.iter().filter(|it| *it.1 != Stored::Buffered);
        let written: Vec<_> = written.map(|(&placement, _)| placement).collect();
        disk.spoiled.extend(self.rng.choice(written));
    }

    /// Takes a copy's bytes out of memory.
    pub(crate) fn spill(
        &mut self,
        at: usize,
        PendingSpill { copy, from }: PendingSpill,
    ) -> Checked {
        let memory = &self.engines[at].memory;
        let places = places(&from, copy.len);
        let bytes: Vec<_> = places.into_iter().map(|place| memory[place]).collect();
        if !is_whole(&bytes, self.oracle.listed(&copy)?) {
            let detail = format!("{copy:?} is spilled from {bytes:?}");
            return Err(Violation::FalseManifest(detail));
        }
        self.coverage.count(Seen::Spill);
        let has_no_room = self.mishap(4);
        let disk = &mut self.disks[at];
        self.coverage[Seen::DiskFilled] += u64::from(disk.is_full());
        if has_no_room {
            disk.unwritten.push(copy);
            return Ok(());
        }
        if disk.listed.contains_key(&copy.placement) {
            disk.shelf.insert(copy.placement, Stored::Buffered);
        }
        disk.buffer.push_back((copy, bytes));
        if disk.buffer.len() == 1 {
            self.start_write(at);
        }
        Ok(())
    }

    fn start_write(&mut self, at: usize) {
        let delay = self.disk_delay();
        self.remind_donor(at, delay, DonorEvent::Written);
    }

    pub(crate) fn end_write(&mut self, at: usize) {
        let has_failed = self.mishap(6);
        let disk = &mut self.disks[at];
        let (copy, bytes) = disk.buffer.pop_front().expect("one was being written");
        if has_failed {
            disk.overwrite(&copy, None);
            disk.shelf.remove(&copy.placement);
            disk.unwritten.push(copy);
        } else {
            disk.write(copy, bytes);
        }
        if !disk.buffer.is_empty() {
            self.start_write(at);
        }
    }

    pub(crate) fn start_sync(
        &mut self,
        at: usize,
        connection: Option<ConnectionId>,
        sequence: u64,
    ) {
        let forgotten = self.disks[at].unsynced.keys().copied();
        let forgotten = forgotten.filter(|_| self.has(Safeguard::Sync)).collect();
        let delay = self.disk_delay();
        self.remind_donor(
            at,
            delay,
            DonorEvent::Synced(connection, sequence, forgotten),
        );
    }

    pub(crate) fn end_sync(&mut self, at: usize, forgotten: &[Id]) {
        self.coverage.count(Seen::DiskSynced);
        self.disks[at]
            .unsynced
            .retain(|it, _| !forgotten.contains(it));
    }

    pub(crate) fn report_unwritten(&mut self, at: usize) {
        let unwritten = mem::take(&mut self.disks[at].unwritten);
        if !unwritten.is_empty() {
            self.coverage[Seen::SpillFailed] += unwritten.len() as u64;
            let fetched = Fetched {
                unwritten,
                ..Fetched::default()
            };
            self.donor_calls(at, 0, Call::Fetched(fetched));
        }
    }

    pub(crate) fn start_load(&mut self, at: usize, load: Load) {
        let delay = self.disk_delay();
        self.remind_donor(at, delay, DonorEvent::Loaded(load.placement));
        self.disks[at].loads.insert(load.placement, load);
    }

    /// A real checksum would turn a master's mistake into a miss. Here only a fault may do that.
    pub(crate) fn end_load(&mut self, at: usize, placement: Id) -> Checked {
        let Some(load) = self.disks[at].loads.remove(&placement) else {
            return Ok(());
        };
        let is_unreadable = self.mishap(6);
        let disk = &self.disks[at];
        let is_spoiled = disk.spoiled.contains(&load.source);
        self.coverage[Seen::ChecksumFailed] += u64::from(is_spoiled);
        let stored = disk.shelf.get(&load.source).copied();
        let mut fetched = Fetched::default();
        let bytes = match stored.filter(|_| !is_unreadable && !is_spoiled) {
            Some(stored) => {
                let (found, write) = (disk.read(&load, stored), self.oracle.write_of(load.source)?);
                let is_right = |it: &&Vec<_>| it.len() as u64 == load.len && is_whole(it, write);
                let wrong = || Violation::FalseManifest(format!("{load:?} finds {found:?}"));
                self.coverage.count(match stored {
                    Stored::Buffered => Seen::LoadFromBuffer,
                    Stored::Written => Seen::Load,
                    Stored::LeftByACrash => Seen::LoadAfterCrash,
                    Stored::LeftByAClose => Seen::LoadAfterClose,
                });
                fetched.landed.push(placement);
                found.filter(is_right).ok_or_else(wrong)?.clone()
            }
            None => {
                self.coverage.count(Seen::LoadFailed);
                fetched.failed.push(placement);
                vec![None; load.len as usize]
            }
        };
        for (place, byte) in places(&load.into, load.len).into_iter().zip(bytes) {
            self.engines[at].store(place, byte)?;
        }
        self.donor_calls(at, 0, Call::Fetched(fetched));
        Ok(())
    }

    /// Whether a disk has a value of `key` for which pins, or leases and a full disk, leave no memory.
    pub(crate) fn lacks_memory_to_load(&self, key: Key) -> bool {
        self.disks.iter().enumerate().any(|(at, disk)| {
            let engine = &self.engines[at];
            let pinned = engine.listed.iter();
            let pinned = pinned.filter(|(id, _)| self.oracle.is_listed_as_hard_pinned(**id));
            let room = engine.memory.len() - pinned.map(|it| it.1.len()).sum::<usize>();
            let is_jammed = !self.scenario.config.lease.is_zero() && disk.is_full();
            let mut copies = disk.listed.values();
            copies.any(|it| it.name().1 == [key as u8] && (is_jammed || it.len > room as u64))
        })
    }

    fn disk_delay(&mut self) -> Duration {
        match self.mishap(20) {
            true => self.a_while(),
            false => self.latency() * self.scenario.disk_slowness,
        }
    }
}
