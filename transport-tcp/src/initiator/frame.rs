use std::sync::Arc;

use transport_core::{
    Error, Operation,
    provider::{InFlight, Run},
};

use super::stripe::Stripe;
use crate::{
    vectored::{Gather, Lent, Scatter},
    wire::{HEADER_LEN, Header, Status, Version},
};

/// One run as an exchange on the wire: what to send, and where its reply goes.
#[derive(Debug)]
pub(super) struct Frame {
    run: Run,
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
        let header = |operation, len| {
            let (len, addr) = (len as u64, run.remote);
            Header {
                len,
                addr,
                operation,
                version,
            }
            .encode()
        };
        let unacknowledged = version == Version::V1 && run.operation == Operation::Write;
        Self {
            run,
            payload: Payload::Lent(stripe),
            version,
            header: header(run.operation, run.len),
            read_back: unacknowledged.then(|| header(Operation::Read, 1)),
            status: Status::default(),
        }
    }

    pub(super) fn run(&self) -> &Run {
        &self.run
    }

    /// The batch that waits for this frame, unless the frame is an orphan.
    pub(super) fn batch(&self) -> Option<&InFlight> {
        match &self.payload {
            Payload::Lent(stripe) => Some(&stripe.batch),
            Payload::Orphaned(_) => None,
        }
    }

    pub(super) fn is_write(&self) -> bool {
        self.run.operation == Operation::Write
    }

    pub(super) fn request_len(&self) -> usize {
        let body = if self.is_write() { self.run.len } else { 0 };
        HEADER_LEN + body + self.read_back.map_or(0, |header| header.len())
    }

    pub(super) fn reply_len(&self) -> usize {
        self.status_len() + if self.is_write() { 0 } else { self.run.len }
    }

    /// The status, if the protocol has one and it is among the first `received` bytes of the reply.
    pub(super) fn status(&self, received: usize) -> Option<Status> {
        (self.version == Version::V2 && received >= self.status.len()).then_some(self.status)
    }

    pub(super) fn gather<'a>(&'a self, vectors: &mut Gather<'a>) {
        vectors.push(&self.header[..]);
        if self.is_write() {
            match &self.payload {
                Payload::Lent(stripe) => lend(stripe, &self.run).for_each(|it| vectors.push(it)),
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
                Payload::Lent(stripe) => lend(stripe, &self.run).for_each(|it| vectors.push(it)),
                Payload::Orphaned(bytes) => vectors.push(&mut bytes[..]),
            }
        }
    }

    pub(super) fn land(self) {
        if let Some(batch) = self.batch() {
            batch.landed(self.run.request, self.run.len);
        }
    }

    /// Fails the frame's request. If it `is_in_doubt`, the peer may yet act on what was sent.
    pub(super) fn fail(&self, error: &Error, is_in_doubt: bool) {
        if let Some(batch) = self.batch() {
            let error = match is_in_doubt && self.is_write() {
                true => error.clone().with_unknown_outcome(),
                false => error.clone(),
            };
            batch.fail(self.run.request, error);
        }
    }

    /// Lets go of the caller's buffers.
    pub(super) fn orphan(&mut self, is_sent: bool) {
        if let Payload::Lent(stripe) = &self.payload {
            let mut bytes = Vec::new();
            if !self.is_write() {
                bytes.resize(self.run.len, 0);
            } else if !is_sent {
                lend(stripe, &self.run).for_each(|source| source.append_to(&mut bytes));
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

fn lend<'a, const WRITABLE: bool>(
    stripe: &'a Stripe,
    run: &Run,
) -> impl Iterator<Item = Lent<'a, WRITABLE>> {
    (run.slices(&stripe.batch)).map(|slice| Lent::of_slice(&stripe.batch, &slice))
}
