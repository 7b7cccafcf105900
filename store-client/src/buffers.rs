use std::ops::{Deref, DerefMut};

use smallvec::{SmallVec, smallvec};
use transport_core::{Buffer, Result};

/// The buffers of one object, whose bytes are theirs laid end to end.
///
/// A get may split an object at other places than its put did. Calls take anything that converts
/// to this: a [`Buffer`], or a `Vec` or an array of them.
#[derive(Debug, Default)]
pub struct Buffers(SmallVec<[Buffer; 1]>);

impl Buffers {
    /// The length of the buffers together.
    pub fn total_len(&self) -> usize {
        self.iter().map(Buffer::len).sum()
    }

    /// The only buffer, if there is exactly one.
    pub fn into_single(mut self) -> Result<Buffer, Self> {
        match self.len() {
            1 => Ok(self.0.remove(0)),
            _ => Err(self),
        }
    }

    /// Fills the front of the buffers from `source`, which must fit.
    pub(crate) fn scatter(&mut self, mut source: &[u8]) -> Result<()> {
        self.iter_mut().try_for_each(|buffer| {
            let piece;
            (piece, source) = source.split_at(buffer.len().min(source.len()));
            buffer.copy_in(0, piece)
        })
    }

    /// A copy of the first `len` bytes, which must be there.
    pub(crate) fn gather(&self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        let mut rest = &mut bytes[..];
        for buffer in self.iter() {
            let piece;
            (piece, rest) = rest.split_at_mut(buffer.len().min(rest.len()));
            buffer.copy_out(0, piece)?;
        }
        Ok(bytes)
    }
}

impl From<Buffer> for Buffers {
    fn from(buffer: Buffer) -> Self {
        Self(smallvec![buffer])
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

    fn deref(&self) -> &[Buffer] {
        &self.0
    }
}

impl DerefMut for Buffers {
    fn deref_mut(&mut self) -> &mut [Buffer] {
        &mut self.0
    }
}
