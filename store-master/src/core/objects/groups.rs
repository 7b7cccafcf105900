//! Objects that are leased together and evicted together.

use std::sync::Arc;

use smallvec::SmallVec;

use super::tenants::TenantId;
use crate::core::ids::Slot;
use crate::core::tables::Map;

/// A group's name within its tenant. Members share one copy.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct GroupId {
    tenant: usize,
    pub(crate) name: Arc<[u8]>,
}

impl GroupId {
    pub(crate) fn new(tenant: TenantId, name: &[u8]) -> Self {
        Self {
            tenant: tenant.position(),
            name: name.into(),
        }
    }
}

/// A group lasts as long as it has a member.
#[derive(Default)]
pub(crate) struct Groups {
    members: Map<GroupId, SmallVec<[Slot; 4]>>,
    /// Each member's group, and its position among the members.
    positions: Map<Slot, (GroupId, usize)>,
}

impl Groups {
    pub(crate) fn of(&self, slot: Slot) -> Option<&GroupId> {
        self.positions.get(&slot).map(|(group, _)| group)
    }

    pub(crate) fn members(&self, group: &GroupId) -> &[Slot] {
        self.members.get(group).map_or(&[], |members| members)
    }

    pub(crate) fn join(&mut self, slot: Slot, group: GroupId) {
        let known = self.members.get_key_value(&group);
        let (group, at) = known.map_or((group, 0), |(id, members)| (id.clone(), members.len()));
        self.positions.insert(slot, (group.clone(), at));
        self.members.update(group, |members| members.push(slot));
    }

    pub(crate) fn leave(&mut self, slot: Slot) {
        let Some((group, at)) = self.positions.remove(&slot) else {
            return;
        };
        let members = self.members.get_mut(&group).expect("it has this member");
        members.swap_remove(at);
        if let Some(&moved) = members.get(at) {
            self.positions.insert(moved, (group, at));
        } else if members.is_empty() {
            self.members.remove(&group);
        }
    }
}
