//! The puts that are not yet known to have landed, and so are not in the manifest.

use std::time::Duration;

use store_protocol::{Prepare, SEAL};

use super::Core;

#[derive(Debug)]
pub(super) struct Prepared {
    pub(super) put: Prepare,
    /// What its soft pins count from.
    since: Duration,
}

impl Core {
    pub(crate) fn prepare(&mut self, now: Duration, put: Prepare) {
        self.prepared.insert(put.seal, Prepared { put, since: now });
    }

    pub(super) fn confirm(&mut self, seal: u32) {
        if let Some(Prepared { put, since }) = self.prepared.remove(&seal) {
            put.commits().for_each(|it| self.manifest.commit(it, since));
        }
    }

    /// Lists the puts that `seals` show to have landed. Their writers must have been fenced first:
    /// one whose seal landed later would take its put for safe.
    pub fn take_seals(&mut self, seals: &[u8]) {
        let is_sealed = |&seal: &u32| seals.get(seal as usize) == Some(&SEAL);
        let sealed: Vec<_> = self.prepared.keys().copied().filter(is_sealed).collect();
        sealed.into_iter().for_each(|it| self.confirm(it));
    }

    pub fn prepared(&self) -> impl Iterator<Item = &Prepare> {
        self.prepared.values().map(|it| &it.put)
    }
}
