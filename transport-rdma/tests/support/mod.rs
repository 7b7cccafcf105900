//! Nodes for the tests, on the simulated fabric and in the lab alike.

use std::{
    ops::Deref,
    sync::{Arc, Weak},
};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::Value;
use te_testkit::{assert_pattern, pattern};
use transport_core::{
    Access, Buffer, Error, Handshake, Identity, Link, Operation, Remote, Request, Result,
    SegmentDescriptor, TransferFuture, Transport, conformance::Started,
};

use super::RdmaTransport;

/// A transport, and a stand-in for the port where it takes handshakes.
pub(crate) struct Peer {
    identity: Identity,
    transport: Arc<RdmaTransport>,
    pub port: Arc<Port>,
}

impl Peer {
    pub(crate) fn new(identity: Identity, transport: RdmaTransport) -> Self {
        let transport = Arc::new(transport);
        let port = Arc::new(Port(Mutex::new(Some(Arc::downgrade(&transport)))));
        Self {
            identity,
            transport,
            port,
        }
    }

    /// A registered buffer that holds the pattern of `seed`.
    pub(crate) async fn buffer(&self, seed: u64, len: usize, access: Access) -> Buffer {
        let mut buffer = Buffer::allocate(len, access).unwrap();
        fill(&mut buffer, seed);
        self.register(&[buffer.region().clone()]).await.unwrap();
        buffer
    }

    pub(crate) fn descriptor(&self) -> SegmentDescriptor {
        let mut descriptor = SegmentDescriptor::new(&self.identity);
        self.describe(&mut descriptor);
        descriptor
    }

    pub(crate) fn link_to(&self, target: &Self) -> Arc<dyn Link> {
        let remote = Remote::new(target.descriptor()).with_handshake(target.port.clone());
        self.open(remote).unwrap()
    }

    /// Starts one request, on a new buffer that holds the pattern of `seed`.
    pub(crate) async fn start(
        &self,
        link: &dyn Link,
        operation: Operation,
        seed: u64,
        remote: &Buffer,
    ) -> TransferFuture {
        let local = self.buffer(seed, remote.len(), Access::Local).await;
        link.transfer(vec![Request::new(operation, local, remote.addr())])
    }

    /// Writes the pattern of `seed` over `remote` and reads it back, checking both.
    pub(crate) async fn round_trip(&self, link: &dyn Link, seed: u64, remote: &Buffer) {
        let write = self.start(link, Operation::Write, seed, remote).await;
        let mut local = only(write).await.unwrap();
        assert_holds(remote, seed);
        fill(&mut local, !seed);
        let read = link.transfer(vec![Request::read(local, remote.addr())]);
        let local = only(read).await.unwrap();
        assert_holds(&local, seed);
        self.unregister(&[local.region().clone()]).await.unwrap();
    }
}

impl Deref for Peer {
    type Target = RdmaTransport;

    fn deref(&self) -> &Self::Target {
        &self.transport
    }
}

impl From<Peer> for Started {
    fn from(peer: Peer) -> Self {
        Self {
            transport: peer.transport,
            handshake: Some(peer.port),
        }
    }
}

/// Refuses handshakes once its transport is gone.
#[derive(Debug)]
pub(crate) struct Port(Mutex<Option<Weak<RdmaTransport>>>);

impl Port {
    /// Has `peer` answer from now on. With none, handshakes hang, as with a frozen process.
    pub(crate) fn hand_to(&self, peer: Option<&Peer>) {
        *self.0.lock() = peer.map(|peer| Arc::downgrade(&peer.transport));
    }
}

#[async_trait]
impl Handshake for Port {
    async fn exchange(&self, message: Value) -> Result<Value> {
        let Some(owner) = self.0.lock().clone() else {
            return std::future::pending().await;
        };
        owner.upgrade().ok_or(Error::Closed)?.accept(message).await
    }
}

/// The result of a batch of one request.
pub(crate) async fn only(future: TransferFuture) -> Result<Buffer> {
    future.await.remove(0).into_result()
}

pub(crate) fn fill(buffer: &mut Buffer, seed: u64) {
    let mut bytes = vec![0; buffer.len()];
    pattern(seed, 0, &mut bytes);
    buffer.copy_in(0, &bytes).unwrap();
}

#[track_caller]
pub(crate) fn assert_holds(buffer: &Buffer, seed: u64) {
    assert_pattern(seed, 0, &buffer.to_vec().unwrap());
}
