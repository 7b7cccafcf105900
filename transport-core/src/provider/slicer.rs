use super::InFlight;
use crate::{Error, Operation};

/// A position in the pending bytes of a batch, which moves forward as slices are cut off.
///
/// It holds no reference, so it can be stored next to its [`InFlight`] handle, and copied to give
/// parts of one batch to several connections.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slicer {
    request: usize,
    span: usize,
    offset: usize,
}

impl Slicer {
    /// Cuts off the next slice, of at most `max_len` bytes.
    pub fn next(&mut self, batch: &InFlight, max_len: usize) -> Option<Slice> {
        let mut slice = self.peek(batch)?;
        slice.len = slice.len.min(max_len);
        self.advance(slice.len);
        Some(slice)
    }

    /// All that is left of the current span, without cutting it off. Never empty.
    pub fn peek(&mut self, batch: &InFlight) -> Option<Slice> {
        loop {
            let request = batch.requests().get(self.request)?;
            match request.span(self.span).filter(|_| request.is_pending()) {
                Some(span) if self.offset < span.len => {
                    return Some(Slice {
                        request: self.request,
                        operation: request.operation(),
                        local: request.buffer().addr() + (span.offset + self.offset) as u64,
                        remote: span.remote + self.offset as u64,
                        len: span.len - self.offset,
                    });
                }
                Some(_) => (self.span, self.offset) = (self.span + 1, 0),
                None => self.skip_request(),
            }
        }
    }

    /// Cuts off the first `len` bytes of what [`peek`](Self::peek) returned.
    pub fn advance(&mut self, len: usize) {
        self.offset += len;
    }

    /// Passes over what is left of the current request.
    pub fn skip_request(&mut self) {
        *self = Self {
            request: self.request + 1,
            ..Self::default()
        };
    }
}

/// A run of bytes that is contiguous on both sides.
///
/// The local side lies inside its request's buffer, and is valid while the [`InFlight`] handle that
/// it was cut from is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slice {
    /// The index of the request in its batch.
    pub request: usize,
    /// Which way the bytes go.
    pub operation: Operation,
    /// The local address. Its provenance is exposed.
    pub local: u64,
    /// The address in the peer.
    pub remote: u64,
    /// The length in bytes.
    pub len: usize,
}

impl Slice {
    /// The error for a peer that refuses this slice.
    pub fn out_of_range(&self) -> Error {
        Error::OutOfRange {
            addr: self.remote,
            len: self.len as u64,
        }
    }
}
