//! Where each of a leaver's objects goes.
//!
//! Free room comes first: in another donor's memory, where the object stays readable, and then on
//! the leaver's own disk. After that it takes the place of what is worth less, in the same order.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::queue::{HandoverQueue, Priority, PromptRun};
use crate::core::catalog::Catalog;
use crate::core::donors::Donor;
use crate::core::ids::{DonorId, Slot};
use crate::core::objects::{Pin, Replica};
use crate::core::policy::Worth;
use crate::core::space::{disk_footprint, footprint};

/// A receiver, or the leaver's disk, is given up once it has failed a handover this often.
const MAX_FAILURES: u8 = 3;

/// A receiver is kept for this share of the leaver's memory, since runs that follow each other are
/// often parts of one prompt.
const QUANTUM_SHARE: u64 = 16;

pub(crate) enum Destination {
    Donor(DonorId),
    /// The leaver's own.
    Disk,
    /// A donor that has room is about to take copies.
    Soon,
    /// There is none, or none better than the disk that has the object already.
    None,
}

pub(crate) struct DestinationSearch {
    run: Option<PromptRun>,
    /// The bytes of that run which are still to be placed.
    run_bytes: u64,
    receiver: Option<DonorId>,
    quantum: u64,
    quantum_left: u64,
    failures: BTreeMap<DonorId, u8>,
    disk: OwnDisk,
    /// The windows of spills that the disk did not take whole, and whether the present one is such.
    failed_windows: u8,
    has_window_failed: bool,
    /// By [`RoomCost`], the fewest bytes that found no receiver in this step. What follows is worth no
    /// more, so nothing as long is worth another search.
    refused: [u64; 2],
}

/// What the leaver's disk can still take. Its size may change meanwhile.
#[derive(Clone, Copy)]
enum OwnDisk {
    /// Anything but the bytes that this handover has saved there may give way.
    Yielding { saved: u64 },
    /// Only its free room is left.
    Held,
}

/// What room in a receiver's memory may cost.
#[derive(Clone, Copy)]
enum RoomCost {
    Nothing,
    LesserObjects,
}

/// One object that is looking for a receiver.
#[derive(Clone, Copy)]
struct Evacuee {
    now: Duration,
    leaver: DonorId,
    bytes: u64,
    worth: Worth,
}

impl DestinationSearch {
    pub(crate) fn new(leaver: &Donor) -> Self {
        Self {
            run: None,
            run_bytes: 0,
            receiver: None,
            quantum: leaver.capacity() / QUANTUM_SHARE,
            quantum_left: 0,
            failures: BTreeMap::new(),
            disk: OwnDisk::Yielding { saved: 0 },
            failed_windows: 0,
            has_window_failed: false,
            refused: [u64::MAX; 2],
        }
    }

    /// Other calls may have made room since the last step.
    pub(crate) fn look_afresh(&mut self) {
        self.refused = [u64::MAX; 2];
    }

    pub(crate) fn note_failure(&mut self, receiver: DonorId) {
        let failures = self.failures.entry(receiver).or_default();
        *failures = failures.saturating_add(1);
        self.receiver = None;
    }

    pub(crate) fn note_spill(&mut self, bytes: u64, has_found_room: bool) {
        match &mut self.disk {
            OwnDisk::Yielding { saved } if has_found_room => *saved += disk_footprint(bytes),
            disk => *disk = OwnDisk::Held,
        }
    }

    /// The disk may only have been busy, since gets spill too.
    pub(super) fn note_unwritten(&mut self, bytes: u64) {
        if let OwnDisk::Yielding { saved } = &mut self.disk {
            *saved = saved.saturating_sub(disk_footprint(bytes));
        }
        if !std::mem::replace(&mut self.has_window_failed, true) {
            self.failed_windows = self.failed_windows.saturating_add(1);
        }
    }

    pub(super) fn end_disk_window(&mut self) {
        self.has_window_failed = false;
    }

    /// Goes on to the object at `priority`. The receiver changes between runs, so each stays whole.
    pub(crate) fn turn_to(&mut self, catalog: &Catalog, queue: &HandoverQueue, priority: Priority) {
        if self.run.replace(priority.run) == Some(priority.run) {
            return;
        }
        let slots = queue.rest_of_run(priority);
        let slots = slots.filter(|&it| catalog.index.contains(it));
        self.run_bytes = slots.map(|it| footprint(catalog.index[it].len)).sum();
        let takes_run = |it: &DonorId| {
            catalog.donors.get(*it).is_some() && catalog.has_room(*it, self.run_bytes)
        };
        self.receiver = self
            .receiver
            .filter(|it| self.quantum_left > 0 && takes_run(it));
    }

    pub(crate) fn destination(
        &mut self,
        catalog: &mut Catalog,
        now: Duration,
        leaver: DonorId,
        slot: Slot,
    ) -> Destination {
        let (len, pin) = (catalog.index[slot].len, catalog.index[slot].pin);
        let policy = &catalog.policy;
        let object = Evacuee {
            now,
            leaver,
            bytes: footprint(len),
            worth: match pin {
                Pin::Hard => Worth::INFINITY,
                _ => policy.score(slot, policy.now(), pin == Pin::Soft).worth,
            },
        };
        let is_on_disk = catalog.readable_replicas(slot).any(Replica::is_on_disk);
        let own = &catalog.donors[leaver].disk;
        let room = match self.disk {
            _ if self.failed_windows >= MAX_FAILURES => 0,
            OwnDisk::Yielding { saved } => own.offered_bytes().saturating_sub(saved),
            OwnDisk::Held => own.free_bytes(),
        };
        let fits_disk = !is_on_disk && disk_footprint(len) <= room;
        let is_free = disk_footprint(len) <= own.free_bytes();
        // Whoever set a hard pin wants to read the object while the leaver is away, too.
        let settles_for_disk = (is_on_disk || fits_disk && is_free) && pin != Pin::Hard;

        let mut receiver = self.receiver(catalog, object, RoomCost::Nothing);
        if receiver.is_none() && !settles_for_disk {
            receiver = self.receiver(catalog, object, RoomCost::LesserObjects);
        }
        match receiver {
            Some(receiver) => Destination::Donor(receiver),
            None if fits_disk => Destination::Disk,
            None if !is_on_disk && catalog.expects_room(object) => Destination::Soon,
            None => Destination::None,
        }
    }

    fn receiver(
        &mut self,
        catalog: &mut Catalog,
        object: Evacuee,
        cost: RoomCost,
    ) -> Option<DonorId> {
        if object.bytes >= self.refused[cost as usize] {
            return None;
        }
        let current = self.receiver.filter(|&it| catalog.takes(it, object, cost));
        let Some(receiver) = current.or_else(|| self.choose(catalog, object, cost)) else {
            self.refused[cost as usize] = object.bytes;
            return None;
        };
        if current.is_none() {
            (self.receiver, self.quantum_left) = (Some(receiver), self.quantum);
        }
        self.quantum_left = self.quantum_left.saturating_sub(object.bytes);
        self.run_bytes = self.run_bytes.saturating_sub(object.bytes);
        Some(receiver)
    }

    fn choose(&self, catalog: &mut Catalog, object: Evacuee, cost: RoomCost) -> Option<DonorId> {
        let failures = |id: &DonorId| self.failures.get(id).copied().unwrap_or(0);
        let mut able = catalog.donors.matching(|it| it.takes_puts(object.now));
        able.retain(|it| failures(it) < MAX_FAILURES && catalog.takes(*it, object, cost));
        let fewest = able.iter().map(failures).min()?;
        able.retain(|it| failures(it) == fewest);
        match cost {
            // The donors of the leaver's host are likely to stop next.
            RoomCost::Nothing => able.into_iter().min_by_key(|&id| {
                let donor = &catalog.donors[id];
                (
                    !catalog.has_room(id, self.run_bytes),
                    donor.host == catalog.donors[object.leaver].host,
                    Reverse(donor.space.free_bytes()),
                )
            }),
            RoomCost::LesserObjects => catalog.cheapest(able),
        }
    }
}

impl Catalog {
    fn takes(&mut self, id: DonorId, object: Evacuee, cost: RoomCost) -> bool {
        self.donors
            .get(id)
            .is_some_and(|it| it.takes_puts(object.now))
            && match cost {
                RoomCost::Nothing => self.has_room(id, object.bytes),
                RoomCost::LesserObjects => self.gives_way(id, object),
            }
    }

    /// Whether a donor can make room with the loss of nothing that is worth as much.
    fn gives_way(&mut self, id: DonorId, object: Evacuee) -> bool {
        let donor = &self.donors[id];
        let wanted = object.bytes + self.reserve_bytes(donor, object.bytes);
        if self.obtainable_bytes(donor) < wanted {
            return false;
        }
        let (mut free, mut dearest, mut spilled) = (donor.space.free_bytes(), 0.0, 0);
        let mut victims = self.policy.victims_on(id.position());
        while free < wanted
            && let Some((victim, worth)) = victims.next()
        {
            let len = self.index[victim].len;
            (free, dearest) = (free + footprint(len), worth.max(dearest));
            spilled += disk_footprint(len);
        }
        let may_lose = self.evict_from_memory || self.evict_from_disk;
        spilled <= donor.disk.free_bytes() || may_lose && dearest < object.worth
    }

    /// Whether a donor with free room is joining, or is only late with an answer.
    fn expects_room(&self, object: Evacuee) -> bool {
        self.donors.iter().any(|(id, it)| {
            let has_room = match it.is_reporting() {
                true => it.capacity() >= object.bytes,
                false => self.has_room(id, object.bytes),
            };
            it.is_connected() && it.leaving.is_none() && !it.takes_puts(object.now) && has_room
        })
    }
}
