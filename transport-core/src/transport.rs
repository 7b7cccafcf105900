use std::{fmt, sync::Arc};

use async_trait::async_trait;
use serde_json::Value;

use crate::{
    Fence, LinkToken, Protocol, Region, Request, Result, SegmentDescriptor, TransferFuture,
    provider::Batch,
};

/// One way of moving bytes between nodes. It is both the target of peers' requests and the source
/// of [`Link`]s to them.
#[async_trait]
pub trait Transport: fmt::Debug + Send + Sync + 'static {
    /// Which transport this is.
    fn protocol(&self) -> Protocol;

    /// Makes `regions` usable in requests, and offers them to peers as their access says. Either
    /// all are registered or none is. One that overlaps a registered region is refused.
    async fn register(&self, regions: &[Region]) -> Result<()>;

    /// Withdraws `regions`, waiting for or cutting off peers' transfers in flight. Once this has
    /// returned no peer touches them, but for what [public](crate::Memory::public) memory allows.
    /// If one is not registered, none is withdrawn.
    async fn unregister(&self, regions: &[Region]) -> Result<()>;

    /// Adds to `descriptor` what peers need to reach this transport and its regions.
    ///
    /// Several transports with the same regions may describe one node, in any order. So one that
    /// has keys to publish replaces the buffers, and one that has none only fills an empty list.
    fn describe(&self, descriptor: &mut SegmentDescriptor);

    /// A link to a peer, which connects when it is first used. Fails as
    /// [`Unsupported`](crate::Error::Unsupported) if the peer does not offer this transport.
    fn open(&self, remote: Remote) -> Result<Arc<dyn Link>>;

    /// Shuts out the links that `fence` names. Once this has returned `Ok` nothing from them can
    /// land, and their requests fail as [`Fenced`](crate::Error::Fenced).
    async fn fence(&self, fence: Fence) -> Result<()>;

    /// Stops serving, fails requests in flight, and lets go of all memory.
    async fn shutdown(&self);
}

/// One transport's way to one incarnation of one peer.
///
/// Batches that were submitted go on when the link is dropped.
pub trait Link: fmt::Debug + Send + Sync + 'static {
    /// Starts the pending requests of `batch`. It does not block, and works on any thread.
    fn submit(&self, batch: Batch);

    /// Starts `requests`. It does not block, and works on any thread.
    fn transfer(&self, requests: Vec<Request>) -> TransferFuture {
        let (batch, future) = Batch::new(requests);
        self.submit(batch);
        future
    }

    /// Whether the link would carry the pending requests of `batch`. One that serves only some
    /// kinds fails the others as [`Unsupported`](crate::Error::Unsupported).
    fn takes(&self, _batch: &Batch) -> bool {
        true
    }

    /// Takes a newer descriptor of the same incarnation, for batches submitted from now on.
    fn update(&self, _descriptor: Arc<SegmentDescriptor>) {}

    /// Why the link is known to be unable to carry a batch now, if it is. Asked once per batch.
    fn health(&self) -> Result<()> {
        Ok(())
    }
}

/// Carries a transport's connection messages to its counterpart in the peer.
#[async_trait]
pub trait Handshake: fmt::Debug + Send + Sync + 'static {
    /// Sends `message` and returns the answer, within a deadline of its own.
    async fn exchange(&self, message: Value) -> Result<Value>;
}

/// The peer that a [`Link`] is to reach.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Remote {
    /// What the peer published.
    pub descriptor: Arc<SegmentDescriptor>,
    /// The way to the peer for transports that cannot connect on their own, such as RDMA.
    pub handshake: Option<Arc<dyn Handshake>>,
    /// The token under which the peer can fence the link.
    pub token: Option<LinkToken>,
}

impl Remote {
    /// The peer that published `descriptor`.
    pub fn new(descriptor: impl Into<Arc<SegmentDescriptor>>) -> Self {
        Self {
            descriptor: descriptor.into(),
            handshake: None,
            token: None,
        }
    }

    /// Sets [`handshake`](Self::handshake).
    pub fn with_handshake(mut self, handshake: Arc<dyn Handshake>) -> Self {
        self.handshake = Some(handshake);
        self
    }

    /// Sets [`token`](Self::token).
    pub fn with_token(mut self, token: LinkToken) -> Self {
        self.token = Some(token);
        self
    }
}
