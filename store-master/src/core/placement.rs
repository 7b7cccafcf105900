//! Making a new object: where its copies go, and what gives way to them.

use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::limits::MAX_GROUP_MEMBERS;
use store_protocol::{Pinning, Status};

use super::allocator::footprint;
use super::catalog::{Catalog, Item, Standing};
use super::donors::{Donor, DonorId, Donors};
use super::groups::GroupId;
use super::ids::Ids;
use super::index::{Object, Phase, Replica, Slot};
use super::pins::Pin;

/// What a put wants for all its keys.
pub(super) struct Wishes<'a> {
    pub(super) replicas: usize,
    pub(super) avoid: &'a [u64],
    /// Best first.
    pub(super) prefer: &'a [DonorId],
    pub(super) pinning: Pinning,
    pub(super) soft_pin_end: Duration,
    /// Whether one of its values has had to take the space of the one that it replaces.
    pub(super) has_displaced: bool,
}

/// One key of a put.
pub(super) struct Value<'a> {
    pub(super) key: &'a [u8],
    pub(super) len: u64,
    /// The key's live object.
    pub(super) replaces: Option<Slot>,
    /// Empty for no group, and `None` for that of the object that it replaces.
    pub(super) group: Option<&'a [u8]>,
}

type Choice = SmallVec<[DonorId; 16]>;

impl Catalog {
    /// Makes an unfinished object under a key that has none, evicting as needed.
    ///
    /// The space may be that of copies whose donors have yet to forget them.
    pub(super) fn reserve(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        value: &Value<'_>,
        wishes: &mut Wishes<'_>,
    ) -> Item {
        if value.replaces.is_none() && self.index.keys() >= self.max_objects {
            return Err(Status::IndexFull);
        }
        // Before room is made, which the old object may not outlive.
        let group = self.group_for(value)?;
        let (pin, pin_end) = match (wishes.pinning, value.replaces) {
            (Pinning::Inherited, Some(old)) => (self.index[old].pin, self.soft_pins.end_of(old)),
            (Pinning::Inherited | Pinning::Unpinned, _) => (Pin::None, None),
            (Pinning::Soft, _) => (Pin::Soft, Some(wishes.soft_pin_end)),
            (Pinning::Hard, _) => (Pin::Hard, None),
        };
        let is_leased = value.replaces.is_some_and(|old| self.is_leased(old, now));

        let bytes = footprint(value.len);
        let donors = match (self.make_room(now, bytes, wishes), value.replaces) {
            // Room that may come is worth the wait, unless it is what this same put has just taken.
            (Err(status), Some(old)) if status == Status::NoSpace || wishes.has_displaced => {
                self.displace(old, now, bytes, status)?;
                wishes.has_displaced = true;
                self.make_room(now, bytes, wishes)?
            }
            (donors, _) => donors?,
        };
        let version = ids.issue();
        let replicas = donors.into_iter().filter_map(|donor| {
            Some(Replica {
                extents: self.donors[donor].space.allocate(bytes)?,
                id: ids.issue(),
                donor,
            })
        });
        let slot = self.index.insert(Object {
            key: value.key.into(),
            version,
            len: value.len,
            replicas: replicas.collect(),
            phase: Phase::Writing,
            leased_until: None,
            guards: 0,
            pin,
            is_grouped: group.is_some(),
        });
        if is_leased {
            self.lease(slot, now);
        }
        if let Some(end) = pin_end {
            self.soft_pins.insert(slot, end);
        }
        if let Some(group) = group {
            self.groups.join(slot, group);
        }
        Ok(slot)
    }

    fn group_for(&self, value: &Value<'_>) -> Result<Option<GroupId>, Status> {
        let inherited = value.replaces.and_then(|old| self.groups.of(old));
        match value.group {
            None => Ok(inherited.cloned()),
            Some([]) => Ok(None),
            Some(id) if inherited.is_some_and(|it| **it == *id) => Ok(inherited.cloned()),
            Some(id) if self.groups.members(id).len() < MAX_GROUP_MEMBERS => Ok(Some(id.into())),
            Some(_) => Err(Status::GroupFull),
        }
    }

    /// Retires `old` for a replacement that has no room beside it, if that is sure to make room.
    /// Otherwise it stays, and the put waits or gets its `refusal`.
    fn displace(
        &mut self,
        old: Slot,
        now: Duration,
        bytes: u64,
        refusal: Status,
    ) -> Result<(), Status> {
        let object = &self.index[old];
        let own = footprint(object.len);
        let (kept, unoffered) = match self.standing(old) {
            Standing::Kept => (own, own),
            Standing::Busy => (0, own),
            Standing::Evictable(_) => (0, 0),
        };
        let mut donors = object.replicas.iter().map(|it| &self.donors[it.donor]);
        let fits =
            |donor: &Donor| donor.takes_puts(now) && donor.obtainable_bytes() + unoffered >= bytes;
        if object.guards == 0 && donors.clone().any(fits) {
            self.retire(old);
            Ok(())
        } else if donors.any(|donor| donor.capacity - donor.kept_bytes + kept >= bytes) {
            Err(Status::Again)
        } else {
            Err(refusal)
        }
    }

    /// Chooses donors that have `bytes` free. It evicts only once that is sure to be enough.
    fn make_room(
        &mut self,
        now: Duration,
        bytes: u64,
        wishes: &Wishes<'_>,
    ) -> Result<Choice, Status> {
        let able = self
            .donors
            .iter()
            .filter(|(_, donor)| donor.takes_puts(now) && donor.obtainable_bytes() >= bytes);
        let mut able: Choice = able.map(|(id, _)| id).collect();
        if able.is_empty() {
            let mut donors = self.donors.iter();
            let may_clear = donors.any(|(_, donor)| donor.capacity - donor.kept_bytes >= bytes);
            return Err(if may_clear {
                Status::Again
            } else {
                Status::NoSpace
            });
        }
        let is_welcome = |id: DonorId| !wishes.avoid.contains(&self.donors[id].site.donor);
        if able.iter().any(|&id| is_welcome(id)) {
            able.retain(|id| is_welcome(*id));
        }

        let wanted = wishes.replicas.min(able.len());
        let has_room = |donors: &Donors, id: DonorId| donors[id].space.free_bytes() >= bytes;
        let with_room = |donors: &Donors| able.iter().filter(|&&id| has_room(donors, id)).count();
        let evicted_before = self.evicted.objects;
        while with_room(&self.donors) < wanted {
            self.evict_next();
        }
        self.evicted.rooms += u64::from(self.evicted.objects > evicted_before);

        able.retain(|id| has_room(&self.donors, *id));
        let free_share = |&id: &DonorId| {
            let donor = &self.donors[id];
            donor.space.free_bytes() as f64 / donor.capacity as f64
        };
        let rank = |id: &DonorId| wishes.prefer.iter().take_while(|&it| it != id).count();
        able.select_nth_unstable_by(wanted - 1, |a, b| {
            let emptiest_first = free_share(b).total_cmp(&free_share(a));
            rank(a).cmp(&rank(b)).then(emptiest_first).then(a.cmp(b))
        });
        able.truncate(wanted);
        Ok(able)
    }

    /// Evicts the policy's victim, and the members of its group that have no more claim to stay.
    fn evict_next(&mut self) {
        let victim = self.policy.victim().expect("a donor has evictable bytes");
        let mut victims = SmallVec::<[Slot; 4]>::from_slice(&[victim]);
        if self.index[victim].is_grouped
            && let Some(group) = self.groups.of(victim)
        {
            let is_alike = |&it: &Slot| it != victim && self.standing(it) == self.standing(victim);
            victims.extend(self.groups.members(group).iter().copied().filter(is_alike));
        }
        for victim in victims {
            self.evicted.objects += 1;
            self.evicted.bytes += self.index[victim].len;
            self.retire(victim);
        }
    }
}
