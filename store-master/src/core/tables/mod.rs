//! Collections for what grows with the keys. Calls wait for each step of the core, so none of these
//! moves, clears or frees more than a page in one.

mod garbage;
mod hash;
mod paged;
mod queue;
mod slab;

pub(crate) use self::garbage::Garbage;
pub(crate) use self::hash::{Map, Table};
pub(crate) use self::paged::Paged;
pub(crate) use self::queue::{LinkedSet, Queue};
pub(crate) use self::slab::PagedSlab;

/// The keys that are prefetched at once and then dealt with. In a large index each has pages of its
/// own, and with many more the processor would lose their addresses before it came back to them.
pub(crate) const PREFETCH_KEYS: usize = 32;

/// Brings `values` into the processor's cache. No load waits for another, so their misses overlap.
pub(crate) fn prefetch<T: Into<u64>>(values: impl Iterator<Item = T>) {
    std::hint::black_box(values.fold(0, |all, it| all ^ it.into()));
}
