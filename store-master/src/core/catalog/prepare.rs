//! Telling donors of a put's copies before their bytes have landed.

use std::time::Duration;

use smallvec::{SmallVec, smallvec};
use store_protocol::{self as wire, Inheritance, Located, Placement, Prepare, Status};

use super::Catalog;
use crate::core::donors::ID_BYTES;
use crate::core::ids::{DonorId, Slot};
use crate::core::objects::{Item, Pin};

/// A put that is spread wider would cost more in seals than it saves.
const MAX_PREPARED_DONORS: usize = 16;

/// The seal that a put has on each of its donors.
pub(crate) type PutSeals = SmallVec<[(DonorId, u32); 3]>;

impl Catalog {
    /// Prepares `items` on all the sites of `located` and adds their seals to that, or on none.
    pub(crate) fn prepare(
        &mut self,
        items: &[Item],
        located: &mut Located,
        now: Duration,
    ) -> Option<PutSeals> {
        if located.sites.len() > MAX_PREPARED_DONORS {
            return None;
        }
        let mut puts = SmallVec::<[_; 1]>::new();
        for site in &located.sites {
            let donor = self.donors.connected_as(site.donor)?;
            puts.push((donor, self.put_on(donor, items, now)?));
        }
        let mut seals = PutSeals::new();
        for (donor, (put, bytes)) in puts {
            let stream = self.donors.stream(donor);
            located.seals.push(stream.seals.address_of(put.seal));
            seals.push((donor, put.seal));
            stream.prepare(put, bytes);
        }
        Some(seals).filter(|it| !it.is_empty())
    }

    /// The part of a put that lies on `donor`, and about its bytes, if the donor has room for it.
    fn put_on(&self, donor: DonorId, items: &[Item], now: Duration) -> Option<(Prepare, usize)> {
        // A donor that has no seal at all costs no work.
        self.donors[donor].stream.seals.next(0)?;
        let copy_of = |&slot: &Slot| {
            let mut copies = self.index[slot].replicas.iter();
            Some((slot, copies.find(|it| it.donor == donor)?))
        };
        let mut copies = Vec::with_capacity(items.len());
        copies.extend(items.iter().flatten().filter_map(copy_of));
        let (mut pins_and_groups, mut bytes) = (Vec::new(), 0);
        for (at, &(slot, copy)) in (0..).zip(&copies) {
            bytes += self.index.key_of(slot).bytes.len() + (4 + copy.extents.len()) * ID_BYTES;
            if self.index[slot].pin != Pin::None || self.index[slot].is_grouped {
                let pin_and_group = self.pin_and_group_of(slot, now);
                bytes += pin_and_group.group.len();
                pins_and_groups.push(Inheritance { at, pin_and_group });
            }
        }
        let seal = self.donors[donor].stream.seals.next(bytes)?;

        let keys = copies.iter().map(|it| self.index.key_of(it.0).bytes);
        let objects = copies.iter().map(|&(slot, copy)| wire::Object {
            status: Status::Done,
            version: self.index[slot].version,
            len: self.index[slot].len,
            placements: smallvec![Placement {
                id: copy.id,
                site: 0,
                extents: SmallVec::from_slice(&copy.extents),
            }],
        });
        let &(first, _) = copies.first()?;
        let tenant = &self.tenants[self.index.tenant_of(first)];
        let put = Prepare {
            seal,
            tenant: tenant.name.wire_name().to_owned(),
            keys: keys.collect(),
            objects: objects.collect(),
            replicas: self.index[first].wanted_replicas.into(),
            pins_and_groups,
        };
        Some((put, bytes))
    }

    /// Has later writes of an unfinished object's key wait for its donors, or note that they missed
    /// them: its writer may have sealed it.
    pub(crate) fn forget_prepared(&mut self, slot: Slot) {
        let key_hash = self.index.hash_of(slot);
        for copy in &self.index[slot].replicas {
            self.donors.forget(copy, key_hash);
        }
    }

    /// Whether a visible object is sure to outlive this master. If not, its donors are told of it
    /// now, and it will be once they have answered.
    pub(crate) fn secure(&mut self, slot: Slot) -> bool {
        let mut is_secure = true;
        for copy in &self.index[slot].replicas {
            let donor = &self.donors[copy.donor];
            if donor.is_readable() && donor.stream.seals.is_in_doubt(copy.id) {
                is_secure = false;
                if donor.stream.seals.has_unsent() {
                    self.donors.stream(copy.donor).orders(0);
                }
            }
        }
        is_secure
    }
}
