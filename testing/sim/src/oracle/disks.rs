//! Where a copy on a disk is promised less than one in memory, and where more.

use store_master::simulation::SessionId;
use store_protocol::limits::DISK_BLOCK_BYTES;
use store_protocol::{Fetched, Id};

use super::copies::{Copy, Membership};
use super::{Oracle, Write, WriteId};
use crate::scenario::AMPLE_BLOCKS;

impl Membership {
    /// Whether eviction is no excuse here, since every copy can go to the disk and stay there.
    pub(super) fn always_has_room(&self) -> bool {
        self.has_joined && self.disk_bytes >= AMPLE_BLOCKS * DISK_BLOCK_BYTES
    }
}

impl Write {
    /// Whether a master may drop that copy for the sake of one in the other tier which is dead, or
    /// yet to be listed.
    pub(super) fn may_seem_to_outlive(&self, placement: Id) -> bool {
        let is_other = |it: &Copy| it.placement != placement && !it.is_given_up;
        self.was_spilled && (self.has_lost_a_copy || self.copies.iter().any(is_other))
    }
}

impl Oracle {
    pub(crate) fn is_listed_as_hard_pinned(&self, placement: Id) -> bool {
        self.writes[self.by_id[&placement]].is_listed_as_hard_pinned
    }

    /// Takes a copy whose forget a crash has undone.
    pub(crate) fn revived(&mut self, donor: u64, placement: Id) {
        self.writes[self.by_id[&placement]].copies.push(Copy {
            placement,
            donor,
            is_on_disk: true,
            counts: false,
            is_given_up: true,
        });
    }

    /// Takes a donor's word that it could not write or read some copies.
    pub(super) fn disk_failed(&mut self, session: SessionId, fetched: &Fetched) {
        let loads = &self.members[&session].loads;
        let unread = fetched.failed.iter().filter_map(|it| loads.get(it));
        let unwritten = fetched.unwritten.iter().map(|it| &it.placement);
        let failed: Vec<_> = unread.chain(unwritten).copied().collect();
        self.lose(|copy| failed.contains(&copy.placement));
    }

    /// A spill whose connection has ended counts again once it is repeated or reported.
    pub(super) fn doubt_unanswered_spills(&mut self, member: &Membership) {
        for (_, placement) in &member.commits {
            let copies = self.writes[self.by_id[placement]].copies.iter_mut();
            let spilled = copies.filter(|it| it.placement == *placement && it.is_on_disk);
            spilled.for_each(|it| it.counts = false);
        }
    }

    /// Discounts copies for whose sake a master may have dropped others.
    pub(super) fn lose(&mut self, test: impl Fn(&Copy) -> bool) -> Vec<WriteId> {
        for &id in &self.current {
            let write = &mut self.writes[id];
            write.has_lost_a_copy |= write.copies.iter().any(|it| it.is_on_disk && test(it));
        }
        self.discount(test)
    }
}
