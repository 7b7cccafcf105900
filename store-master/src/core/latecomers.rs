//! What an earlier master's donors have missed, for those that have yet to report to this one.

use std::collections::BTreeSet;
use std::time::Duration;

use hashbrown::HashSet;

use super::roster::Records;
use super::tenants::TenantId;

/// The keys that are remembered for latecomers. Past that they lose everything.
const MAX_WRITTEN: usize = 1 << 20;

pub(super) struct Latecomers {
    /// The donors on the inherited roster that have not reported. With no roster, any may come.
    expected: Option<BTreeSet<u64>>,
    /// The hashes of the keys that this master has put or removed, until it stops keeping track.
    written: Option<HashSet<u64>>,
    /// The salts of the tenants that have lost keys which this master cannot list.
    swept: HashSet<u32>,
    first_write_at: Option<Duration>,
}

impl Latecomers {
    pub(super) fn new(records: &Records) -> Self {
        let expected = match records {
            Records::Kept(roster) => Some(roster.donors.clone()),
            Records::None | Records::Blank => None,
        };
        Self {
            expected,
            written: Some(HashSet::new()),
            swept: HashSet::new(),
            first_write_at: None,
        }
    }

    /// Whether it is known that no more are to come.
    pub(super) fn have_all_come(&self) -> bool {
        self.expected.as_ref().is_some_and(BTreeSet::is_empty)
    }

    /// Whether this donor's manifest can be brought up to date.
    pub(super) fn may_report(&self, donor: u64) -> bool {
        let expected = self.expected.as_ref();
        self.written.is_some() && expected.is_none_or(|it| it.contains(&donor))
    }

    pub(super) fn has_reported(&mut self, donor: u64) {
        if let Some(expected) = &mut self.expected {
            expected.remove(&donor);
        }
    }

    /// Whether a reported copy of the key with this hash may have been removed or replaced.
    pub(super) fn is_outdated(&self, tenant: TenantId, key_hash: u64) -> bool {
        let written = self.written.as_ref();
        written.is_none_or(|it| it.contains(&key_hash)) || self.swept.contains(&tenant.salt())
    }

    /// From now on, whatever a donor reports of this tenant is outdated.
    pub(super) fn note_sweep(&mut self, tenant: TenantId) {
        if self.written.is_some() {
            self.swept.insert(tenant.salt());
        }
    }

    pub(super) fn note_keys(&mut self, key_hashes: impl Iterator<Item = u64>) {
        if let Some(written) = &mut self.written {
            written.extend(key_hashes);
            if written.len() > MAX_WRITTEN {
                self.give_up();
            }
        }
    }

    /// Notes that a write is to be acknowledged, and returns the donors that it is the first to skip.
    pub(super) fn note_write(&mut self, now: Duration) -> impl Iterator<Item = u64> {
        let is_first = self.first_write_at.is_none();
        self.first_write_at.get_or_insert(now);
        let skipped = self.expected.as_ref().filter(|_| is_first);
        skipped.into_iter().flatten().copied()
    }

    /// Whether they have been missing writes since before `time`.
    pub(super) fn are_behind_since(&self, time: Duration) -> bool {
        self.written.is_some() && self.first_write_at.is_some_and(|first| first < time)
    }

    /// From now on, whatever a donor reports is outdated.
    pub(super) fn give_up(&mut self) {
        self.written = None;
    }
}
