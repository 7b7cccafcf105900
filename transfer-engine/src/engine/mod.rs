mod succession;

use std::{net::SocketAddr, slice, sync::Arc, time::Duration};

use futures::future::join_all;
use metadata::{Claim, Directory};
use parking_lot::Mutex;
use te_net::{Admission, Listener};
use tokio::{runtime::Handle, sync::RwLock, time};
use tracing::{info, warn};
use transport_core::{Fence, Identity, provider::Batch};

use crate::{
    Access, Buffer, EngineConfig, Faults, Incarnation, LinkToken, Memory, Notify, PathStatus, Peer,
    PeerAddress, Protocol, RailStatus, Region, Request, Result, Secret, TransferError,
    TransferFuture,
    node::Node,
    peer::{PeerRegistry, Shared},
    peer_port::{self, Server},
    resolver::{PeerKey, Resolver},
};

/// How long a registration waits for the metadata store. The heartbeat publishes what it misses.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(1);

/// A node: its registered memory, its ports, and its links to peers.
///
/// It runs on the tokio runtime that started it. Clones share the node, which stops when the last
/// of them is dropped; [`shutdown`](Self::shutdown) also waits for that.
#[derive(Clone, Debug)]
pub struct Engine(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    node: Arc<Node>,
    address: PeerAddress,
    local_addr: SocketAddr,
    server: Server,
    peers: PeerRegistry,
    claim: Mutex<Option<Arc<Claim>>>,
    /// Held while describing, so that a later descriptor is never replaced by an earlier one.
    publishing: Mutex<()>,
    /// Shared by the registrations under way, so that a withdrawal can wait for them.
    registering: Arc<RwLock<()>>,
    fenced_below: Mutex<Option<LinkToken>>,
    runtime: Handle,
}

impl Engine {
    /// [Settles](EngineConfig::settle) the node's address, starts the transports and the peer port,
    /// and claims the node's name in the metadata store.
    pub async fn start(mut config: EngineConfig) -> Result<Self> {
        config.settle(None).await?;
        let listener = config.bind_peer_port(config.listen.host()).await?;
        let engine = Self::start_on(listener, &config).await?;
        engine.0.server.set_accepting(true);
        engine.0.claim_name().await?;
        Ok(engine)
    }

    /// Starts the transports. The peer port does not answer yet, and the name is not claimed.
    async fn start_on(listener: Listener, config: &EngineConfig) -> Result<Self> {
        let directory = match (config.metadata.is_peer_to_peer(), &config.name) {
            (true, None) => None,
            (true, Some(name)) => {
                return Err(TransferError::Invalid(format!(
                    "with P2PHANDSHAKE a node is named after its address; \
                     to call it {name:?}, use a metadata store"
                ))
                .into());
            }
            (false, _) => {
                let location = config.metadata.clone().with_secret(config.secret.clone());
                Some(Directory::connect(&location, config.directory.clone()).await?)
            }
        };

        let bound = listener.local_addr();
        let bound = bound.map_err(|cause| TransferError::io("use the peer port", cause))?;
        let address = PeerAddress::new(config.host(), bound.port());
        let name = config.name.clone().unwrap_or_else(|| address.to_string());
        let node = Arc::new(Node::start(Identity::new(&name), bound.ip(), config).await?);
        let server = Server::new();
        listener.set_accepting(false);
        server.serve(listener, node.clone());

        let peers = PeerRegistry::new(Shared {
            node: Arc::downgrade(&node),
            resolver: Resolver::new(directory, config, &address, bound),
            runtime: Handle::current(),
            stopped: server.stopped().clone(),
        });
        let inner = Inner {
            peers,
            node,
            address,
            local_addr: bound,
            server,
            claim: Mutex::default(),
            publishing: Mutex::new(()),
            registering: Arc::default(),
            fenced_below: Mutex::default(),
            runtime: Handle::current(),
        };
        let inner = Arc::new(inner);
        #[cfg(feature = "rdma")]
        if let Some(rdma) = &inner.node.rdma {
            let (inner, mut changes) = (Arc::downgrade(&inner), rdma.descriptor_changes());
            tokio::spawn(async move {
                while changes.changed().await.is_ok()
                    && let Some(inner) = inner.upgrade()
                    && inner.check_running().is_ok()
                {
                    inner.publish().await;
                }
            });
        }
        Ok(Self(inner))
    }

    /// The name by which peers open this node.
    pub fn name(&self) -> &str {
        &self.0.node.identity.name
    }

    /// The peer port, as peers are told it.
    pub fn address(&self) -> &PeerAddress {
        &self.0.address
    }

    /// Where the peer port is bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }

    /// Has the peer port answer at `address` too, which is not advertised.
    pub async fn listen_also(&self, address: &PeerAddress) -> Result<()> {
        let listener = peer_port::bind(address.clone(), self.admission().clone()).await?;
        self.0.server.serve(listener, self.0.node.clone());
        Ok(())
    }

    /// Sets a text for peers that [ask](Peer::note), such as what the node is part of. Unlike the
    /// descriptor it is in no metadata store, so the cluster secret always guards it.
    pub fn set_note(&self, note: impl Into<String>) {
        *self.0.node.note.lock() = Some(note.into());
    }

    /// What tells this start of the node from every other.
    pub fn incarnation(&self) -> Incarnation {
        self.0.node.identity.incarnation
    }

    /// The cluster secret. A store's client and donor use their engine's.
    pub fn secret(&self) -> Option<&Secret> {
        self.admission().secret.as_ref()
    }

    /// Who may enter the node's ports.
    pub fn admission(&self) -> &Admission {
        &self.0.node.admission
    }

    /// The transports that are running, best first.
    pub fn protocols(&self) -> Vec<Protocol> {
        let transports = self.0.node.transports.iter();
        transports.map(|transport| transport.protocol()).collect()
    }

    /// How many RDMA queue pairs the node holds, draining ones included.
    pub fn queue_pairs(&self) -> usize {
        #[cfg(feature = "rdma")]
        if let Some(rdma) = &self.0.node.rdma {
            return rdma.queue_pairs();
        }
        0
    }

    /// Every pair of a local and a remote NIC, for each peer that is open over RDMA.
    pub fn paths(&self) -> Vec<PathStatus> {
        #[cfg(feature = "rdma")]
        if let Some(rdma) = &self.0.node.rdma {
            return rdma.paths();
        }
        Vec::new()
    }

    /// The node's RDMA NICs, with the bytes that each has carried since the start.
    pub fn rails(&self) -> Vec<RailStatus> {
        #[cfg(feature = "rdma")]
        if let Some(rdma) = &self.0.node.rdma {
            return rdma.rails();
        }
        Vec::new()
    }

    /// The NUMA nodes to [spread](Memory::spread) memory over, so that each byte is near a NIC.
    /// There are none without RDMA, or if the process has a policy such as `numactl` sets.
    pub fn numa_nodes(&self) -> Vec<u32> {
        #[cfg(feature = "rdma")]
        if let Some(rdma) = &self.0.node.rdma {
            let (mut nodes, eligible) = (rdma.numa_nodes(), transport_core::eligible_numa_nodes());
            nodes.retain(|node| eligible.contains(node));
            return nodes;
        }
        Vec::new()
    }

    /// Replaces the failures that are injected into RDMA paths. `Faults::default()` clears them.
    ///
    /// Fails, and changes nothing, if `faults` names a local NIC that the node does not use.
    pub fn inject(&self, faults: Faults) -> Result<()> {
        #[cfg(feature = "rdma")]
        if let Some(rdma) = &self.0.node.rdma {
            return Ok(rdma.inject(faults)?);
        }
        match faults.is_empty() {
            true => Ok(()),
            false => Err(TransferError::Unsupported {
                protocol: Protocol::Rdma,
                reason: "this node runs without it, so there is no NIC to fail".to_owned(),
            }
            .into()),
        }
    }

    /// Allocates and [registers](Self::register) `len` zeroed bytes of host memory.
    pub async fn allocate(&self, len: usize, access: Access) -> Result<Buffer> {
        let buffer = Buffer::allocate(len, access)?;
        self.register(slice::from_ref(buffer.region())).await?;
        Ok(buffer)
    }

    /// Makes `memory` [public](Memory::public), and also [shares](Memory::share) it if the node has
    /// the same-host transport and the host allows that.
    pub fn make_public(&self, mut memory: Memory) -> Memory {
        if self.0.node.transport(Protocol::Local).is_some()
            && let Err(error @ TransferError::Io { .. }) = memory.share()
        {
            info!("peers on this host will read over the network: {error}");
        }
        memory.public()
    }

    /// Makes `regions` usable in requests and offers them as their access says: all, or none.
    ///
    /// The engine keeps their memory until they are unregistered. If this future is dropped they
    /// may still be registered, and [`unregister`](Self::unregister) then withdraws them.
    pub async fn register(&self, regions: &[Region]) -> Result<()> {
        let (inner, regions) = (self.0.clone(), regions.to_vec());
        let under_way = inner.registering.clone().read_owned().await;
        self.run_to_end(async move {
            inner.check_running()?;
            inner.node.register(&regions).await?;
            drop(under_way);
            inner.publish_change(&regions).await;
            Ok(())
        })
        .await
    }

    /// Withdraws `regions`, waiting briefly for peers' transfers in flight and then cutting them
    /// off. Once this has returned no peer touches the memory, but for what
    /// [`make_public`](Self::make_public) allows.
    ///
    /// If this future is dropped the withdrawal still runs to its end.
    pub async fn unregister(&self, regions: &[Region]) -> Result<()> {
        let (inner, regions) = (self.0.clone(), regions.to_vec());
        self.run_to_end(async move {
            inner.finish_registrations().await;
            inner.check_running()?;
            inner.node.unregister(&regions).await?;
            inner.publish_change(&regions).await;
            Ok(())
        })
        .await
    }

    /// Finds the node that now has `name`. With `P2PHANDSHAKE` a name is a `host:port`.
    ///
    /// Each call asks the peer, so it notices a restart. Keep the handle: connections last as long
    /// as any handle to that incarnation of the peer does.
    pub async fn open(&self, name: &str) -> Result<Peer> {
        self.0.peers.open(PeerKey::Name(name.to_owned())).await
    }

    /// Like [`open`](Self::open), for the node whose peer port is at `address`.
    pub async fn open_at(&self, address: &PeerAddress) -> Result<Peer> {
        self.0.peers.open(PeerKey::Address(address.clone())).await
    }

    /// Like [`open_at`](Self::open_at), but fails as [`Stale`](TransferError::Stale) unless the node
    /// there is `incarnation`. Any other may have anything at the addresses that the caller knows.
    pub async fn open_exact(&self, address: &str, incarnation: Incarnation) -> Result<Peer> {
        let opened = self.open_at(&address.parse()?).await?;
        if opened.incarnation() != Some(incarnation) {
            let peer = address.to_owned();
            return Err(TransferError::Stale { peer }.into());
        }
        Ok(opened)
    }

    /// The peer called `name`, for callers that keep no handle. The engine keeps it for them, until
    /// it has gone unused for an hour.
    ///
    /// The name is looked up again only after a [`Transfer`](crate::Transfer), a notify or a probe has
    /// reported a failure. So a caller hears of a restart before its addresses reach the new
    /// incarnation.
    pub async fn peer(&self, name: &str) -> Result<Peer> {
        match self.0.peers.kept(name) {
            Some(peer) => Ok(peer),
            None => self.peer_fresh(name).await,
        }
    }

    /// Like [`peer`](Self::peer), but always looks the name up. If the metadata store fails, the
    /// peer that was kept stays.
    pub async fn peer_fresh(&self, name: &str) -> Result<Peer> {
        self.0.peers.open_and_keep(name).await
    }

    /// Starts one batch that goes to several peers, none of which delays another's requests.
    /// For one peer, [`Peer::submit`] costs less.
    pub fn submit<'a>(
        &self,
        requests: impl IntoIterator<Item = (&'a Peer, Request)>,
    ) -> TransferFuture {
        let (batches, future) = Batch::grouped(requests);
        for (peer, batch) in batches {
            peer.submit_batch(batch);
        }
        future
    }

    /// Takes the notifies that have come, oldest first.
    pub fn take_notifies(&self) -> Vec<Notify> {
        self.0.node.notifies.take_all()
    }

    /// Waits for a notify, until the engine shuts down. Dropping this future loses none.
    pub async fn next_notify(&self) -> Result<Notify> {
        let next = (self.0.server.stopped()).run_until_cancelled(self.0.node.notifies.next());
        Ok(next.await.ok_or(TransferError::Closed)?)
    }

    /// Shuts out the links that peers opened [with `token`](Peer::with_token). Once this has
    /// returned `Ok`, nothing that was or will be sent on them can land.
    pub async fn fence(&self, token: LinkToken) -> Result<()> {
        Ok(self.0.node.fence(Fence::Token(token)).await?)
    }

    /// [Fences](Self::fence) every token that is less than `token`.
    pub async fn fence_below(&self, token: LinkToken) -> Result<()> {
        {
            let mut floor = self.0.fenced_below.lock();
            *floor = floor.max(Some(token));
        }
        Ok(self.0.node.fence(Fence::Below(token)).await?)
    }

    /// The highest token given to [`fence_below`](Self::fence_below). A fence is never lifted, so
    /// whoever takes over the issuing of tokens must start above it.
    pub fn fenced_below(&self) -> Option<LinkToken> {
        *self.0.fenced_below.lock()
    }

    /// Gives up the node's name, closes its ports, fails requests in flight and lets go of all
    /// registered memory.
    pub async fn shutdown(&self) {
        if let Some(claim) = self.0.claim()
            && let Err(error) = claim.withdraw().await
        {
            warn!(%error, "the node's records stay until their lease ends");
        }
        self.0.server.stop().await;
        self.0.finish_registrations().await;
        join_all(self.0.node.transports.iter().map(|it| it.shutdown())).await;
    }

    async fn run_to_end(
        &self,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        let ended = self.0.runtime.spawn(work).await;
        ended.unwrap_or(Err(TransferError::Closed.into()))
    }
}

impl Inner {
    async fn claim_name(&self) -> Result<()> {
        if self.claim().is_none() {
            let (name, address) = (&self.node.identity.name, self.address.clone());
            let claim = self.peers.shared.resolver.claim(name, address).await?;
            *self.claim.lock() = claim.map(Arc::new);
        }
        self.publish().await;
        Ok(())
    }

    fn claim(&self) -> Option<Arc<Claim>> {
        self.claim.lock().clone()
    }

    fn check_running(&self) -> Result<()> {
        match self.server.stopped().is_cancelled() {
            true => Err(TransferError::Closed.into()),
            false => Ok(()),
        }
    }

    /// One whose caller has gone would otherwise offer memory just after it was taken back.
    async fn finish_registrations(&self) {
        drop(self.registering.write().await);
    }

    async fn publish_change(&self, regions: &[Region]) {
        if regions.iter().any(|it| it.access() != Access::Local) {
            self.publish().await;
        }
    }

    /// A failure is only logged: kvferry peers get the descriptor from the peer port.
    async fn publish(&self) {
        let Some(claim) = self.claim() else {
            return;
        };
        let published = {
            let _in_order = self.publishing.lock();
            claim.publish(&self.node.describe())
        };
        if let Ok(Err(error)) = time::timeout(PUBLISH_TIMEOUT, published).await {
            warn!(%error, "Mooncake peers do not see this node's latest regions");
        }
    }
}
