//! A handle to one incarnation of another node.

mod dispatch;
mod regions;
mod registry;
mod state;

use std::sync::{Arc, atomic::Ordering};

use transport_core::provider::Batch;

use self::state::PeerState;
pub(crate) use self::{registry::PeerRegistry, state::Shared};
use crate::{
    Error, Incarnation, LinkToken, PeerAddress, Protocol, Request, Result, SegmentDescriptor,
    TransferError, TransferFuture,
};

/// One incarnation of another node. Clones share its connections, and are equal.
///
/// Once the node has restarted, every call fails as [`Stale`](TransferError::Stale): open it again.
#[derive(Clone, Debug)]
pub struct Peer(Arc<PeerState>);

impl Peer {
    /// Starts a batch, on the best transport that works. It does not block, and works on any
    /// thread.
    pub fn submit(&self, requests: Vec<Request>) -> TransferFuture {
        let (batch, future) = Batch::new(requests);
        self.submit_batch(batch);
        future
    }

    /// Puts a notify into the peer's queue. Writes that have succeeded are in its memory by then.
    ///
    /// If this times out or is dropped, the notify may still arrive.
    pub async fn notify(&self, name: &str, message: &str) -> Result<()> {
        let notify = self.0.client.notify(self.incarnation(), name, message);
        let receipt = self.call(notify, |receipt| receipt.reached).await?;
        match receipt.is_accepted {
            true => Ok(()),
            false => Err(Error::NotifyRefused {
                peer: self.name().to_owned(),
            }),
        }
    }

    /// Checks that this incarnation of the peer answers on its port.
    pub async fn probe(&self) -> Result<()> {
        self.call(self.0.client.probe(), |it| *it).await.map(drop)
    }

    /// A handle with connections of its own, which the peer can [fence](crate::Engine::fence) by
    /// `token`. Only kvferry nodes can.
    pub fn with_token(&self, token: LinkToken) -> Result<Self> {
        Ok(Self(self.0.with_token(token)?))
    }

    /// The name that the peer gives itself.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The peer's peer port.
    pub fn address(&self) -> &PeerAddress {
        self.0.client.address()
    }

    /// The incarnation of the peer that this handle is for. `None` for a Mooncake node.
    pub fn incarnation(&self) -> Option<Incarnation> {
        self.descriptor().incarnation
    }

    /// What the peer offered when it was last asked. Requests need no newer one: a range that it
    /// lacks makes the engine ask again.
    pub fn descriptor(&self) -> Arc<SegmentDescriptor> {
        self.0.regions().descriptor.clone()
    }

    /// Asks for what the peer has [noted](crate::Engine::set_note). Only kvferry nodes answer.
    pub async fn note(&self) -> Result<Option<String>> {
        self.0.check_current()?;
        Ok(self.0.client.note().await?)
    }

    /// The transport that the next batch would take, unless the same-host transport
    /// takes it. Each [`Outcome`](crate::Outcome) names the one that it took.
    pub fn protocol(&self) -> Protocol {
        self.0.transports[self.0.choose_transport(0)].protocol
    }

    pub(crate) fn submit_batch(&self, batch: Batch) {
        dispatch::submit(&self.0, batch);
    }

    /// Has [`Engine::peer`](crate::Engine::peer) look the name up again.
    pub(crate) fn failed(&self, error: impl Into<Error>) -> Error {
        self.0.has_failed.store(true, Ordering::Relaxed);
        error.into()
    }

    /// Makes a `call` on the peer port, whose reply names the incarnation that it `reached`.
    async fn call<T>(
        &self,
        call: impl Future<Output = Result<T, TransferError>>,
        reached: fn(&T) -> Option<Incarnation>,
    ) -> Result<T> {
        self.0.check_current().map_err(|stale| self.failed(stale))?;
        let error = match call.await {
            Ok(reply) if reached(&reply) == self.incarnation() => return Ok(reply),
            Ok(_) => self.0.mark_stale(),
            Err(error) => error,
        };
        // A closed port may mean that the peer has restarted on another.
        if matches!(error, TransferError::Unreachable { .. }) {
            let _ = self.0.refresh().await;
        }
        Err(self.failed(self.0.check_current().err().unwrap_or(error)))
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Peer {}
