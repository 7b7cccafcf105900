//! A master's start: it rebuilds its index from the donors' manifests, and calls wait for that.

use std::time::Duration;

use prost::Message as _;
use smallvec::smallvec;
use store_protocol::limits::{MAX_GROUP_MEMBERS, MAX_KEY_BYTES, MAX_REPLICAS, MAX_SOFT_PIN};
use store_protocol::{Call, Commit, Extent, Keys, Page, Pinning, Reason, ToMaster};

use super::allocator::{Allocator, footprint};
use super::catalog::Catalog;
use super::donors::{Donor, DonorId, Stage};
use super::index::{Object, Phase, Replica};
use super::pins::Pin;
use super::{CallId, Core, SessionId};

/// The memory of the calls that wait.
const MAX_HELD_BYTES: usize = 256 << 20;

/// The calls that wait until the index is whole.
#[derive(Default)]
pub(super) struct Recovery {
    held: Vec<(SessionId, ToMaster)>,
    held_bytes: usize,
    last_page_at: Duration,
}

impl Recovery {
    pub(super) fn forget(&mut self, session: SessionId) {
        self.held.retain(|(caller, _)| *caller != session);
    }
}

impl Core {
    /// Hands a message back, unless its answer depends on a part of the index that may be missing.
    pub(super) fn hold(&mut self, session: SessionId, message: ToMaster) -> Option<ToMaster> {
        use Call::{Ack, Fetched, Heartbeat, Join, Leave, Usage};
        let Some(recovery) = &mut self.recovery else {
            return Some(message);
        };
        if let None | Some(Ack(_) | Fetched(_) | Heartbeat(_) | Join(_) | Leave(_) | Usage(_)) =
            message.call
        {
            return Some(message);
        }
        let bytes = size_of::<ToMaster>() + message.encoded_len();
        if recovery.held_bytes + bytes <= MAX_HELD_BYTES {
            recovery.held_bytes += bytes;
            recovery.held.push((session, message));
        } else {
            let id = message.id;
            let detail = "too many calls are waiting for the master to rebuild its index";
            self.refuse(CallId { session, id }, Reason::OverLimit, detail);
        }
        None
    }

    /// Serves the calls that wait, if no more manifests are worth waiting for.
    pub(super) fn end_recovery_if_due(&mut self) {
        let (now, wait) = (self.now, self.config.recovery_wait);
        let is_due = |recovery: &mut Recovery| {
            let is_reporting = || self.catalog.donors.iter().any(|(_, it)| it.is_reporting());
            // A move to a later epoch sends away the donors that have come, for a moment.
            let are_all_here = self.catalog.donors.iter().all(|(_, it)| it.is_readable());
            (self.latecomers.have_all_come() && are_all_here)
                || now >= recovery.last_page_at + wait
                || (now >= wait && !is_reporting())
        };
        if let Some(Recovery { held, .. }) = self.recovery.take_if(is_due) {
            let (objects, donors) = (self.usage().objects, self.usage().donors);
            tracing::info!(objects, donors, "the index is ready");
            for (session, ToMaster { id, call }) in held {
                self.dispatch(CallId { session, id }, call);
            }
        }
    }

    /// Stops keeping track of writes for donors that are unlikely to come.
    pub(super) fn give_up_on_latecomers_if_due(&mut self) {
        let long_ago = self.now.saturating_sub(self.config.donor_timeout);
        if (self.latecomers.have_all_come() || self.latecomers.are_behind_since(long_ago))
            && self.catalog.donors.matching(Donor::is_reporting).is_empty()
        {
            self.latecomers.give_up();
        }
    }

    /// Asks for the manifest, two pages at a time so that donor and master work side by side.
    pub(super) fn request_manifest(&mut self, donor: DonorId) {
        let id = self.catalog.donors[donor].site.donor;
        let stream = self.catalog.donors.stream(donor);
        stream.orders(0).wipe = !self.latecomers.may_report(id);
        stream.orders(0).report = true;
        stream.start_message();
        stream.orders(0).report = true;
        self.note_progress();
    }

    pub(super) fn take_page(&mut self, donor: DonorId, page: Page) {
        if !self.catalog.donors[donor].is_reporting() {
            return;
        }
        self.note_progress();
        for copy in page.copies {
            if !self.catalog.donors[donor].has_room_for(&copy) {
                return self.expel(donor, "its manifest lists more than its memory");
            }
            let (placement, key_hash) = (copy.placement, self.catalog.index.hash(&copy.key));
            if self.latecomers.is_outdated(key_hash) || !self.catalog.adopt(donor, copy, self.now) {
                self.catalog.donors.forget(donor, placement, key_hash);
            }
        }
        if !page.is_last {
            self.catalog.donors.stream(donor).orders(0).report = true;
        } else if self.catalog.donors[donor].end_report() {
            let id = self.catalog.donors[donor].site.donor;
            self.latecomers.has_reported(id);
            self.enrol_once_caught_up(donor);
        } else {
            self.expel(donor, "its manifest lists the same space twice");
        }
    }

    fn note_progress(&mut self) {
        if let Some(recovery) = &mut self.recovery {
            recovery.last_page_at = self.now;
        }
    }
}

impl Catalog {
    /// Takes a reported copy into the index, unless it is unsound or its key has a later value.
    fn adopt(&mut self, donor: DonorId, copy: Commit, now: Duration) -> bool {
        if !is_sound(&copy) {
            return false;
        }
        let rival = self.index.find(&copy.key, Phase::Live);
        let is_wanted = match rival.map(|slot| &self.index[slot]) {
            None => self.has_budget_for(&copy.key),
            Some(object) if object.version == copy.version => {
                // A handover adds a copy for a while.
                object.replicas.len() < 2 * MAX_REPLICAS as usize
                    && object.len == copy.len
                    && object.replicas.iter().all(|it| it.donor != donor)
            }
            Some(object) => object.version < copy.version,
        };
        if !is_wanted {
            return false;
        }
        if let Stage::Reporting(report) = &mut self.donors[donor].stage {
            report.taken.extend_from_slice(&copy.extents);
            report.taken_bytes += footprint(copy.len);
        }
        let replica = Replica {
            id: copy.placement,
            donor,
            extents: copy.extents[..].into(),
        };
        match rival {
            Some(slot) if self.index[slot].version == copy.version => {
                self.edit_replicas(slot, |replicas| replicas.push(replica));
            }
            _ => self.adopt_object(copy, replica, now),
        }
        true
    }

    fn adopt_object(&mut self, copy: Commit, replica: Replica, now: Duration) {
        let ties = copy.ties.map(|ties| *ties).unwrap_or_default();
        let soft_pin = Duration::from_micros(ties.soft_pin_micros).min(MAX_SOFT_PIN);
        let (pin, pin_end) = match ties.pinning() {
            Pinning::Hard => (Pin::Hard, None),
            Pinning::Soft if !soft_pin.is_zero() => (Pin::Soft, Some(now + soft_pin)),
            _ => (Pin::None, None),
        };
        let is_grouped = (1..=MAX_KEY_BYTES).contains(&ties.group.len())
            && self.groups.members(&ties.group).len() < MAX_GROUP_MEMBERS;
        let object = Object {
            key: copy.key[..].into(),
            version: copy.version,
            len: copy.len,
            replicas: smallvec![replica],
            wanted_replicas: copy.replicas.clamp(1, MAX_REPLICAS) as u8,
            phase: Phase::Writing,
            leased_until: None,
            guards: 0,
            pin,
            is_grouped,
        };
        let slot = self.insert(object, pin_end, is_grouped.then(|| ties.group.into()));
        let _ = self.conclude(slot, now);
    }
}

impl Donor {
    fn has_room_for(&self, copy: &Commit) -> bool {
        let Stage::Reporting(report) = &self.stage else {
            return false;
        };
        footprint(copy.len) <= self.capacity() - report.taken_bytes
    }

    /// Works out the free space and makes the copies readable, unless their space is impossible.
    fn end_report(&mut self) -> bool {
        let Stage::Reporting(report) = &mut self.stage else {
            return false;
        };
        let Some(space) = Allocator::around(self.memory, &mut report.taken) else {
            return false;
        };
        self.space = space;
        self.space.free(&report.freed);
        self.stage = Stage::Enrolling;
        true
    }
}

fn is_sound(copy: &Commit) -> bool {
    let add = |sum: u64, it: &Extent| sum.checked_add(it.len).filter(|_| it.len > 0);
    Keys::is_valid(&copy.key)
        && copy.len > 0
        && copy.extents.iter().try_fold(0, add) == Some(footprint(copy.len))
}
