//! A slab that grows a page at a time.

use std::ops;

use super::Paged;

/// Gives each item a number, and reuses the number that was freed last.
pub(crate) struct PagedSlab<T> {
    entries: Paged<Entry<T>>,
    vacant: u32,
    end: u32,
    len: usize,
}

enum Entry<T> {
    Occupied(T),
    Vacant { next: u32 },
}

impl<T> PagedSlab<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Past every number that has been in use.
    pub(crate) fn end(&self) -> u32 {
        self.end
    }

    pub(crate) fn get(&self, at: u32) -> Option<&T> {
        match self.entries.get(at)? {
            Entry::Occupied(item) => Some(item),
            Entry::Vacant { .. } => None,
        }
    }

    pub(crate) fn insert(&mut self, item: T) -> u32 {
        let at = self.vacant;
        let entry = self.entries.get_or_blank(at);
        let Entry::Vacant { next } = std::mem::replace(entry, Entry::Occupied(item)) else {
            unreachable!("{at} is on the list of vacant entries");
        };
        (self.vacant, self.end, self.len) = (next, self.end.max(at + 1), self.len + 1);
        at
    }

    pub(crate) fn remove(&mut self, at: u32) -> T {
        let vacant = Entry::Vacant { next: self.vacant };
        let Entry::Occupied(item) = std::mem::replace(&mut self.entries[at], vacant) else {
            panic!("{at} is vacant");
        };
        (self.vacant, self.len) = (at, self.len - 1);
        item
    }
}

impl<T> Default for PagedSlab<T> {
    fn default() -> Self {
        Self {
            entries: Paged::new(|at| Entry::Vacant { next: at + 1 }),
            vacant: 0,
            end: 0,
            len: 0,
        }
    }
}

impl<T> ops::Index<u32> for PagedSlab<T> {
    type Output = T;

    fn index(&self, at: u32) -> &T {
        self.get(at).expect("it is occupied")
    }
}

impl<T> ops::IndexMut<u32> for PagedSlab<T> {
    fn index_mut(&mut self, at: u32) -> &mut T {
        match &mut self.entries[at] {
            Entry::Occupied(item) => item,
            Entry::Vacant { .. } => panic!("{at} is vacant"),
        }
    }
}
