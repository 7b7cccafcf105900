//! Taking the copies that a donor's manifest lists into the index.

use std::time::Duration;

use store_protocol::limits::{MAX_GROUP_MEMBERS, MAX_REPLICAS};
use store_protocol::{Commit, Extent, Keys};

use super::Catalog;
use crate::core::donors::{Donor, JoinState};
use crate::core::ids::{DonorId, Slot};
use crate::core::objects::{GroupId, Key, Object, Phase, Replica, Replicas, pin_of};
use crate::core::space::{disk_footprint, footprint};

impl Catalog {
    /// Notes the space of a reported copy of the object in `slot`.
    fn claim(&mut self, id: DonorId, slot: Slot, copy: &Commit) -> Replica {
        let donor = &mut self.donors[id];
        if let JoinState::Reporting(report) = &mut donor.state {
            let claims = match copy.is_on_disk {
                true => &mut report.disk,
                false => &mut report.memory,
            };
            claims.take(&copy.extents);
        }
        if copy.is_on_disk {
            donor.disk.longest = donor.disk.longest.max(copy.len);
        }
        Replica {
            id: copy.placement,
            donor: id,
            extents: copy.extents[..].into(),
            disk_seq: copy.is_on_disk.then(|| donor.disk.enqueue(slot)),
        }
    }

    /// Takes a reported copy into the index, unless its key has a later value.
    pub(crate) fn adopt(
        &mut self,
        donor: DonorId,
        key: Key<'_>,
        copy: &Commit,
        now: Duration,
    ) -> bool {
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
        let slot = self.insert(key, object, pin_end, group);
        self.policy.adopt(slot);
        let replica = self.claim(donor, slot, copy);
        self.edit_replicas(slot, |replicas| replicas.push(replica));
        let _ = self.publish(slot, now);
    }
}

impl Donor {
    pub(crate) fn has_room_for(&self, copy: &Commit) -> bool {
        let JoinState::Reporting(report) = &self.state else {
            return false;
        };
        copy.is_on_disk || footprint(copy.len) <= self.capacity() - report.memory.taken_bytes()
    }

    /// Works out the free space, unless that of the copies is impossible.
    pub(crate) fn end_report(&mut self) -> bool {
        let JoinState::Reporting(report) = &mut self.state else {
            return false;
        };
        let Some(spaces) = report.memory.settle().zip(report.disk.settle()) else {
            return false;
        };
        (self.space, self.disk.space) = spaces;
        true
    }

    pub(crate) fn is_sound(&self, copy: &Commit) -> bool {
        let add = |sum: u64, it: &Extent| sum.checked_add(it.len).filter(|_| it.len > 0);
        Keys::is_valid(copy.name().1)
            && copy.len > 0
            && copy.extents.iter().try_fold(0, add) == Some(footprint_of(copy))
            && (!copy.is_on_disk || copy.extents.iter().all(|it| self.disk.may_have_given(it)))
    }
}

fn footprint_of(copy: &Commit) -> u64 {
    match copy.is_on_disk {
        true => disk_footprint(copy.len),
        false => footprint(copy.len),
    }
}
