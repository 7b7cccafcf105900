//! The bytes of the keys, in pages of cells of one size.
//!
//! With an allocation for each key, the system's allocator would put off the work of millions of
//! frees, and do it all within some later call.

use std::collections::BTreeSet;

use crate::core::tables::PagedSlab;

const PAGE_BYTES: usize = 1 << 16;

/// Cells come in multiples of this, up to the limit. A longer key has a page to itself.
const GRANULE: usize = 4;
const MAX_CELL_BYTES: usize = 256;

/// Ends a list of free cells.
const NO_CELL: u16 = u16::MAX;

pub(super) struct KeyStore {
    pages: PagedSlab<Page>,
    /// By the size of their cells, the pages that have room.
    open: [BTreeSet<u32>; MAX_CELL_BYTES / GRANULE],
}

/// Where a key lies.
#[derive(Clone, Copy)]
pub(super) struct KeyRef {
    page: u32,
    offset: u16,
    /// Zero for all of the page.
    len: u16,
}

struct Page {
    bytes: Vec<u8>,
    /// The offset of a free cell, which starts with that of the next.
    free: u16,
    keys: u16,
}

impl KeyStore {
    pub(super) fn get(&self, key: KeyRef) -> &[u8] {
        let bytes = &self.pages[key.page].bytes;
        match key.len {
            0 => bytes,
            len => &bytes[key.offset.into()..][..len.into()],
        }
    }

    pub(super) fn insert(&mut self, key: &[u8]) -> KeyRef {
        if !(1..=MAX_CELL_BYTES).contains(&key.len()) {
            return KeyRef {
                page: self.pages.insert(Page::new(key.to_vec())),
                offset: 0,
                len: 0,
            };
        }
        let (open, cell) = (&mut self.open[class_of(key.len())], cell_of(key.len()));
        let number = open.first().copied().unwrap_or_else(|| {
            let number = self.pages.insert(Page::new(Vec::with_capacity(PAGE_BYTES)));
            open.insert(number);
            number
        });
        let page = &mut self.pages[number];
        let offset = page.take_cell(cell);
        page.bytes[offset..][..key.len()].copy_from_slice(key);
        if page.is_full(cell) {
            open.remove(&number);
        }
        KeyRef {
            page: number,
            offset: offset as u16,
            len: key.len() as u16,
        }
    }

    pub(super) fn remove(&mut self, key: KeyRef) {
        if key.len == 0 {
            self.pages.remove(key.page);
            return;
        }
        let (page, len) = (&mut self.pages[key.page], key.len.into());
        let open = &mut self.open[class_of(len)];
        if page.is_full(cell_of(len)) {
            open.insert(key.page);
        }
        page.free_cell(key.offset);
        if page.keys == 0 {
            open.remove(&key.page);
            self.pages.remove(key.page);
        }
    }
}

impl Default for KeyStore {
    fn default() -> Self {
        Self {
            pages: PagedSlab::default(),
            open: std::array::from_fn(|_| BTreeSet::new()),
        }
    }
}

impl Page {
    fn new(bytes: Vec<u8>) -> Self {
        Self {
            bytes,
            free: NO_CELL,
            keys: 0,
        }
    }

    fn is_full(&self, cell: usize) -> bool {
        self.free == NO_CELL && self.bytes.len() + cell > PAGE_BYTES
    }

    fn take_cell(&mut self, cell: usize) -> usize {
        self.keys += 1;
        if self.free == NO_CELL {
            self.bytes.resize(self.bytes.len() + cell, 0);
            return self.bytes.len() - cell;
        }
        let offset = usize::from(self.free);
        self.free = u16::from_ne_bytes([self.bytes[offset], self.bytes[offset + 1]]);
        offset
    }

    fn free_cell(&mut self, offset: u16) {
        self.bytes[offset.into()..][..2].copy_from_slice(&self.free.to_ne_bytes());
        (self.free, self.keys) = (offset, self.keys - 1);
    }
}

fn cell_of(len: usize) -> usize {
    len.next_multiple_of(GRANULE)
}

fn class_of(len: usize) -> usize {
    (len - 1) / GRANULE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_of_any_length_come_back_and_their_pages_go_with_them() {
        let (mut store, mut live) = (KeyStore::default(), Vec::new());
        let mut rng = fastrand::Rng::with_seed(1);
        for inserts_in_ten in [8, 4, 6, 0, 0] {
            for _ in 0..8000 {
                if rng.u8(..10) < inserts_in_ten {
                    let len = rng.choice([0, 1, 67, 68, 255, 256, 257, 1000]).unwrap();
                    let mut key = vec![0; len];
                    rng.fill(&mut key);
                    live.push((store.insert(&key), key));
                } else if !live.is_empty() {
                    let (stored, key) = live.swap_remove(rng.usize(..live.len()));
                    assert_eq!(store.get(stored), key);
                    store.remove(stored);
                }
            }
        }
        assert_eq!((live.len(), store.pages.len()), (0, 0));
    }
}
