use std::sync::{Arc, atomic::AtomicUsize};

use smallvec::{SmallVec, smallvec};

use crate::{Buffer, Buffers, Error, Operation, Protocol, Result, buffer::check_bounds};

const NOT_ONE_BUFFER: &str = "the request has not just one buffer; use `buffers` or `into_buffers`";

type Spans = SmallVec<[Span; 1]>;

/// One read or write between local memory and a peer's.
///
/// The local side is a [`Buffer`], or the [`Buffers`] of one object, whose bytes count as theirs
/// laid end to end. The requests of a batch run in no particular order.
#[derive(Debug)]
pub struct Request {
    operation: Operation,
    buffers: Buffers,
    spans: Spans,
    len: usize,
    /// It was made from page lists of different lengths.
    is_lopsided: bool,
    /// Its buffers are aliases of ones that others read too, so it never gives them up.
    is_shared: bool,
    /// The transport that last had it.
    pub(crate) protocol: Option<Protocol>,
    pub(crate) progress: Progress,
}

// A batch of 1,024 then stays below the size at which glibc maps and unmaps each allocation.
const _: () = assert!(size_of::<Request>() < 128);

impl Request {
    /// Fills all of `buffers` from the peer's memory at `remote`.
    pub fn read(buffers: impl Into<Buffers>, remote: u64) -> Self {
        Self::new(Operation::Read, buffers, remote)
    }

    /// Writes all of `buffers` to the peer's memory at `remote`.
    pub fn write(buffers: impl Into<Buffers>, remote: u64) -> Self {
        Self::new(Operation::Write, buffers, remote)
    }

    /// Reads or writes all of `buffers`.
    pub fn new(operation: Operation, buffers: impl Into<Buffers>, remote: u64) -> Self {
        let buffers = buffers.into();
        let len = buffers.total_len();
        Self::from_parts(
            operation,
            buffers,
            smallvec![Span::new(0, remote, len)],
            len,
        )
    }

    /// Moves only the given parts of `buffers`, with one result for them all.
    pub fn with_spans(
        operation: Operation,
        buffers: impl Into<Buffers>,
        spans: impl IntoIterator<Item = Span>,
    ) -> Self {
        let spans: Spans = spans.into_iter().collect();
        let len = spans.iter().map(|it| it.len).fold(0, usize::saturating_add);
        Self::from_parts(operation, buffers.into(), spans, len)
    }

    /// Writes the given parts of `source`, which other such requests may write at the same time.
    ///
    /// The request counts as a reference to `source` until it is dropped, and gives no buffers back.
    #[allow(unsafe_code, reason = "only a request can keep an alias read-only")]
    pub fn write_shared(source: &Arc<Buffers>, spans: impl IntoIterator<Item = Span>) -> Self {
        // SAFETY: nothing changes what an `Arc` shares. A write only reads its buffers, and a
        // shared request lends them out by `&` alone.
        let alias = |buffer: &Buffer| unsafe { buffer.alias(source.clone()) };
        let aliases: Buffers = source.iter().map(alias).collect();
        Self {
            is_shared: true,
            ..Self::with_spans(Operation::Write, aliases, spans)
        }
    }

    /// Moves pages of `page_len` bytes, with one result for them all. Page `local_pages[n]` of
    /// `buffers` pairs with page `remote_pages[n]` of the peer's memory from `remote` on.
    ///
    /// Pages that are neighbours on both sides travel as one, so the remote pages must all lie in
    /// one region. The request fails as [`Error::Invalid`] if the lists differ in length.
    pub fn paged(
        operation: Operation,
        buffers: impl Into<Buffers>,
        remote: u64,
        page_len: usize,
        local_pages: &[u32],
        remote_pages: &[u32],
    ) -> Self {
        // A span that has saturated is out of every range, so it fails the request.
        let start_of = |page: u32| page_len.saturating_mul(page as usize);
        let mut spans = Vec::<Span>::with_capacity(local_pages.len());
        for (&here, &there) in local_pages.iter().zip(remote_pages) {
            let there = remote.saturating_add(start_of(there) as u64);
            let page = Span::new(start_of(here), there, page_len);
            match spans.last_mut() {
                Some(last) if last.leads_to(&page) => last.len = last.len.saturating_add(page_len),
                _ => spans.push(page),
            }
        }
        let len = page_len.saturating_mul(local_pages.len());
        Self {
            is_lopsided: local_pages.len() != remote_pages.len(),
            ..Self::from_parts(operation, buffers.into(), spans.into(), len)
        }
    }

    #[inline]
    fn from_parts(operation: Operation, buffers: Buffers, spans: Spans, len: usize) -> Self {
        Self {
            operation,
            buffers,
            spans,
            len,
            is_lopsided: false,
            is_shared: false,
            protocol: None,
            progress: Progress::default(),
        }
    }

    /// Whether this reads or writes.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The local side.
    pub fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    /// Gives the buffers back, unless they are [shared](Self::write_shared).
    pub fn into_buffers(self) -> Buffers {
        match self.is_shared {
            true => Buffers::default(),
            false => self.buffers,
        }
    }

    /// The local side of a request that was made of one buffer.
    ///
    /// # Panics
    ///
    /// If it was made of several, or of none.
    pub fn buffer(&self) -> &Buffer {
        assert!(self.buffers.len() == 1, "{NOT_ONE_BUFFER}");
        &self.buffers[0]
    }

    /// Gives that one [`buffer`](Self::buffer) back.
    ///
    /// # Panics
    ///
    /// As that does, and if it is [shared](Self::write_shared).
    pub fn into_buffer(self) -> Buffer {
        self.into_buffers().into_single().expect(NOT_ONE_BUFFER)
    }

    /// The parts to move, in order.
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        (0..).map_while(|index| self.span(index))
    }

    /// How many bytes the request moves.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the request moves nothing. It then succeeds without reaching the peer.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn span(&self, index: usize) -> Option<Span> {
        self.spans.get(index).copied()
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.progress.result.is_none()
    }

    /// Checks what transports rely on: every span is inside the buffers and the address space.
    pub(crate) fn validate(&self) -> Result<()> {
        if self.is_lopsided {
            let reason = "a paged request needs one remote page for each local page";
            return Err(Error::Invalid(reason.into()));
        }
        let room = self.buffers.total_len();
        self.spans().try_for_each(|span| {
            check_bounds(span.offset, span.len, room)?;
            match span.remote.checked_add(span.len as u64) {
                Some(_) => Ok(()),
                None => Err(span.out_of_range()),
            }
        })
    }
}

/// How far a request has come since it was submitted.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    pub(crate) landed: AtomicUsize,
    /// Boxed, since errors are rare and batches are long.
    pub(crate) result: Option<Result<(), Box<Error>>>,
}

/// A run of bytes in a request's buffers, and its counterpart in the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// Where the run starts in the buffers, laid end to end.
    pub offset: usize,
    /// Where it starts in the peer's address space.
    pub remote: u64,
    /// Its length in bytes.
    pub len: usize,
}

impl Span {
    /// `len` bytes, at `offset` in the buffer and at `remote` in the peer.
    pub fn new(offset: usize, remote: u64, len: usize) -> Self {
        Self {
            offset,
            remote,
            len,
        }
    }

    fn leads_to(&self, next: &Self) -> bool {
        self.offset.checked_add(self.len) == Some(next.offset)
            && self.remote.checked_add(self.len as u64) == Some(next.remote)
    }

    /// The error for a peer that does not offer this span.
    pub fn out_of_range(&self) -> Error {
        Error::out_of_range(self.remote, self.len)
    }
}

/// A finished [`Request`]. Nothing touches its buffers any more.
#[derive(Debug)]
pub struct Outcome(pub(crate) Request);

impl Outcome {
    /// `Ok` if every byte is in the destination's memory.
    pub fn result(&self) -> Result<(), &Error> {
        match &self.0.progress.result {
            Some(Ok(())) => Ok(()),
            Some(Err(error)) => Err(error),
            None => Err(&Error::Closed),
        }
    }

    /// The transport that last had the request, if it needed one and got that far.
    pub fn protocol(&self) -> Option<Protocol> {
        self.0.protocol
    }

    /// Gives the buffers back, whatever the result.
    pub fn into_buffers(self) -> Buffers {
        self.0.into_buffers()
    }

    /// The request's one [`buffer`](Request::buffer).
    pub fn buffer(&self) -> &Buffer {
        self.0.buffer()
    }

    /// Gives the request's one [`buffer`](Request::buffer) back, whatever the result.
    pub fn into_buffer(self) -> Buffer {
        self.0.into_buffer()
    }

    /// The request's one [`buffer`](Request::buffer) if it succeeded, else its error.
    pub fn into_result(self) -> Result<Buffer> {
        self.result().map_err(Error::clone)?;
        Ok(self.into_buffer())
    }

    /// Gives the request back, to be submitted again.
    pub fn into_request(self) -> Request {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Access;

    #[test]
    fn shared_buffers_are_out_of_reach_until_their_last_request_is_gone() {
        let mut buffer = Buffer::allocate(4, Access::Local).unwrap();
        buffer.copy_in(0, b"abcd").unwrap();
        let mut source = Arc::new(Buffers::from([buffer.split_to(1), buffer]));
        let [first, second] =
            [0, 8].map(|at| Request::write_shared(&source, [Span::new(0, at, 4)]));
        assert_eq!(second.buffers()[1].bytes().unwrap(), b"bcd");

        assert!(Outcome(first).into_buffers().is_empty());
        assert!(Arc::get_mut(&mut source).is_none());
        assert!(second.into_buffers().is_empty());
        assert_eq!(Arc::into_inner(source).unwrap().total_len(), 4);
    }
}
