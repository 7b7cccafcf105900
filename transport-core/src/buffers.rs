use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;

use crate::{
    Buffer, Result,
    copy::{CopyList, Place},
};

/// The buffers of one object, whose bytes are theirs laid end to end.
///
/// A get may split an object at other places than its put did. Requests and calls take anything that converts
/// to this: a [`Buffer`], or a `Vec` or an array of them.
#[derive(Debug, Default)]
pub struct Buffers(SmallVec<[Buffer; 1]>);

impl Buffers {
    /// The length of the buffers together.
    #[inline]
    pub fn total_len(&self) -> usize {
        self.iter().map(Buffer::len).sum()
    }

    /// The only buffer, if there is exactly one.
    #[inline]
    pub fn into_single(mut self) -> Result<Buffer, Self> {
        match self.len() {
            1 => self.0.pop().ok_or(self),
            _ => Err(self),
        }
    }

    /// Whether any of them is on a device, where copies block.
    pub fn is_on_device(&self) -> bool {
        self.iter().any(|buffer| buffer.region().device().is_some())
    }

    /// Copies each of `sources` to the front of the buffer in its position. This blocks as
    /// [`Buffer::copy_in`] does, but once for them all.
    pub fn scatter<'a>(&mut self, sources: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
        let mut list = CopyList::default();
        for (buffer, source) in self.iter().zip(sources) {
            let to = buffer.place(0, source.len())?;
            // SAFETY: both are borrowed until the copies have ended, and the exclusive borrow rules
            // out any reference into the buffers.
            unsafe { list.push(Place::at(source.as_ptr()), to, source.len()) };
        }
        list.wait()
    }

    /// Fills each of `targets` from the front of the buffer in its position. It blocks likewise.
    pub fn gather<'a>(&self, targets: impl IntoIterator<Item = &'a mut [u8]>) -> Result<()> {
        let mut list = CopyList::default();
        for (buffer, target) in self.iter().zip(targets) {
            let from = buffer.place(0, target.len())?;
            // SAFETY: both are borrowed until the copies have ended, and nothing uses `target`.
            unsafe { list.push(from, Place::at(target.as_mut_ptr()), target.len()) };
        }
        list.wait()
    }
}

impl From<Buffer> for Buffers {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(SmallVec::from_buf([buffer]))
    }
}

impl From<Vec<Buffer>> for Buffers {
    fn from(buffers: Vec<Buffer>) -> Self {
        Self(buffers.into())
    }
}

impl<const N: usize> From<[Buffer; N]> for Buffers {
    fn from(buffers: [Buffer; N]) -> Self {
        buffers.into_iter().collect()
    }
}

impl FromIterator<Buffer> for Buffers {
    fn from_iter<I: IntoIterator<Item = Buffer>>(buffers: I) -> Self {
        Self(buffers.into_iter().collect())
    }
}

impl IntoIterator for Buffers {
    type Item = Buffer;
    type IntoIter = smallvec::IntoIter<[Buffer; 1]>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl Deref for Buffers {
    type Target = [Buffer];

    #[inline]
    fn deref(&self) -> &[Buffer] {
        &self.0
    }
}

impl DerefMut for Buffers {
    fn deref_mut(&mut self) -> &mut [Buffer] {
        &mut self.0
    }
}
