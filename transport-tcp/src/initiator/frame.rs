use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use transport_core::{
    Error, Operation,
    provider::{InFlight, Run},
};

use super::stripe::Stripe;
use crate::{
    vectored::{Gather, Lent, Scatter},
    wire::{HEADER_LEN, Header, Status, Version},
};

/// Long requests are cut into frames of this length, so that short ones can pass between them.
pub(super) const MAX_FRAME_LEN: usize = 1 << 20;
/// Each call that moves part of a frame walks all its runs.
const MAX_RUNS: usize = 256;

/// An exchange on the wire: what to send, and where its reply goes.
#[derive(Debug)]
pub(super) struct Frame {
    /// Of one stripe. Each starts, in the peer, where the one before it ends.
    runs: SmallVec<[Run; 1]>,
    len: usize,
    payload: Payload,
    version: Version,
    header: [u8; HEADER_LEN],
    /// Version 1 acknowledges no write, so each is followed by this read of its first byte.
    read_back: Option<[u8; HEADER_LEN]>,
    status: Status,
}

#[derive(Debug)]
enum Payload {
    /// In the caller's buffers.
    Lent(Arc<Stripe>),
    /// The batch was cancelled while the frame was on the wire. The exchange runs to its end on
    /// these bytes, so that the frames behind it keep their connection.
    Orphaned(Vec<u8>),
}

impl Frame {
    pub(super) fn new(stripe: Arc<Stripe>, run: Run, version: Version) -> Self {
        let unacknowledged = version == Version::V1 && run.operation == Operation::Write;
        Self {
            runs: smallvec![run],
            len: run.len,
            payload: Payload::Lent(stripe),
            version,
            header: header(run.operation, run.remote, run.len, version),
            read_back: unacknowledged.then(|| header(Operation::Read, run.remote, 1, version)),
            status: Status::default(),
        }
    }

    /// Takes in `run`, of the same stripe, if it carries on where this unsent frame ends.
    pub(super) fn merge(&mut self, run: Run) -> bool {
        let Run {
            operation, remote, ..
        } = *self.first_run();
        let follows = run.operation == operation
            && remote.checked_add(self.len as u64) == Some(run.remote)
            && self.len + run.len <= MAX_FRAME_LEN
            && self.runs.len() < MAX_RUNS;
        if follows {
            self.runs.push(run);
            self.len += run.len;
            self.header = header(operation, remote, self.len, self.version);
        }
        follows
    }

    pub(super) fn is_merged(&self) -> bool {
        self.runs.len() > 1
    }

    /// A frame for each run that is still wanted, for a new connection.
    pub(super) fn split(self) -> impl Iterator<Item = Self> {
        (self.runs.into_iter()).filter_map(move |run| match &self.payload {
            Payload::Lent(stripe) => Some(Self::new(stripe.clone(), run, self.version)),
            Payload::Orphaned(_) => None,
        })
    }

    pub(super) fn first_run(&self) -> &Run {
        &self.runs[0]
    }

    /// The bytes that it reads or writes.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The batch that waits for this frame, unless the frame is an orphan.
    pub(super) fn batch(&self) -> Option<&InFlight> {
        match &self.payload {
            Payload::Lent(stripe) => Some(&stripe.batch),
            Payload::Orphaned(_) => None,
        }
    }

    pub(super) fn is_write(&self) -> bool {
        self.first_run().operation == Operation::Write
    }

    pub(super) fn request_len(&self) -> usize {
        let body = if self.is_write() { self.len } else { 0 };
        HEADER_LEN + body + self.read_back.map_or(0, |header| header.len())
    }

    pub(super) fn reply_len(&self) -> usize {
        self.status_len() + if self.is_write() { 0 } else { self.len }
    }

    /// The status, if the protocol has one and it is among the first `received` bytes of the reply.
    pub(super) fn status(&self, received: usize) -> Option<Status> {
        (self.version == Version::V2 && received >= self.status.len()).then_some(self.status)
    }

    pub(super) fn gather<'a>(&'a self, vectors: &mut Gather<'a>) {
        vectors.push(&self.header[..]);
        if self.is_write() {
            match &self.payload {
                Payload::Lent(stripe) => vectors.extend(lend(stripe, &self.runs)),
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
                Payload::Lent(stripe) => vectors.extend(lend(stripe, &self.runs)),
                Payload::Orphaned(bytes) => vectors.push(&mut bytes[..]),
            }
        }
    }

    pub(super) fn land(self) {
        if let Some(batch) = self.batch() {
            (self.runs.iter()).for_each(|run| batch.landed(run.request, run.len));
        }
    }

    /// Fails the frame's requests. If it `is_in_doubt`, the peer may yet act on what was sent.
    pub(super) fn fail(&self, error: &Error, is_in_doubt: bool) {
        if let Some(batch) = self.batch() {
            let error = match is_in_doubt && self.is_write() {
                true => error.clone().with_unknown_outcome(),
                false => error.clone(),
            };
            (self.runs.iter()).for_each(|run| batch.fail(run.request, error.clone()));
        }
    }

    /// Lets go of the caller's buffers.
    pub(super) fn orphan(&mut self, is_sent: bool) {
        if let Payload::Lent(stripe) = &self.payload {
            let mut bytes = Vec::new();
            if !self.is_write() {
                bytes.resize(self.len, 0);
            } else if !is_sent {
                lend(stripe, &self.runs).for_each(|source| source.append_to(&mut bytes));
            }
            self.payload = Payload::Orphaned(bytes);
        }
    }

    /// The length of what precedes a read's bytes, or is all of a write's reply.
    fn status_len(&self) -> usize {
        match self.version {
            Version::V2 => self.status.len(),
            Version::V1 => usize::from(self.read_back.is_some()),
        }
    }
}

fn header(operation: Operation, addr: u64, len: usize, version: Version) -> [u8; HEADER_LEN] {
    let len = len as u64;
    let header = Header {
        len,
        addr,
        operation,
        version,
    };
    header.encode()
}

fn lend<'a, const WRITABLE: bool>(
    stripe: &'a Stripe,
    runs: &[Run],
) -> impl Iterator<Item = Lent<'a, WRITABLE>> {
    let slices = runs.iter().flat_map(|run| run.slices(&stripe.batch));
    slices.map(|slice| Lent::of_slice(&stripe.batch, &slice))
}
