//! What this process has asked of the driver.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(crate) static CALLS: Counter = Counter::new();
pub(crate) static LAUNCHES: Counter = Counter::new();
pub(crate) static BATCHES: Counter = Counter::new();
pub(crate) static SINGLE_COPIES: Counter = Counter::new();
pub(crate) static PAGEABLE_COPIES: Counter = Counter::new();
pub(crate) static REGISTERED_BYTES: Counter = Counter::new();
pub(crate) static LONGEST_REGISTRATION: Counter = Counter::new();
pub(crate) static IMPORTS_OPEN: Counter = Counter::new();

pub(crate) struct Counter(AtomicUsize);

impl Counter {
    const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    pub(crate) fn add(&self, amount: usize) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub(crate) fn subtract(&self, amount: usize) {
        self.0.fetch_sub(amount, Relaxed);
    }

    pub(crate) fn raise_to(&self, value: usize) {
        self.0.fetch_max(value, Relaxed);
    }
}

/// Not part of CUDA: fills in a `te_testkit::gpu::Counts`.
#[unsafe(no_mangle)]
extern "C" fn standInCounts(counts: &mut [usize; 8]) {
    let counters = [
        &CALLS,
        &LAUNCHES,
        &BATCHES,
        &SINGLE_COPIES,
        &PAGEABLE_COPIES,
        &REGISTERED_BYTES,
        &LONGEST_REGISTRATION,
        &IMPORTS_OPEN,
    ];
    *counts = counters.map(|counter| counter.0.load(Relaxed));
}
