//! One donor as the master knows it: its state, its space and its stream of orders.

use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::{DonorIdentity, Extent, Join, Site, micros};

use super::hosts::host_of;
use super::orders::{AfterAck, OrderStream};
use super::spill_candidates::SpillCandidates;
use crate::core::ids::{BarrierId, CallId, HostId, Slot};
use crate::core::objects::Replica;
use crate::core::space::{Allocator, Claims, Disk};
use crate::core::tables::LinkedSet;

pub(crate) struct Donor {
    pub(crate) state: JoinState,
    /// Its latest join, which names its connection.
    pub(crate) join: CallId,
    /// The start count and the attempt of that join.
    pub(crate) attempt: (u64, u64),
    pub(crate) joined_at: Duration,
    /// Whether it has answered on that connection, and so was alive after it joined.
    pub(crate) has_answered: bool,
    pub(crate) site: Site,
    /// The id that it has given up, or zero.
    pub(crate) former_id: u64,
    /// Whether it has taken over from another process.
    pub(crate) has_taken_over: bool,
    pub(crate) host: HostId,
    pub(crate) memory: Extent,
    pub(crate) space: Allocator,
    pub(crate) disk: Disk,
    /// The memory of its copies that could be evicted now.
    pub(crate) evictable_bytes: u64,
    /// The part of that which goes only when nothing else can.
    pub(crate) soft_pinned_bytes: u64,
    /// The memory of its copies that a lease or a pin keeps from eviction.
    pub(crate) kept_bytes: u64,
    /// The part of that which only readers keep from going to a disk.
    pub(crate) kept_for_readers_bytes: u64,
    /// Kept only in a store that has disks.
    pub(crate) spill_candidates: SpillCandidates,
    /// The objects that it could take out of its memory at once, since its disk has them too. Kept
    /// only where objects leave memory for a disk alone.
    pub(crate) also_on_disk: LinkedSet<Slot>,
    /// The loads from its disk that are under way, and their bytes.
    pub(crate) loads: usize,
    pub(crate) load_bytes: u64,
    /// Ticks since its last answer. Counting these, and not time, forgives a pause of the master.
    pub(crate) silent_ticks: u32,
    /// The same, or since its latest join if that is fewer.
    pub(crate) idle_ticks: u32,
    /// Ticks for which writes have waited for its disk to sync.
    pub(crate) unsynced_ticks: u32,
    pub(crate) leaving: Option<LeaveRequest>,
    pub(crate) stream: OrderStream,
    /// Until then, readers may trust guards from before it joined.
    quarantined_until: Duration,
    /// Until then, it lets no other master reuse its space.
    pub(crate) vouched_until: Duration,
}

pub(crate) enum JoinState {
    /// It is sending its manifest, or waiting to be asked for it.
    Reporting(Box<ManifestProgress>),
    /// It is back from an absence, and catching up.
    Resuming,
    /// Its copies are readable. It takes no new ones until the next master is sure to accept them.
    Enrolling,
    Serving,
    /// It has no connection. Its copies stay in the index, unseen.
    Absent,
    /// Its copies are on their way out of the index. If it returns, it reports them anew.
    Expelled,
}

/// A manifest so far.
pub(crate) struct ManifestProgress {
    pub(crate) memory: Claims,
    pub(crate) disk: Claims,
    /// Whether the master has asked for it, which it does once it knows what to believe of it.
    pub(crate) is_requested: bool,
    /// What the donor's join says of it.
    pub(crate) has_copies: bool,
    pub(crate) is_migrated: bool,
}

/// A donor's request to leave.
#[derive(Clone, Copy)]
pub(crate) struct LeaveRequest {
    pub(crate) call: CallId,
    pub(crate) deadline: Duration,
    /// Whether it stays until then even if its handover is done.
    pub(crate) lingers: bool,
    pub(crate) lost_objects: u64,
}

impl Donor {
    pub(crate) fn new(call: CallId, join: Join, host: HostId, now: Duration) -> Self {
        let disk = Disk::new(join.disk_bytes);
        Self {
            state: JoinState::Reporting(Box::new(ManifestProgress {
                memory: Claims::new(join.memory),
                disk: Claims::new(disk.whole),
                is_requested: false,
                has_copies: join.has_copies,
                is_migrated: join.is_migrated,
            })),
            former_id: join.former_donor,
            has_taken_over: join.predecessor != 0,
            joined_at: now,
            has_answered: false,
            join: call,
            attempt: (join.start_count, join.attempt),
            site: Site {
                donor: join.donor,
                name: match join.name.is_empty() {
                    true => join.address.clone(),
                    false => join.name,
                },
                address: join.address,
                incarnation: join.incarnation,
                guard_micros: 0,
            },
            host,
            memory: join.memory,
            space: Allocator::default(),
            disk,
            evictable_bytes: 0,
            soft_pinned_bytes: 0,
            kept_bytes: 0,
            kept_for_readers_bytes: 0,
            spill_candidates: SpillCandidates::default(),
            also_on_disk: LinkedSet::default(),
            loads: 0,
            load_bytes: 0,
            silent_ticks: 0,
            idle_ticks: 0,
            unsynced_ticks: 0,
            leaving: None,
            stream: OrderStream::default(),
            quarantined_until: now + Duration::from_micros(join.guarded_micros),
            vouched_until: Duration::ZERO,
        }
    }

    pub(crate) fn identity(&self) -> DonorIdentity {
        DonorIdentity {
            donor: self.site.donor,
            start_count: self.attempt.0,
            address: self.site.address.clone(),
            incarnation: self.site.incarnation,
        }
    }

    pub(crate) fn is(&self, process: &DonorIdentity) -> bool {
        (self.site.donor, self.attempt.0, self.site.incarnation)
            == (process.donor, process.start_count, process.incarnation)
    }

    /// Whether it has one, even if that has no room to lend at the moment.
    pub(crate) fn has_disk(&self) -> bool {
        self.attempt.0 > 0 || self.disk.capacity() > 0
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.memory.len
    }

    pub(crate) fn used_bytes(&self) -> u64 {
        self.capacity() - self.space.free_bytes()
    }

    pub(crate) fn names(&self) -> SmallVec<[&str; 4]> {
        let Site { name, address, .. } = &self.site;
        let mut names = SmallVec::from([name, address, host_of(name), host_of(address)]);
        names.sort_unstable();
        names.dedup();
        names
    }

    pub(crate) fn is_connected(&self) -> bool {
        !matches!(self.state, JoinState::Absent | JoinState::Expelled)
    }

    pub(crate) fn is_reporting(&self) -> bool {
        matches!(self.state, JoinState::Reporting(_))
    }

    pub(crate) fn report(&self) -> Option<&ManifestProgress> {
        match &self.state {
            JoinState::Reporting(report) => Some(report),
            _ => None,
        }
    }

    /// Whether it waits for the master to learn which roster holds.
    pub(crate) fn is_parked(&self) -> bool {
        self.report().is_some_and(|it| !it.is_requested)
    }

    pub(crate) fn is_expelled(&self) -> bool {
        matches!(self.state, JoinState::Expelled)
    }

    /// Whether readers may be sent to its copies.
    pub(crate) fn is_readable(&self) -> bool {
        matches!(self.state, JoinState::Enrolling | JoinState::Serving)
    }

    /// The same for one of them.
    pub(crate) fn serves(&self, copy: &Replica) -> bool {
        self.is_readable() && !(copy.is_on_disk() && self.hides_disk())
    }

    /// A disk that was withdrawn still takes what its donor saves when it leaves.
    pub(crate) fn hides_disk(&self) -> bool {
        self.disk.is_withdrawn && self.leaving.is_none()
    }

    /// Whether it is waiting for its sole copies to be moved.
    pub(crate) fn is_leaving(&self) -> bool {
        self.leaving.is_some() && self.is_readable()
    }

    /// Whether its copies can be read, and it has not asked to leave.
    pub(crate) fn is_staying(&self) -> bool {
        self.leaving.is_none() && self.is_readable()
    }

    /// Whether new copies may go here.
    pub(crate) fn takes_puts(&self, now: Duration) -> bool {
        self.may_reuse_space(now) && self.leaving.is_none()
    }

    fn may_reuse_space(&self, now: Duration) -> bool {
        matches!(self.state, JoinState::Serving)
            && (self.quarantined_until..self.vouched_until).contains(&now)
    }

    /// Whether readers or writers hold some of its memory.
    pub(crate) fn is_busy(&self) -> bool {
        self.used_bytes() + self.kept_for_readers_bytes > self.evictable_bytes + self.kept_bytes
    }

    /// The memory that can be had once its readers and writers are done.
    pub(crate) fn unkept_bytes(&self) -> u64 {
        let bound_for_disk = match self.disk.capacity() {
            0 => 0,
            _ => self.kept_for_readers_bytes,
        };
        self.capacity() - self.kept_bytes + bound_for_disk
    }

    /// No less than the memory that can be had now.
    pub(crate) fn most_room_bytes(&self) -> u64 {
        let movable = self.kept_bytes * u64::from(self.disk.capacity() > 0);
        self.space.free_bytes() + self.evictable_bytes + movable
    }

    /// The donor as a reply names it, with as long a guard as it has vouched for.
    pub(crate) fn site_at(&self, now: Duration) -> Site {
        Site {
            guard_micros: micros(self.vouched_until.saturating_sub(now)),
            ..self.site.clone()
        }
    }

    pub(crate) fn free(&mut self, extents: &[Extent]) {
        match &mut self.state {
            JoinState::Reporting(report) => report.memory.free(extents),
            JoinState::Expelled => {}
            _ => self.space.free(extents),
        }
    }

    /// Frees the space of a copy of the object in `slot`.
    pub(crate) fn release(&mut self, slot: Slot, copy: &Replica) {
        let Some(disk_seq) = copy.disk_seq else {
            return self.free(&copy.extents);
        };
        self.disk.dequeue(disk_seq, slot);
        match &mut self.state {
            JoinState::Reporting(report) => report.disk.free(&copy.extents),
            JoinState::Expelled => {}
            _ => self.disk.free(&copy.extents),
        }
    }

    /// Frees the space that is due, and returns the barriers that are.
    pub(crate) fn settle(&mut self, due: Vec<AfterAck>) -> Vec<BarrierId> {
        let mut passed = Vec::new();
        for due in due {
            match due {
                AfterAck::Pass(barrier) => passed.push(barrier),
                AfterAck::Free(extents) => self.free(&extents),
            }
        }
        passed
    }
}

/// The loads under way on one donor, and their bytes. They keep a fast disk busy between lookups.
const MAX_LOADS: usize = 1024;
const MAX_LOAD_BYTES: u64 = 256 << 20;

impl Donor {
    pub(crate) fn takes_loads(&self, now: Duration) -> bool {
        self.may_reuse_space(now) && self.loads < MAX_LOADS && self.load_bytes < MAX_LOAD_BYTES
    }
}
