//! The calls that wait while a new master rebuilds its index.

use std::time::Duration;

use store_protocol::ToMaster;

use crate::core::ids::SessionId;

/// The calls that wait until the index is whole.
#[derive(Default)]
pub(crate) struct Recovery {
    pub(crate) deferred: Vec<(SessionId, ToMaster)>,
    pub(crate) deferred_bytes: usize,
    pub(crate) last_page_at: Duration,
}

impl Recovery {
    pub(crate) fn forget(&mut self, session: SessionId) {
        self.deferred.retain(|(caller, _)| *caller != session);
    }
}
