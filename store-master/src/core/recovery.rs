//! A master's start: it rebuilds its index from the donors' manifests, and calls wait for that.

use std::time::Duration;

use prost::Message as _;
use store_protocol::limits::{MAX_GROUP_MEMBERS, MAX_REPLICAS};
use store_protocol::{Call, Commit, Extent, Keys, ManifestPage, Reason, ToMaster};

use super::allocator::{Allocator, footprint};
use super::catalog::Catalog;
use super::donor::{Claims, Donor, Stage};
use super::donors::DonorId;
use super::groups::GroupId;
use super::index::{Object, Phase, Replica, Replicas, Slot};
use super::inheritance::pin_of;
use super::tenants::Key;
use super::{CallId, Core, SessionId, disk};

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
        use Call::{Ack, Fetched, Heartbeat, Join, Leave, Ping, Synced, Usage, WithdrawDisk};
        let Some(recovery) = &mut self.recovery else {
            return Some(message);
        };
        if let None
        | Some(
            Ack(_) | Fetched(_) | Heartbeat(_) | Join(_) | Leave(_) | Ping(_) | Synced(_)
            | Usage(_) | WithdrawDisk(_),
        ) = message.call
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
        if self.registrar.succession.is_listening() && now >= wait {
            self.settle_succession();
        }
        let is_due = |recovery: &mut Recovery| {
            let is_reporting = || {
                let mut donors = self.catalog.donors.iter();
                donors.any(|(_, it)| it.is_reporting() && !it.is_parked())
            };
            // A move to a later epoch sends away the donors that have come, for a moment.
            let are_all_here = self.catalog.donors.iter().all(|(_, it)| it.is_readable());
            (self.registrar.succession.have_all_reported() && are_all_here)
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

    /// Asks for the manifest, two pages at a time so that donor and master work side by side.
    pub(super) fn request_manifest(&mut self, id: DonorId) {
        let donor = &mut self.catalog.donors[id];
        let away_since = self.registrar.members.away_since(donor);
        let has_disk = donor.has_disk();
        if let Stage::Reporting(report) = &mut donor.stage {
            report.is_requested = true;
        }
        self.registrar.note_turnover();
        let stream = self.catalog.donors.stream(id);
        match away_since {
            Some(era) => self.latest_return = self.latest_return.max(era),
            None => stream.orders(0).wipe = true,
        }
        if has_disk {
            // A power cut could bring back what it has just forgotten, and so does not report.
            stream.require_sync();
        }
        stream.orders(0).report = true;
        stream.start_message();
        stream.orders(0).report = true;
        self.note_progress();
    }

    pub(super) fn take_page(&mut self, donor: DonorId, page: ManifestPage) {
        let reporter = &self.catalog.donors[donor];
        if !reporter.report().is_some_and(|it| it.is_requested) {
            return;
        }
        let id = reporter.site.donor;
        let outdated = self.registrar.members.find_outdated(reporter, &page.copies);
        self.note_progress();
        for (copy, is_outdated) in page.copies.into_iter().zip(outdated) {
            if !self.catalog.donors[donor].has_room_for(&copy) {
                return self.expel(donor, "its manifest lists more than its memory");
            }
            let key = self.catalog.key_of(&copy);
            let key_hash = key.map_or(0, |key| self.catalog.index.hash(key));
            let is_kept = key.is_some_and(|key| {
                self.catalog.donors[donor].is_sound(&copy)
                    && !is_outdated
                    && self.catalog.adopt(donor, key, &copy, self.now)
            });
            if !is_kept {
                (self.catalog.donors).forget_placement(
                    donor,
                    copy.placement,
                    copy.is_on_disk,
                    key_hash,
                );
            }
        }
        if !page.is_last {
            self.catalog.donors.stream(donor).orders(0).report = true;
        } else if self.catalog.donors[donor].end_report() {
            self.catalog.donors.set_stage(donor, Stage::Enrolling);
            self.registrar.succession.note_report(id);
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
    /// Notes the space of a reported copy of the object in `slot`.
    fn claim(&mut self, id: DonorId, slot: Slot, copy: &Commit) -> Replica {
        let donor = &mut self.donors[id];
        if let Stage::Reporting(report) = &mut donor.stage {
            let claims = if copy.is_on_disk {
                &mut report.disk
            } else {
                &mut report.memory
            };
            claims.taken.extend_from_slice(&copy.extents);
            claims.taken_bytes = claims.taken_bytes.saturating_add(footprint_of(copy));
        }
        if copy.is_on_disk {
            donor.disk.longest = donor.disk.longest.max(copy.len);
        }
        Replica {
            id: copy.placement,
            donor: id,
            extents: copy.extents[..].into(),
            turn: copy.is_on_disk.then(|| donor.disk.enqueue(slot)),
        }
    }

    /// Takes a reported copy into the index, unless its key has a later value.
    fn adopt(&mut self, donor: DonorId, key: Key<'_>, copy: &Commit, now: Duration) -> bool {
        let rival = self.index.find(key, Phase::Live);
        let is_wanted = match rival.map(|slot| &self.index[slot]) {
            None => self.has_budget_for(key.bytes),
            Some(object) if object.version == copy.version => {
                // A handover adds a copy for a while, and each may be on a disk too.
                object.replicas.len() < 4 * MAX_REPLICAS as usize
                    && object.len == copy.len
                    && object
                        .replicas
                        .iter()
                        .all(|it| (it.donor, it.is_on_disk()) != (donor, copy.is_on_disk))
            }
            Some(object) => object.version < copy.version,
        };
        if !is_wanted {
            return false;
        }
        match rival {
            Some(slot) if self.index[slot].version == copy.version => {
                let replica = self.claim(donor, slot, copy);
                self.edit_replicas(slot, |replicas| replicas.push(replica));
            }
            _ => self.adopt_object(donor, key, copy, now),
        }
        true
    }

    fn adopt_object(&mut self, donor: DonorId, key: Key<'_>, copy: &Commit, now: Duration) {
        let pin_and_group = copy.pin_and_group.as_deref().cloned().unwrap_or_default();
        let (pin, pin_end) = pin_of(&pin_and_group, now);
        let group = Keys::is_valid(&pin_and_group.group)
            .then(|| GroupId::new(key.tenant, &pin_and_group.group));
        let group = group.filter(|it| self.groups.members(it).len() < MAX_GROUP_MEMBERS);
        let object = Object {
            key: key.bytes.into(),
            version: copy.version,
            len: copy.len,
            replicas: Replicas::new(),
            wanted_replicas: copy.replicas.clamp(1, MAX_REPLICAS) as u8,
            phase: Phase::Writing,
            leased_until: None,
            guards: 0,
            pin,
            is_grouped: group.is_some(),
        };
        let slot = self.insert(key.tenant, object, pin_end, group);
        self.policy.adopt(slot);
        let replica = self.claim(donor, slot, copy);
        self.edit_replicas(slot, |replicas| replicas.push(replica));
        let _ = self.conclude(slot, now);
    }
}

impl Donor {
    fn has_room_for(&self, copy: &Commit) -> bool {
        let Stage::Reporting(report) = &self.stage else {
            return false;
        };
        copy.is_on_disk || footprint(copy.len) <= self.capacity() - report.memory.taken_bytes
    }

    /// Works out the free space, unless that of the copies is impossible.
    fn end_report(&mut self) -> bool {
        let Stage::Reporting(report) = &mut self.stage else {
            return false;
        };
        let spaces = (report.memory.settle(self.memory)).zip(report.disk.settle(self.disk.whole));
        let Some(spaces) = spaces else {
            return false;
        };
        (self.space, self.disk.space) = spaces;
        true
    }

    fn is_sound(&self, copy: &Commit) -> bool {
        let add = |sum: u64, it: &Extent| sum.checked_add(it.len).filter(|_| it.len > 0);
        Keys::is_valid(copy.name().1)
            && copy.len > 0
            && copy.extents.iter().try_fold(0, add) == Some(footprint_of(copy))
            && (!copy.is_on_disk || copy.extents.iter().all(|it| self.disk.may_have_given(it)))
    }
}

impl Claims {
    /// What is free of `whole`, unless the claims overlap or lie outside it.
    fn settle(&mut self, whole: Extent) -> Option<Allocator> {
        let mut space = Allocator::around(whole, &mut self.taken)?;
        space.free(&self.freed);
        Some(space)
    }
}

fn footprint_of(copy: &Commit) -> u64 {
    match copy.is_on_disk {
        true => disk::footprint(copy.len),
        false => footprint(copy.len),
    }
}
