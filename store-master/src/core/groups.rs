//! Objects that are leased together and evicted together.

use std::sync::Arc;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::index::Slot;
use super::tenants::TenantId;

/// A group's name within its tenant. Members share one copy.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct GroupId {
    tenant: usize,
    pub(super) name: Arc<[u8]>,
}

impl GroupId {
    pub(super) fn new(tenant: TenantId, name: &[u8]) -> Self {
        Self {
            tenant: tenant.position(),
            name: name.into(),
        }
    }
}

/// A group lasts as long as it has a member.
#[derive(Default)]
pub(super) struct Groups {
    members: HashMap<GroupId, SmallVec<[Slot; 4]>>,
    /// Each member's group, and its position among the members.
    seats: HashMap<Slot, (GroupId, usize)>,
}

impl Groups {
    pub(super) fn of(&self, slot: Slot) -> Option<&GroupId> {
        self.seats.get(&slot).map(|(group, _)| group)
    }

    pub(super) fn members(&self, group: &GroupId) -> &[Slot] {
        self.members.get(group).map_or(&[], |members| members)
    }

    pub(super) fn join(&mut self, slot: Slot, group: GroupId) {
        let entry = self.members.entry(group);
        let group = entry.key().clone();
        let members = entry.or_default();
        self.seats.insert(slot, (group, members.len()));
        members.push(slot);
    }

    pub(super) fn leave(&mut self, slot: Slot) {
        let Some((group, seat)) = self.seats.remove(&slot) else {
            return;
        };
        let members = self.members.get_mut(&group).expect("it has this member");
        members.swap_remove(seat);
        if let Some(&moved) = members.get(seat) {
            self.seats.insert(moved, (group, seat));
        } else if members.is_empty() {
            self.members.remove(&group);
        }
    }
}
