//! The lent memory, as the donor itself reaches it.

use std::collections::BTreeMap;

use store_protocol::Extent;
use transfer_engine::{Buffer, Region};

/// Hands out ranges of the lent memory as buffers, no byte to two users at once.
pub(crate) struct LentMemory {
    region: Region,
    /// The pieces that nobody has taken, by address. No two of them touch.
    idle: BTreeMap<u64, Buffer>,
}

impl LentMemory {
    pub(crate) fn new(whole: Buffer) -> Self {
        Self {
            region: whole.region().clone(),
            idle: [(whole.addr(), whole)].into(),
        }
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }

    /// The buffer of `range`, unless some of that lies outside the memory or is taken.
    pub(crate) fn take(&mut self, range: Extent) -> Option<Buffer> {
        let (&start, piece) = self.idle.range(..=range.addr).next_back()?;
        let offset = range.addr - start;
        if range.len == 0 || offset.checked_add(range.len)? > piece.len() as u64 {
            return None;
        }
        let mut after = self.idle.remove(&start)?;
        let before = after.split_to(offset as usize);
        let taken = after.split_to(range.len as usize);
        let rests = [before, after].into_iter().filter(|rest| !rest.is_empty());
        self.idle.extend(rests.map(|rest| (rest.addr(), rest)));
        Some(taken)
    }

    /// The first `len` bytes of `extents`, if they have that many and all can be taken.
    pub(crate) fn take_object(&mut self, extents: &[Extent], len: u64) -> Option<ObjectBuffers> {
        let (mut object, mut left) = (ObjectBuffers(Vec::new()), len);
        for extent in extents {
            let len = extent.len.min(left);
            object.0.extend(self.take(Extent { len, ..*extent }));
            left -= len;
        }
        if object.0.iter().map(|piece| piece.len() as u64).sum::<u64>() == len {
            return Some(object);
        }
        self.give_back_all(object.0);
        None
    }

    pub(crate) fn give_back_all(&mut self, pieces: Vec<Buffer>) {
        pieces.into_iter().for_each(|piece| self.give_back(piece));
    }

    pub(crate) fn give_back(&mut self, mut piece: Buffer) {
        if let Some(next) = self.idle.remove(&(piece.addr() + piece.len() as u64)) {
            piece.join(next).expect("it follows in the same region");
        }
        let apart = match self.idle.range_mut(..piece.addr()).next_back() {
            Some((_, before)) => before.join(piece).err(),
            None => Some(piece),
        };
        self.idle.extend(apart.map(|piece| (piece.addr(), piece)));
    }
}

/// The memory of one object, in order.
pub(crate) struct ObjectBuffers(pub(crate) Vec<Buffer>);

impl ObjectBuffers {
    /// `target` must be at least as long as the object.
    pub(crate) fn copy_out(&self, mut target: &mut [u8]) {
        for piece in &self.0 {
            let part = target
                .split_off_mut(..piece.len())
                .expect("it is long enough");
            piece.copy_out(0, part).expect("the lengths are equal");
        }
    }

    /// Has `copy` put as much of `bytes` as fits from `offset` on into each piece, in order.
    pub(crate) fn copy_in_with(
        &mut self,
        mut offset: usize,
        mut bytes: &[u8],
        mut copy: impl FnMut(&mut Buffer, usize, &[u8]),
    ) {
        for piece in &mut self.0 {
            let skipped = offset.min(piece.len());
            offset -= skipped;
            let (part, rest) = bytes.split_at(bytes.len().min(piece.len() - skipped));
            copy(piece, skipped, part);
            bytes = rest;
        }
    }

    #[cfg(test)]
    pub(crate) fn copy_in(&mut self, offset: usize, bytes: &[u8]) {
        self.copy_in_with(offset, bytes, |piece, at, part| {
            piece.copy_in(at, part).unwrap()
        });
    }
}

#[cfg(test)]
mod tests {
    use transfer_engine::Access;

    use super::*;

    #[test]
    fn an_object_is_copied_across_its_extents_and_not_into_their_padding() {
        let mut memory = LentMemory::new(Buffer::allocate(12, Access::ReadWrite).unwrap());
        let start = memory.region().addr();
        let extents = [(8, 3), (0, 2), (4, 4)].map(|(at, len)| Extent {
            addr: start + at,
            len,
        });
        assert!(memory.take_object(&extents, 10).is_none());

        let mut object = memory.take_object(&extents, 7).unwrap();
        object.copy_in(4, b"efg--");
        object.copy_in(0, b"abcd");
        let mut bytes = [0; 7];
        object.copy_out(&mut bytes);
        assert_eq!(&bytes, b"abcdefg");

        memory.give_back_all(object.0);
        let whole = memory
            .take(Extent {
                addr: start,
                len: 12,
            })
            .unwrap();
        assert_eq!(whole.to_vec().unwrap(), b"de\0\0fg\0\0abc\0");
    }

    #[test]
    fn a_range_is_given_only_if_all_of_it_is_inside_and_idle() {
        let mut memory = LentMemory::new(Buffer::allocate(100, Access::ReadWrite).unwrap());
        let start = memory.region().addr();
        let range = |offset: i64, len| Extent {
            addr: start.wrapping_add_signed(offset),
            len,
        };
        let taken = [range(10, 20), range(30, 5), range(90, 10)].map(|it| memory.take(it).unwrap());
        assert_eq!((taken[0].addr(), taken[0].len()), (start + 10, 20));

        for (offset, len) in [(-1, 2), (5, 6), (34, 2), (100, 1), (40, u64::MAX), (40, 0)] {
            assert!(memory.take(range(offset, len)).is_none(), "{offset}");
        }
        taken.into_iter().for_each(|piece| memory.give_back(piece));
        assert!(memory.take(range(0, 100)).is_some());
    }
}
