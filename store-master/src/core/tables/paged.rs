//! An array that grows a page at a time.

use std::ops;

/// Has an item at every position. A page takes memory once one of its items is written, and never
/// moves.
pub(crate) struct Paged<T, const PAGE: usize = 1024> {
    pages: Vec<Option<Box<[T; PAGE]>>>,
    /// What a position holds at first.
    blank: fn(u32) -> T,
}

impl<T, const PAGE: usize> Paged<T, PAGE> {
    pub(crate) fn new(blank: fn(u32) -> T) -> Self {
        Self {
            pages: Vec::new(),
            blank,
        }
    }

    /// `None` if nothing was written to its page.
    pub(crate) fn get(&self, at: u32) -> Option<&T> {
        let page = self.pages.get(at as usize / PAGE)?.as_ref()?;
        Some(&page[at as usize % PAGE])
    }

    pub(crate) fn get_mut(&mut self, at: u32) -> Option<&mut T> {
        let page = self.pages.get_mut(at as usize / PAGE)?.as_mut()?;
        Some(&mut page[at as usize % PAGE])
    }

    pub(crate) fn get_or_blank(&mut self, at: u32) -> &mut T {
        if self.get(at).is_none() {
            self.add_page(at as usize / PAGE);
        }
        &mut self[at]
    }

    #[cold]
    fn add_page(&mut self, number: usize) {
        let len = self.pages.len().max(number + 1);
        self.pages.resize_with(len, || None);
        let items = (0..PAGE).map(|at| (self.blank)((number * PAGE + at) as u32));
        self.pages[number] = items.collect::<Box<[T]>>().try_into().ok();
    }
}

impl<T: Default, const PAGE: usize> Default for Paged<T, PAGE> {
    fn default() -> Self {
        Self::new(|_| T::default())
    }
}

impl<T, const PAGE: usize> ops::Index<u32> for Paged<T, PAGE> {
    type Output = T;

    fn index(&self, at: u32) -> &T {
        self.get(at).expect("its page has been written")
    }
}

impl<T, const PAGE: usize> ops::IndexMut<u32> for Paged<T, PAGE> {
    fn index_mut(&mut self, at: u32) -> &mut T {
        self.get_mut(at).expect("its page has been written")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_far_out_makes_one_page_and_moves_none() {
        let mut paged = Paged::<u32, 1024>::new(|at| at);
        let first: *const u32 = paged.get_or_blank(7);
        *paged.get_or_blank(10_000_000) = 1;
        assert_eq!(paged.pages.iter().flatten().count(), 2);
        assert!(std::ptr::eq(first, &paged[7]));
        let read = [10_000_000, 10_000_001, 5_000_000].map(|at| paged.get(at).copied());
        assert_eq!(read, [Some(1), Some(10_000_001), None]);
    }
}
