//! One donor as the master knows it: its stage, its space and its stream of orders.

use std::time::Duration;

use hashlink::LinkedHashSet;
use smallvec::SmallVec;
use store_protocol::{DonorIdentity, Extent, Join, Site, micros};

use super::CallId;
use super::allocator::Allocator;
use super::barriers::BarrierId;
use super::disk::Disk;
use super::hosts::{HostId, host_of};
use super::index::{Replica, Slot};
use super::movable::Movable;
use super::stream::{Due, Stream};

pub(super) struct Donor {
    pub(super) stage: Stage,
    /// Its latest join, which names its connection.
    pub(super) join: CallId,
    /// The start count and the attempt of that join.
    pub(super) attempt: (u64, u64),
    pub(super) joined_at: Duration,
    /// Whether it has answered on that connection, and so was alive after it joined.
    pub(super) has_answered: bool,
    pub(super) site: Site,
    /// The id that it has given up, or zero.
    pub(super) former_id: u64,
    /// Whether it has taken over from another process.
    pub(super) has_taken_over: bool,
    pub(super) host: HostId,
    pub(super) memory: Extent,
    pub(super) space: Allocator,
    pub(super) disk: Disk,
    /// The memory of its copies that could be evicted now.
    pub(super) evictable_bytes: u64,
    /// The part of that which goes only when nothing else can.
    pub(super) soft_pinned_bytes: u64,
    /// The memory of its copies that a lease or a pin keeps from eviction.
    pub(super) kept_bytes: u64,
    /// The part of that which only readers keep from going to a disk.
    pub(super) kept_for_readers_bytes: u64,
    /// Kept only in a store that has disks.
    pub(super) movable: Movable,
    /// The objects that it could take out of its memory at once, since its disk has them too. Kept
    /// only where objects leave memory for a disk alone.
    pub(super) twins: LinkedHashSet<Slot>,
    /// The loads from its disk that are under way, and their bytes.
    pub(super) loads: usize,
    pub(super) load_bytes: u64,
    /// Ticks since its last answer. Counting these, and not time, forgives a pause of the master.
    pub(super) silent_ticks: u32,
    /// The same, or since its latest join if that is fewer.
    pub(super) idle_ticks: u32,
    /// Ticks for which writes have waited for its disk to sync.
    pub(super) unsynced_ticks: u32,
    pub(super) farewell: Option<Farewell>,
    pub(super) stream: Stream,
    /// Until then, readers may trust guards from before it joined.
    quarantined_until: Duration,
    /// Until then, it lets no other master reuse its space.
    pub(super) vouched_until: Duration,
}

pub(super) enum Stage {
    /// It is sending its manifest, or waiting to be asked for it.
    Reporting(Box<Report>),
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
#[derive(Default)]
pub(super) struct Report {
    pub(super) memory: Claims,
    pub(super) disk: Claims,
    /// Whether the master has asked for it, which it does once it knows what to believe of it.
    pub(super) is_requested: bool,
    /// What the donor's join says of it.
    pub(super) has_copies: bool,
    pub(super) is_migrated: bool,
}

/// The space that a manifest lists. Which space is free shows only at its end.
#[derive(Default)]
pub(super) struct Claims {
    pub(super) taken: Vec<Extent>,
    pub(super) taken_bytes: u64,
    /// What has been retired of that already.
    pub(super) freed: Vec<Extent>,
}

/// A donor's wish to leave.
#[derive(Clone, Copy)]
pub(super) struct Farewell {
    pub(super) call: CallId,
    pub(super) deadline: Duration,
    /// Whether it stays until then even if its handover is done.
    pub(super) lingers: bool,
    pub(super) lost_objects: u64,
}

impl Donor {
    pub(super) fn new(call: CallId, join: Join, host: HostId, now: Duration) -> Self {
        Self {
            stage: Stage::Reporting(Box::new(Report {
                has_copies: join.has_copies,
                is_migrated: join.is_migrated,
                ..Report::default()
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
            disk: Disk::new(join.disk_bytes),
            evictable_bytes: 0,
            soft_pinned_bytes: 0,
            kept_bytes: 0,
            kept_for_readers_bytes: 0,
            movable: Movable::default(),
            twins: LinkedHashSet::new(),
            loads: 0,
            load_bytes: 0,
            silent_ticks: 0,
            idle_ticks: 0,
            unsynced_ticks: 0,
            farewell: None,
            stream: Stream::default(),
            quarantined_until: now + Duration::from_micros(join.guarded_micros),
            vouched_until: Duration::ZERO,
        }
    }

    pub(super) fn identity(&self) -> DonorIdentity {
        DonorIdentity {
            donor: self.site.donor,
            start_count: self.attempt.0,
            address: self.site.address.clone(),
            incarnation: self.site.incarnation,
        }
    }

    pub(super) fn is(&self, process: &DonorIdentity) -> bool {
        (self.site.donor, self.attempt.0, self.site.incarnation)
            == (process.donor, process.start_count, process.incarnation)
    }

    /// Whether it has one, even if that has no room to lend at the moment.
    pub(super) fn has_disk(&self) -> bool {
        self.attempt.0 > 0 || self.disk.capacity() > 0
    }

    pub(super) fn capacity(&self) -> u64 {
        self.memory.len
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.capacity() - self.space.free_bytes()
    }

    pub(super) fn names(&self) -> SmallVec<[&str; 4]> {
        let Site { name, address, .. } = &self.site;
        let mut names = SmallVec::from([name, address, host_of(name), host_of(address)]);
        names.sort_unstable();
        names.dedup();
        names
    }

    pub(super) fn is_connected(&self) -> bool {
        !matches!(self.stage, Stage::Absent | Stage::Expelled)
    }

    pub(super) fn is_reporting(&self) -> bool {
        matches!(self.stage, Stage::Reporting(_))
    }

    pub(super) fn report(&self) -> Option<&Report> {
        match &self.stage {
            Stage::Reporting(report) => Some(report),
            _ => None,
        }
    }

    /// Whether it waits for the master to learn which roster holds.
    pub(super) fn is_parked(&self) -> bool {
        self.report().is_some_and(|it| !it.is_requested)
    }

    pub(super) fn is_expelled(&self) -> bool {
        matches!(self.stage, Stage::Expelled)
    }

    /// Whether readers may be sent to its copies.
    pub(super) fn is_readable(&self) -> bool {
        matches!(self.stage, Stage::Enrolling | Stage::Serving)
    }

    /// The same for one of them.
    pub(super) fn serves(&self, copy: &Replica) -> bool {
        self.is_readable() && !(copy.is_on_disk() && self.hides_disk())
    }

    /// A disk that was withdrawn still takes what its donor saves when it leaves.
    pub(super) fn hides_disk(&self) -> bool {
        self.disk.is_withdrawn && self.farewell.is_none()
    }

    /// Whether it is waiting for its sole copies to be moved.
    pub(super) fn is_leaving(&self) -> bool {
        self.farewell.is_some() && self.is_readable()
    }

    /// Whether its copies can be read, and it has not asked to leave.
    pub(super) fn is_staying(&self) -> bool {
        self.farewell.is_none() && self.is_readable()
    }

    /// Whether new copies may go here.
    pub(super) fn takes_puts(&self, now: Duration) -> bool {
        self.may_reuse_space(now) && self.farewell.is_none()
    }

    pub(super) fn may_reuse_space(&self, now: Duration) -> bool {
        matches!(self.stage, Stage::Serving)
            && (self.quarantined_until..self.vouched_until).contains(&now)
    }

    /// Whether readers or writers hold some of its memory.
    pub(super) fn is_busy(&self) -> bool {
        self.used_bytes() + self.kept_for_readers_bytes > self.evictable_bytes + self.kept_bytes
    }

    /// The memory that can be had once its readers and writers are done.
    pub(super) fn unkept_bytes(&self) -> u64 {
        let bound_for_disk = match self.disk.capacity() {
            0 => 0,
            _ => self.kept_for_readers_bytes,
        };
        self.capacity() - self.kept_bytes + bound_for_disk
    }

    /// The donor as a reply names it, with as long a guard as it has vouched for.
    pub(super) fn site_at(&self, now: Duration) -> Site {
        Site {
            guard_micros: micros(self.vouched_until.saturating_sub(now)),
            ..self.site.clone()
        }
    }

    pub(super) fn free(&mut self, extents: &[Extent]) {
        match &mut self.stage {
            Stage::Reporting(report) => report.memory.freed.extend_from_slice(extents),
            Stage::Expelled => {}
            _ => self.space.free(extents),
        }
    }

    /// Frees the space of a copy of the object in `slot`.
    pub(super) fn release(&mut self, slot: Slot, copy: &Replica) {
        let Some(turn) = copy.turn else {
            return self.free(&copy.extents);
        };
        self.disk.dequeue(turn, slot);
        match &mut self.stage {
            Stage::Reporting(report) => report.disk.freed.extend_from_slice(&copy.extents),
            Stage::Expelled => {}
            _ => self.disk.free(&copy.extents),
        }
    }

    /// Frees the space that is due, and returns the barriers that are.
    pub(super) fn settle(&mut self, due: Vec<Due>) -> Vec<BarrierId> {
        let mut passed = Vec::new();
        for due in due {
            match due {
                Due::Pass(barrier) => passed.push(barrier),
                Due::Free(extents) => self.free(&extents),
            }
        }
        passed
    }
}
