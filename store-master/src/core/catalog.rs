//! The life of an object, from its reservation to the freeing of its space.

use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::{self as wire, Id, Keys, Located, Placement, Status};

use super::allocator::footprint;
use super::donors::{DonorId, Donors};
use super::ids::Ids;
use super::index::{Index, Object, Phase, Replica, Slot};
use super::list::List;
use super::policy::{Lru, Policy};
use crate::Config;

/// One key of a batch: its object, or why it has none.
pub(super) type Item = Result<Slot, Status>;

/// Keeps the index, the eviction policy and the donors' accounts in step.
pub(super) struct Catalog {
    pub(super) index: Index,
    pub(super) donors: Donors,
    pub(super) policy: Box<dyn Policy>,
    pub(super) evicted: Evicted,
    /// Leased objects. All leases are equally long, so this is the order in which they end.
    leases: List,
    lease: Duration,
    max_objects: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Evicted {
    pub(super) objects: u64,
    pub(super) bytes: u64,
}

/// Where a put wants its copies.
pub(super) struct Wishes<'a> {
    pub(super) replicas: usize,
    pub(super) avoid: &'a [u64],
}

/// What a put that needs room can expect of an object's space.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Evictable,
    /// Not worth waiting for.
    Leased,
    /// Held for a moment, by a writer or by readers.
    Busy,
}

impl Catalog {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            index: Index::default(),
            donors: Donors::default(),
            policy: Box::new(Lru::default()),
            evicted: Evicted::default(),
            leases: List::default(),
            lease: config.lease,
            max_objects: config.max_objects as usize,
        }
    }

    /// The object that readers see under `key`.
    pub(super) fn find_live(&self, key: &[u8]) -> Item {
        if !Keys::is_valid(key) {
            return Err(Status::InvalidKey);
        }
        let is_live = |&slot: &Slot| self.index[slot].phase == Phase::Live;
        self.index.find(key).filter(is_live).ok_or(Status::NotFound)
    }

    /// Makes an unfinished object under a key that is not in use, evicting as needed.
    ///
    /// The space may be that of copies whose donors have yet to forget them.
    pub(super) fn reserve(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        key: &[u8],
        len: u64,
        wishes: &Wishes<'_>,
    ) -> Item {
        if self.index.keys() >= self.max_objects {
            return Err(Status::IndexFull);
        }
        let bytes = footprint(len);
        let donors = self.make_room(now, bytes, wishes)?;
        let version = ids.issue();
        let replicas = donors.into_iter().filter_map(|donor| {
            Some(Replica {
                extents: self.donors[donor].space.allocate(bytes)?,
                id: ids.issue(),
                donor,
            })
        });
        Ok(self.index.insert(Object {
            key: key.into(),
            version,
            len,
            replicas: replicas.collect(),
            phase: Phase::Writing,
            leased_until: None,
            guards: 0,
        }))
    }

    /// Chooses donors that have `bytes` free. It evicts only once that is sure to be enough.
    fn make_room(
        &mut self,
        now: Duration,
        bytes: u64,
        wishes: &Wishes<'_>,
    ) -> Result<SmallVec<[DonorId; 16]>, Status> {
        let able = self.donors.iter().filter(|(_, donor)| {
            donor.takes_puts(now) && donor.space.free_bytes() + donor.evictable_bytes >= bytes
        });
        let mut able: SmallVec<[_; 16]> = able.map(|(id, _)| id).collect();
        if able.is_empty() {
            let mut donors = self.donors.iter();
            let may_clear = donors.any(|(_, donor)| donor.capacity - donor.leased_bytes >= bytes);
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
        while able
            .iter()
            .filter(|&&id| has_room(&self.donors, id))
            .count()
            < wanted
        {
            let victim = self.policy.victim().ok_or(Status::Again)?;
            self.evicted.objects += 1;
            self.evicted.bytes += self.index[victim].len;
            self.retire(victim);
        }

        able.retain(|id| has_room(&self.donors, *id));
        let free_share = |&id: &DonorId| {
            let donor = &self.donors[id];
            donor.space.free_bytes() as f64 / donor.capacity as f64
        };
        let emptiest_first = |a: &_, b: &_| free_share(b).total_cmp(&free_share(a)).then(a.cmp(b));
        able.select_nth_unstable_by(wanted - 1, emptiest_first);
        able.truncate(wanted);
        Ok(able)
    }

    /// Takes from an unfinished object the copies that `is_lost` picks. Their space is free at
    /// once if no writer was told of it, and otherwise when that writer's token is fenced.
    pub(super) fn give_up(&mut self, slot: Slot, writer: Option<Id>, is_lost: impl Fn(Id) -> bool) {
        self.index[slot].replicas.retain(|replica| {
            if !is_lost(replica.id) {
                return true;
            }
            let extents = std::mem::take(&mut replica.extents);
            match writer {
                Some(token) => self.donors.fence_then_free(replica.donor, token, extents),
                None => self.donors[replica.donor].space.free(&extents),
            }
            false
        });
    }

    /// Ends an object's put: it goes live if it has a copy left, and otherwise away.
    pub(super) fn conclude(&mut self, slot: Slot) -> Item {
        if self.index[slot].replicas.is_empty() {
            self.retire(slot);
            return Err(Status::Again);
        }
        self.update(slot, |object| object.phase = Phase::Live);
        Ok(slot)
    }

    pub(super) fn lease(&mut self, slot: Slot, now: Duration) {
        if !self.lease.is_zero() {
            let until = Some(now + self.lease);
            self.update(slot, |object| object.leased_until = until);
            self.leases.push_back(slot);
        }
    }

    pub(super) fn is_leased(&self, slot: Slot, now: Duration) -> bool {
        self.index[slot].leased_until > Some(now)
    }

    pub(super) fn expire_leases(&mut self, now: Duration) {
        while let Some(slot) = self
            .leases
            .front()
            .filter(|&slot| !self.is_leased(slot, now))
        {
            self.leases.remove(slot);
            self.update(slot, |object| object.leased_until = None);
        }
    }

    pub(super) fn guard(&mut self, slot: Slot) {
        self.update(slot, |object| object.guards += 1);
    }

    pub(super) fn unguard(&mut self, slot: Slot) {
        self.update(slot, |object| object.guards -= 1);
        self.free_if_unused(slot);
    }

    /// Takes an object's key from it, and has its donors forget it.
    pub(super) fn retire(&mut self, slot: Slot) {
        self.update(slot, |object| object.phase = Phase::Retired);
        self.leases.remove(slot);
        let key_hash = self.index.unlist(slot);
        for replica in &self.index[slot].replicas {
            self.donors.forget(replica.donor, replica.id, key_hash);
        }
        self.free_if_unused(slot);
    }

    /// Takes every copy on `donor` out of the index, and retires the objects that had no other.
    pub(super) fn drop_copies_on(&mut self, donor: DonorId) {
        let is_there = |replica: &Replica| replica.donor == donor;
        let objects = self.index.iter();
        let touched = objects.filter(|(_, object)| object.replicas.iter().any(is_there));
        for slot in touched.map(|(slot, _)| slot).collect::<Vec<_>>() {
            let object = &mut self.index[slot];
            object.replicas.retain(|replica| !is_there(replica));
            if object.replicas.is_empty() && object.phase == Phase::Live {
                self.retire(slot);
            }
        }
    }

    /// The donors of the copies of `items`, with repeats.
    pub(super) fn donors_of(&self, items: &[Item]) -> Vec<DonorId> {
        let slots = items.iter().flatten();
        let replicas = slots.flat_map(|&slot| &self.index[slot].replicas);
        replicas.map(|replica| replica.donor).collect()
    }

    /// Tells a client where `items` lie.
    pub(super) fn locate(&self, items: &[Item], now: Duration) -> Located {
        let mut named = SmallVec::<[DonorId; 16]>::new();
        let mut place = |replica: &Replica| {
            let site = named.iter().position(|&donor| donor == replica.donor);
            let site = site.unwrap_or_else(|| {
                named.push(replica.donor);
                named.len() - 1
            });
            Placement {
                id: replica.id,
                site: site as u32,
                extents: replica.extents.to_vec(),
            }
        };
        let objects = items
            .iter()
            .map(|item| match item.map(|slot| &self.index[slot]) {
                Ok(object) => wire::Object {
                    status: Status::Done.into(),
                    version: object.version,
                    len: object.len,
                    placements: object.replicas.iter().map(&mut place).collect(),
                },
                Err(status) => status.into(),
            });
        Located {
            objects: objects.collect(),
            sites: named
                .iter()
                .map(|&id| self.donors[id].site_at(now))
                .collect(),
            token: None,
        }
    }

    /// Every change that can alter an object's [`Standing`] goes through here.
    fn update(&mut self, slot: Slot, change: impl FnOnce(&mut Object)) {
        let object = &mut self.index[slot];
        let before = Standing::of(object);
        change(object);
        let after = Standing::of(object);
        if before == after {
            return;
        }
        let bytes = footprint(object.len);
        for replica in &object.replicas {
            let donor = &mut self.donors[replica.donor];
            match before {
                Standing::Evictable => donor.evictable_bytes -= bytes,
                Standing::Leased => donor.leased_bytes -= bytes,
                Standing::Busy => {}
            }
            match after {
                Standing::Evictable => donor.evictable_bytes += bytes,
                Standing::Leased => donor.leased_bytes += bytes,
                Standing::Busy => {}
            }
        }
        if before == Standing::Evictable {
            self.policy.withhold(slot);
        } else if after == Standing::Evictable {
            self.policy.offer(slot);
        }
    }

    fn free_if_unused(&mut self, slot: Slot) {
        let object = &self.index[slot];
        if object.phase == Phase::Retired && object.guards == 0 {
            for replica in self.index.remove(slot).replicas {
                self.donors[replica.donor].space.free(&replica.extents);
            }
        }
    }
}

impl Standing {
    fn of(object: &Object) -> Self {
        match (object.phase, object.leased_until, object.guards) {
            (Phase::Live, Some(_), _) => Self::Leased,
            (Phase::Live, None, 0) => Self::Evictable,
            _ => Self::Busy,
        }
    }
}

/// The status that a client gets for an item.
pub(super) fn status_of(item: &Item) -> Status {
    item.err().unwrap_or(Status::Done)
}
