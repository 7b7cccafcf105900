//! Queues that grow a page at a time.

use std::collections::VecDeque;
use std::hash::Hash;

use super::Map;

const PAGE: usize = 1024;

/// First in, first out.
pub(crate) struct Queue<T> {
    /// All but the first and the last are full, and only a sole one may be empty.
    pages: VecDeque<VecDeque<T>>,
    len: usize,
}

impl<T> Queue<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn push_back(&mut self, item: T) {
        match self.pages.back_mut().filter(|it| it.len() < PAGE) {
            Some(page) => page.push_back(item),
            None => self.pages.push_back([item].into()),
        }
        self.len += 1;
    }

    pub(crate) fn pop_front(&mut self) -> Option<T> {
        self.pop_front_if(|_| true)
    }

    pub(crate) fn pop_front_if(&mut self, test: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let item = self.pages.front_mut()?.pop_front_if(test)?;
        self.len -= 1;
        if self.pages.len() > 1 {
            self.pages.pop_front_if(|it| it.is_empty());
        }
        Some(item)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.pages.iter().flatten()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.pages.iter_mut().flatten()
    }

    /// All but the first `skipped`.
    pub(crate) fn iter_from(&self, skipped: usize) -> impl Iterator<Item = &T> {
        let gone = self.pages.front().map_or(0, |it| PAGE - it.len());
        let (page, within) = match skipped + gone {
            ..PAGE => (0, skipped),
            at => (at / PAGE, at % PAGE),
        };
        self.pages.iter().skip(page).flatten().skip(within)
    }
}

impl<T> IntoIterator for Queue<T> {
    type Item = T;
    type IntoIter = std::iter::Flatten<std::collections::vec_deque::IntoIter<VecDeque<T>>>;

    fn into_iter(self) -> Self::IntoIter {
        self.pages.into_iter().flatten()
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            pages: VecDeque::new(),
            len: 0,
        }
    }
}

/// A queue from which any member can be taken out.
pub(crate) struct LinkedSet<T> {
    /// Each member's neighbours. The ring is closed by `None`.
    links: Map<T, Links<T>>,
    ends: Links<T>,
}

/// The previous and the next.
type Links<T> = [Option<T>; 2];

impl<T: Copy + Hash + Eq> LinkedSet<T> {
    pub(crate) fn len(&self) -> usize {
        self.links.len()
    }

    pub(crate) fn front(&self) -> Option<T> {
        self.ends[1]
    }

    /// Puts `member` last, wherever it was.
    pub(crate) fn push_back(&mut self, member: T) {
        self.remove(member);
        let previous = self.ends[0].replace(member);
        self.links_of(previous)[1] = Some(member);
        self.links.insert(member, [previous, None]);
    }

    pub(crate) fn pop_front(&mut self) -> Option<T> {
        self.front().inspect(|&it| _ = self.remove(it))
    }

    /// Says whether it was a member.
    pub(crate) fn remove(&mut self, member: T) -> bool {
        let Some([previous, next]) = self.links.remove(&member) else {
            return false;
        };
        self.links_of(previous)[1] = next;
        self.links_of(next)[0] = previous;
        true
    }

    fn links_of(&mut self, member: Option<T>) -> &mut Links<T> {
        match member {
            Some(member) => self.links.get_mut(&member).expect("it is a neighbour"),
            None => &mut self.ends,
        }
    }
}

impl<T> Default for LinkedSet<T> {
    fn default() -> Self {
        Self {
            links: Map::default(),
            ends: [None, None],
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_queue_agrees_with_a_deque_across_its_pages() {
        let mut rng = fastrand::Rng::with_seed(3);
        let (mut queue, mut model) = (Queue::default(), VecDeque::new());
        for _ in 0..40 {
            for _ in 0..rng.usize(..3 * PAGE) {
                let item = rng.u32(..);
                queue.push_back(item);
                model.push_back(item);
            }
            for _ in 0..rng.usize(..3 * PAGE) {
                assert_eq!(queue.pop_front(), model.pop_front());
            }
            for skipped in [0, rng.usize(..=model.len()), model.len()] {
                assert!(queue.iter_from(skipped).eq(model.range(skipped..)));
            }
            assert!(queue.pages.iter().all(|it| it.capacity() <= 2 * PAGE));
        }
    }

    proptest! {
        #[test]
        fn a_linked_set_keeps_the_order_of_the_latest_pushes(steps in vec((any::<bool>(), 0..8), 0..40)) {
            let (mut set, mut model) = (LinkedSet::default(), Vec::new());
            for (is_push, member) in steps {
                model.retain(|it| *it != member);
                if is_push {
                    set.push_back(member);
                    model.push(member);
                } else {
                    set.remove(member);
                }
            }
            prop_assert_eq!(Vec::from_iter(std::iter::from_fn(|| set.pop_front())), model);
        }
    }
}
