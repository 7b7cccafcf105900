//! The arguments of a put or a get, owned.

use store_protocol::{Id, Keys};
use transport_core::Buffer;

use crate::core::ReadTarget;
use crate::{Buffers, Error, Result};

pub(crate) struct Batch {
    pub(crate) keys: Keys,
    /// Padded to the number of keys, so that every key and every buffer gets an outcome.
    pub(crate) buffers: Vec<Buffers>,
    /// Each key's ranges, or why it is not to be read. Empty if the values are whole.
    pub(crate) ranges: Vec<Result<ValueRanges>>,
    pub(crate) validity: Result<()>,
}

impl Batch {
    pub(crate) fn new(
        keys: &[impl AsRef<[u8]>],
        buffers: impl IntoIterator<Item: Into<Buffers>>,
    ) -> Self {
        let mut buffers: Vec<_> = buffers.into_iter().map(Into::into).collect();
        let mismatch = Error::BatchMismatch {
            keys: keys.len(),
            buffers: buffers.len(),
        };
        let validity = (keys.len() == buffers.len()).then_some(()).ok_or(mismatch);
        buffers.resize_with(buffers.len().max(keys.len()), Buffers::default);
        Self {
            keys: keys.iter().collect(),
            buffers,
            ranges: Vec::new(),
            validity,
        }
    }
}

/// The parts of one value that a key's buffers are to get.
pub(crate) struct ValueRanges {
    /// Absent if any value will do.
    pub(crate) version: Option<Id>,
    /// One for each buffer.
    pub(crate) offsets: Vec<usize>,
}

impl ValueRanges {
    pub(crate) fn target(&self, buffers: &Buffers) -> ReadTarget {
        let end = |(buffer, offset): (&Buffer, &usize)| offset.saturating_add(buffer.len()) as u64;
        let ends = buffers.iter().zip(&self.offsets).map(end);
        ReadTarget::Ranges {
            version: self.version,
            len: buffers.total_len(),
            end: ends.max().unwrap_or(0),
        }
    }
}
