use std::sync::Arc;

use transport_core::{
    Error, Operation,
    provider::{InFlight, Slice},
};

use super::share::Hold;
use crate::{
    staging::Claim,
    vectored::{Gather, Part, Scatter},
    wire::{HEADER_LEN, Header, Status, Version},
};

/// One slice as an exchange on the wire: what to send, and where its reply goes.
#[derive(Debug)]
pub(super) struct Frame {
    slice: Slice,
    payload: Payload,
    version: Version,
    header: [u8; HEADER_LEN],
    /// Version 1 acknowledges no write, so each is followed by this read of its first byte.
    read_back: Option<[u8; HEADER_LEN]>,
    status: Status,
}

#[derive(Debug)]
enum Payload {
    /// In the caller's buffer.
    Lent(Arc<Hold>),
    /// The batch was cancelled while the frame was on the wire. The exchange runs to its end on
    /// these bytes, so that the frames behind it keep their connection.
    Orphaned(Vec<u8>),
}

impl Frame {
    pub(super) fn new(hold: Arc<Hold>, slice: Slice, version: Version) -> Self {
        let header = |operation, len| {
            let (len, addr) = (len as u64, slice.remote);
            Header {
                len,
                addr,
                operation,
                version,
            }
            .encode()
        };
        let unacknowledged = version == Version::V1 && slice.operation == Operation::Write;
        Self {
            slice,
            payload: Payload::Lent(hold),
            version,
            header: header(slice.operation, slice.len),
            read_back: unacknowledged.then(|| header(Operation::Read, 1)),
            status: Status::default(),
        }
    }

    pub(super) fn slice(&self) -> &Slice {
        &self.slice
    }

    /// The batch that waits for this frame, unless the frame is an orphan.
    pub(super) fn batch(&self) -> Option<&InFlight> {
        match &self.payload {
            Payload::Lent(hold) => Some(&hold.batch),
            Payload::Orphaned(_) => None,
        }
    }

    pub(super) fn is_write(&self) -> bool {
        self.slice.operation == Operation::Write
    }

    pub(super) fn is_on_device(&self) -> bool {
        self.batch().is_some_and(|batch| {
            let buffer = batch.request(self.slice.request).buffer();
            buffer.region().device().is_some()
        })
    }

    pub(super) fn request_len(&self) -> usize {
        let body = if self.is_write() { self.slice.len } else { 0 };
        HEADER_LEN + body + self.read_back.map_or(0, |header| header.len())
    }

    pub(super) fn reply_len(&self) -> usize {
        self.status_len() + if self.is_write() { 0 } else { self.slice.len }
    }

    /// The status, if the protocol has one and it is among the first `received` bytes of the reply.
    pub(super) fn status(&self, received: usize) -> Option<Status> {
        (self.version == Version::V2 && received >= self.status.len()).then_some(self.status)
    }

    pub(super) fn gather<'a>(&'a self, vectors: &mut Gather<'a>) {
        vectors.push(&self.header[..]);
        if self.is_write() {
            match &self.payload {
                Payload::Lent(hold) => vectors.push(lend(hold, &self.slice)),
                Payload::Orphaned(bytes) => vectors.push(&bytes[..]),
            }
        }
        if let Some(header) = &self.read_back {
            vectors.push(&header[..]);
        }
    }

    pub(super) fn scatter<'a>(&'a mut self, vectors: &mut Scatter<'a>) {
        let (status_len, is_read) = (self.status_len(), !self.is_write());
        vectors.push(&mut self.status[..status_len]);
        if is_read {
            match &mut self.payload {
                Payload::Lent(hold) => vectors.push(lend(hold, &self.slice)),
                Payload::Orphaned(bytes) => vectors.push(&mut bytes[..]),
            }
        }
    }

    pub(super) fn land(self) {
        if let Some(batch) = self.batch() {
            batch.landed(self.slice.request, self.slice.len);
        }
    }

    /// Fails the frame's request. If it `is_at_large`, the peer may yet act on what was sent.
    pub(super) fn fail(&self, error: &Error, is_at_large: bool) {
        if let Some(batch) = self.batch() {
            let error = match is_at_large && self.is_write() {
                true => error.clone().with_unknown_outcome(),
                false => error.clone(),
            };
            batch.fail(self.slice.request, error);
        }
    }

    /// Lets go of the caller's buffer, unless its bytes cannot be copied from their device.
    pub(super) fn orphan(&mut self, is_sent: bool) -> Result<(), Error> {
        if let Payload::Lent(hold) = &self.payload {
            self.payload = Payload::Orphaned(match lend::<false>(hold, &self.slice) {
                _ if !self.is_write() => vec![0; self.slice.len],
                _ if is_sent => Vec::new(),
                Part::Host(source) => source.to_vec(),
                Part::Device(range) => range.to_vec()?,
            });
        }
        Ok(())
    }

    /// The length of what precedes a read's bytes, or is all of a write's reply.
    fn status_len(&self) -> usize {
        match self.version {
            Version::V2 => self.status.len(),
            Version::V1 => usize::from(self.read_back.is_some()),
        }
    }
}

fn lend<'a, const WRITABLE: bool>(hold: &'a Arc<Hold>, slice: &Slice) -> Part<'a, WRITABLE> {
    let claim = || RequestClaim {
        hold: hold.clone(),
        request: slice.request,
    };
    let request = hold.batch.request(slice.request);
    Part::of_request(request, slice.local, slice.len, claim)
}

/// Holds back the batch's outcomes, so a read that counts as landed can still fail.
#[derive(Debug)]
struct RequestClaim {
    hold: Arc<Hold>,
    request: usize,
}

impl Claim for RequestClaim {
    fn copy_in_failed(&self, error: &Error) {
        self.hold.batch.fail(self.request, error.clone());
    }
}
