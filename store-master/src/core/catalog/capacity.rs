//! The donors that come and go, and what follows from the memory that they lend.

use std::time::Duration;

use store_protocol::Join;

use super::Catalog;
use crate::core::ids::{CallId, DonorId};

impl Catalog {
    pub(crate) fn add_donor(&mut self, call: CallId, join: Join, now: Duration) -> DonorId {
        let donor = self.donors.insert(call, join, &mut self.hosts, now);
        self.sampler.insert(donor);
        self.measure();
        donor
    }

    /// The donor takes puts from now on.
    pub(crate) fn welcome_donor(&mut self, donor: DonorId) {
        self.sampler.suggest(donor);
        self.hosts[self.donors[donor].host].donors.suggest(donor);
    }

    /// Takes out a donor that no copy refers to.
    pub(crate) fn remove_donor(&mut self, donor: DonorId) {
        self.sampler.remove(donor);
        for copies in self.still_read.values_mut() {
            copies.retain(|it| it.donor != donor);
        }
        self.garbage
            .push(self.donors.remove(donor, &mut self.hosts));
    }

    /// Tells the quotas and the shadows what the donors lend that are here or expected back.
    pub(crate) fn measure(&mut self) {
        let (mut memory, mut disks) = (0, 0);
        for (_, donor) in self.donors.iter().filter(|(_, it)| !it.is_expelled()) {
            (memory, disks) = (memory + donor.capacity(), disks + donor.disk.capacity());
        }
        self.tenants.capacity = memory;
        self.policy.fit(memory + disks, self.index.keys());
    }
}
