//! The pin and the group that an upsert takes from the value that it replaces.
//!
//! That value may give up its space to a write that then has to start again, perhaps under another
//! master. Only the writer outlasts all that, so it is told of them before anything gives way, and
//! names them in each round.

use store_protocol::limits::{MAX_BATCH_KEY_BYTES, MAX_KEY_BYTES};
use store_protocol::{
    Inheritance, PinAndGroup, Pinning, PutParams, PutStart, Reason, Reply, Status,
};

use crate::core::Core;
use crate::core::ids::CallId;

/// The bytes of group ids that a writer may be told of, which leaves its next call room for keys.
const MAX_GROUP_BYTES: usize = MAX_BATCH_KEY_BYTES / 2;

impl Core {
    /// The answer to an upsert whose writer does not yet know all that it inherits.
    pub(super) fn tell_inheritance(&self, put: CallId, start: &PutStart) -> Option<Reply> {
        let params = start.params.as_deref().filter(|it| it.replace)?;
        let (catalog, tenant) = (&self.catalog, self.tenant_of(put.session));
        let (mut inherited, mut group_bytes) = (Vec::new(), 0);
        for (at, key) in start.keys.iter().enumerate() {
            let Ok(old) = catalog.find_live(catalog.index.hashed(tenant.key(key))) else {
                continue;
            };
            let pin_and_group = inherited_part(catalog.pin_and_group_of(old, self.now), params);
            let known = recalled_for(params, at).cloned().unwrap_or_default();
            group_bytes += pin_and_group.group.len();
            if group_bytes > MAX_GROUP_BYTES {
                let detail =
                    "the values to replace have too many bytes of group ids; use smaller batches";
                return Some(Reply::refusal(Reason::OverLimit, detail));
            }
            if (pin_and_group.pinning, &pin_and_group.group) != (known.pinning, &known.group) {
                inherited.push(Inheritance {
                    at: at as u32,
                    pin_and_group,
                });
            }
        }
        (!inherited.is_empty()).then(|| {
            let mut located = catalog.locate(&vec![Err(Status::Again); start.keys.len()], self.now);
            located.inherited = inherited;
            Reply::Located(located)
        })
    }
}

/// What the writer was told that the key at this position inherits.
pub(super) fn recalled_for(params: &PutParams, at: usize) -> Option<&PinAndGroup> {
    let inherited = &params.inherited;
    let found = inherited.binary_search_by_key(&at, |it| it.at as usize);
    Some(&inherited[found.ok()?].pin_and_group)
}

pub(super) fn is_sound_inheritance(params: &PutParams) -> bool {
    let inherited = &params.inherited;
    inherited.is_sorted_by(|a, b| a.at < b.at)
        && inherited
            .iter()
            .all(|it| it.pin_and_group.group.len() <= MAX_KEY_BYTES)
}

/// The pin and group of an old value, less what the put names itself.
fn inherited_part(mut pin_and_group: PinAndGroup, params: &PutParams) -> PinAndGroup {
    if params.pinning() != Pinning::Inherited || pin_and_group.pinning() == Pinning::Unpinned {
        (pin_and_group.pinning, pin_and_group.soft_pin_micros) = Default::default();
    }
    if params.groups.is_some() {
        pin_and_group.group = Vec::new();
    }
    pin_and_group
}
