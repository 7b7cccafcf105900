//! Which versions of a key a get may return.
//!
//! One lane changes each key, and numbers its puts and removes. A put's number is its version.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::{Result, ensure};

#[derive(Default)]
#[repr(C)]
pub(crate) struct History {
    begun: AtomicU64,
    /// The last change that was acknowledged. It ended all versions before it.
    floor: AtomicU64,
    /// The latest puts with no answer. Such a put may take effect after later changes.
    in_doubt: [AtomicU64; 8],
}

/// What had been acknowledged when a get began.
#[derive(Clone, Copy)]
pub(crate) struct Floor(u64);

impl History {
    pub(crate) fn begin_remove(&self) -> u64 {
        self.begun.fetch_add(1, SeqCst) + 1
    }

    pub(crate) fn begin_put(&self) -> u64 {
        let version = self.begun.fetch_add(1, SeqCst) + 1;
        let oldest = self.in_doubt.iter().min_by_key(|slot| slot.load(SeqCst));
        oldest.expect("there are slots").store(version, SeqCst);
        version
    }

    pub(crate) fn acknowledge(&self, change: u64) {
        self.settle(change);
        self.floor.store(change, SeqCst);
    }

    /// The put has taken effect by now, or never will.
    pub(crate) fn settle(&self, version: u64) {
        for slot in &self.in_doubt {
            let _ = slot.compare_exchange(version, 0, SeqCst, SeqCst);
        }
    }

    pub(crate) fn floor(&self) -> Floor {
        Floor(self.floor.load(SeqCst))
    }

    /// Judges a get that began at `floor` and has returned `version`.
    pub(crate) fn admit(&self, Floor(floor): Floor, version: u64) -> Result<()> {
        let begun = self.begun.load(SeqCst);
        ensure!(
            (1..=begun).contains(&version),
            "version {version} was never put"
        );
        ensure!(
            version >= floor || self.in_doubt.iter().any(|it| it.load(SeqCst) == version),
            "version {version} is stale: change {floor} was acknowledged before the get began"
        );
        if version == begun {
            self.settle(version);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_or_removed_version_is_stale_for_later_gets_only() {
        for begin in [History::begin_put, History::begin_remove] {
            let key = History::default();
            let old = key.begin_put();
            key.acknowledge(old);
            let change = begin(&key);
            let during = key.floor();
            key.acknowledge(change);
            key.admit(during, old).unwrap();
            assert!(key.admit(key.floor(), old).is_err());
            assert!(key.admit(key.floor(), change + 1).is_err());
        }
    }

    #[test]
    fn an_unanswered_put_may_land_late_unless_it_was_seen_before() {
        let key = History::default();
        let seen = key.begin_put();
        key.admit(key.floor(), seen).unwrap();
        let unseen = key.begin_put();
        key.acknowledge(key.begin_remove());
        key.admit(key.floor(), unseen).unwrap();
        assert!(key.admit(key.floor(), seen).is_err());
    }
}
