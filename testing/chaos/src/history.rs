//! Which versions of a key a get may return.
//!
//! One lane changes each key, and numbers its puts and removes. A put's number is its version. A
//! change that fails may have taken effect or not, but never after a later one.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::{Result, ensure};

#[derive(Default)]
#[repr(C)]
pub(crate) struct History {
    begun: AtomicU64,
    /// The last change that was acknowledged. It ended all versions before it.
    acknowledged: AtomicU64,
    /// A `remove_all` has ended this version, and all before it.
    swept: AtomicU64,
}

/// The oldest version that had not ended when a get began.
#[derive(Clone, Copy)]
pub(crate) struct Floor(u64);

impl History {
    /// Numbers a put or a remove.
    pub(crate) fn begin(&self) -> u64 {
        self.begun.fetch_add(1, SeqCst) + 1
    }

    pub(crate) fn acknowledge(&self, change: u64) {
        self.acknowledged.store(change, SeqCst);
    }

    /// The last change that a `remove_all` which begins now must undo.
    pub(crate) fn begin_sweep(&self) -> u64 {
        self.acknowledged.load(SeqCst)
    }

    pub(crate) fn acknowledge_sweep(&self, change: u64) {
        self.swept.fetch_max(change, SeqCst);
    }

    pub(crate) fn floor(&self) -> Floor {
        Floor(
            self.acknowledged
                .load(SeqCst)
                .max(self.swept.load(SeqCst) + 1),
        )
    }

    /// Judges a get that began at `floor` and has returned `version`.
    pub(crate) fn admit(&self, Floor(floor): Floor, version: u64) -> Result<()> {
        let begun = self.begun.load(SeqCst);
        ensure!(
            (1..=begun).contains(&version),
            "version {version} was never put"
        );
        ensure!(
            version >= floor,
            "version {version} is stale: all before {floor} had ended when the get began"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_or_removed_version_is_stale_for_later_gets_only() {
        let key = History::default();
        let old = key.begin();
        key.acknowledge(old);
        let change = key.begin();
        let during = key.floor();
        key.acknowledge(change);
        key.admit(during, old).unwrap();
        assert!(key.admit(key.floor(), old).is_err());
        assert!(key.admit(key.floor(), change + 1).is_err());
    }

    #[test]
    fn a_put_that_failed_may_show_only_until_the_next_change() {
        let key = History::default();
        let old = key.begin();
        key.acknowledge(old);
        let failed = key.begin();
        key.admit(key.floor(), failed).unwrap();
        key.admit(key.floor(), old).unwrap();
        key.acknowledge(key.begin());
        assert!(key.admit(key.floor(), failed).is_err());
    }

    #[test]
    fn sweeps_end_what_was_acknowledged_before_them_and_spare_a_put_under_way() {
        let key = History::default();
        let old = key.begin();
        key.acknowledge(old);
        let under_way = key.begin();
        key.acknowledge_sweep(key.begin_sweep());
        key.acknowledge_sweep(key.begin_sweep());
        assert!(key.admit(key.floor(), old).is_err());
        key.admit(key.floor(), under_way).unwrap();
    }
}
