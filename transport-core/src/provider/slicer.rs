use std::iter;

use super::InFlight;
use crate::{Error, Operation, Region, Request};

/// The most buffers that one run crosses.
const MAX_RUN_SLICES: u16 = 256;

/// A position in the pending bytes of a batch, which moves forward as slices are cut off.
///
/// It holds no reference, so it can be stored next to its [`InFlight`] handle, and copied to give
/// parts of one batch to several connections.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slicer {
    request: usize,
    span: usize,
    offset: usize,
    /// The buffer of the last slice, and where it starts in its request.
    buffer: usize,
    buffer_start: usize,
}

impl Slicer {
    /// Cuts off the next slice, of at most `max_len` bytes.
    #[inline]
    pub fn next(&mut self, batch: &InFlight, max_len: usize) -> Option<Slice> {
        let mut slice = self.peek(batch)?;
        slice.len = slice.len.min(max_len);
        self.advance(slice.len);
        Some(slice)
    }

    /// Cuts off the next run, of at most `max_len` bytes.
    #[inline]
    pub fn next_run(&mut self, batch: &InFlight, max_len: usize) -> Option<Run> {
        let first = self.next(batch, max_len)?;
        let rest_of_span = batch.request(self.request).span(self.span)?.len - self.offset;
        let wanted = max_len.min(first.len + rest_of_span);
        let (mut len, mut slices) = (first.len, 1);
        while len < wanted && slices < MAX_RUN_SLICES {
            len += self.next(batch, wanted - len)?.len;
            slices += 1;
        }
        Some(Run {
            request: first.request,
            operation: first.operation,
            remote: first.remote,
            len,
            slices,
            buffer: first.buffer,
            local: first.local,
        })
    }

    /// All that is left of the current span in one buffer, without cutting it off. Never empty.
    #[inline]
    pub fn peek(&mut self, batch: &InFlight) -> Option<Slice> {
        loop {
            let request = batch.requests().get(self.request)?;
            match request.span(self.span).filter(|_| request.is_pending()) {
                Some(span) if self.offset < span.len => {
                    let within = self.seek(request, span.offset + self.offset);
                    let buffer = &request.buffers()[self.buffer];
                    return Some(Slice {
                        request: self.request,
                        buffer: self.buffer,
                        operation: request.operation(),
                        local: buffer.addr() + within as u64,
                        remote: span.remote + self.offset as u64,
                        len: (span.len - self.offset).min(buffer.len() - within),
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

    /// Passes over the requests that go the other way, and returns whether any bytes are left.
    pub(super) fn seek_operation(&mut self, batch: &InFlight, operation: Operation) -> bool {
        while let Some(slice) = self.peek(batch) {
            if slice.operation == operation {
                return true;
            }
            self.skip_request();
        }
        false
    }

    /// Moves to the buffer that holds byte `offset` of `request`, and returns where in it that is.
    #[inline]
    fn seek(&mut self, request: &Request, offset: usize) -> usize {
        let buffers = request.buffers();
        while offset < self.buffer_start {
            self.buffer -= 1;
            self.buffer_start -= buffers[self.buffer].len();
        }
        while offset - self.buffer_start >= buffers[self.buffer].len() {
            self.buffer_start += buffers[self.buffer].len();
            self.buffer += 1;
        }
        offset - self.buffer_start
    }
}

/// Bytes that are contiguous on both sides.
///
/// The local side lies inside one buffer of its request, and is valid while the [`InFlight`] handle
/// that it was cut from is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slice {
    /// The index of the request in its batch.
    pub request: usize,
    /// The index of the buffer in its request.
    pub buffer: usize,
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
    /// The region of the local side, in the `batch` that this was cut from.
    #[inline]
    pub fn region<'a>(&self, batch: &'a InFlight) -> &'a Region {
        batch.request(self.request).buffers()[self.buffer].region()
    }

    /// The error for a peer that refuses this slice.
    pub fn out_of_range(&self) -> Error {
        Error::out_of_range(self.remote, self.len)
    }
}

/// Bytes of one span, which are contiguous in the peer but may lie in many buffers here.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// The index of the request in its batch.
    pub request: usize,
    /// Which way the bytes go.
    pub operation: Operation,
    /// The address in the peer.
    pub remote: u64,
    /// The length in bytes.
    pub len: usize,
    pub(super) slices: u16,
    /// Where the first slice is.
    buffer: usize,
    local: u64,
}

impl Run {
    /// The slices in order, from the `batch` that this was cut from.
    #[inline]
    pub fn slices(self, batch: &InFlight) -> impl Iterator<Item = Slice> {
        let buffers = batch.request(self.request).buffers();
        let (mut buffer, mut start, mut done) = (self.buffer, Some(self.local), 0);
        iter::from_fn(move || {
            (done < self.len).then_some(())?;
            while buffers[buffer].is_empty() {
                buffer += 1;
            }
            let (addr, len) = (buffers[buffer].addr(), buffers[buffer].len());
            let local = start.take().unwrap_or(addr);
            let slice = Slice {
                request: self.request,
                buffer,
                operation: self.operation,
                local,
                remote: self.remote + done as u64,
                len: (self.len - done).min(len - (local - addr) as usize),
            };
            (buffer, done) = (buffer + 1, done + slice.len);
            Some(slice)
        })
    }

    /// The error for a peer that refuses this run.
    pub fn out_of_range(&self) -> Error {
        Error::out_of_range(self.remote, self.len)
    }
}
