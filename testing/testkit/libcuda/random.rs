//! The order of work that CUDA leaves unordered. Every thread starts from the same seed.

use std::cell::Cell;

/// Of Knuth's linear congruential generator, whose low bits are poor.
const MULTIPLIER: u64 = 6_364_136_223_846_793_005;

thread_local! {
    static STATE: Cell<u64> = const { Cell::new(1) };
}

pub(crate) fn below(limit: usize) -> usize {
    STATE.set(STATE.get().wrapping_mul(MULTIPLIER).wrapping_add(1));
    (STATE.get() >> 32) as usize % limit
}

pub(crate) fn shuffle<T>(items: &mut [T]) {
    for last in 1..items.len() {
        items.swap(last, below(last + 1));
    }
}
