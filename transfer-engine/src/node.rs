use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};

use futures::future::join_all;
use parking_lot::Mutex;
use te_metrics::Registration;
use tracing::{info, warn};
use transport_core::{Fence, Identity, Result, Topology, Transport};
use transport_local::{LocalConfig, LocalTransport};
#[cfg(feature = "rdma")]
use transport_rdma::RdmaTransport;
use transport_tcp::{TcpConfig, TcpTransport};

use crate::{
    Admission, EngineConfig, Protocol, Region, SegmentDescriptor, TransferError,
    notify::NotifyQueue, ports,
};

/// What peers see of an engine: its transports, acting as one, and its notifies.
#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) identity: Identity,
    /// Best first. There is at least one besides the same-host transport.
    pub(crate) transports: Vec<Arc<dyn Transport>>,
    /// One of them, for what no other transport has.
    #[cfg(feature = "rdma")]
    pub(crate) rdma: Option<Arc<RdmaTransport>>,
    pub(crate) notifies: NotifyQueue,
    pub(crate) note: Mutex<Option<String>>,
    pub(crate) admission: Admission,
}

impl Node {
    /// Starts the allowed transports, leaving out those that this host or build lacks.
    pub(crate) async fn start(
        identity: Identity,
        ip: IpAddr,
        config: &EngineConfig,
    ) -> Result<Self> {
        config.protocols.validate()?;
        let (mut transports, mut lacks) = (Vec::new(), Vec::new());
        #[cfg(feature = "rdma")]
        let mut rdma = None;
        for protocol in config.protocols.in_order() {
            let started = match protocol {
                Protocol::Local => start_local(&identity, config).await,
                #[cfg(feature = "rdma")]
                Protocol::Rdma => {
                    start_rdma(&identity, config).map(|it| rdma.insert(it).clone() as _)
                }
                #[cfg(not(feature = "rdma"))]
                Protocol::Rdma => Err(TransferError::Unsupported {
                    protocol: Protocol::Rdma,
                    reason: "this build lacks the cargo feature `rdma`".to_owned(),
                }),
                Protocol::Tcp => {
                    let start = |port| start_tcp(&identity, (ip, port).into(), config);
                    ports::bind(config.tcp_port, config.free_ports.as_ref(), start).await
                }
                _ => Err(TransferError::Unsupported {
                    protocol: *protocol,
                    reason: "the engine does not start it".to_owned(),
                }),
            };
            match started {
                Ok(transport) => transports.push(transport),
                Err(lack @ TransferError::Unsupported { .. }) => lacks.push(lack),
                Err(error) => return Err(error),
            }
        }
        let mut protocols = transports.iter().map(|transport| transport.protocol());
        let Some(best) = protocols.find(|&protocol| protocol != Protocol::Local) else {
            return Err(lacks.pop().unwrap_or(TransferError::Closed));
        };
        for lack in lacks {
            // Python shows only warnings, and a NIC that lies idle is worth one.
            let is_rdma = matches!(lack, TransferError::Unsupported { protocol, .. } if protocol == Protocol::Rdma);
            match is_rdma && !Topology::discover().nics().is_empty() {
                true => warn!(node = identity.name, "using {best}, since {lack}"),
                false => info!(node = identity.name, "using {best}, since {lack}"),
            }
        }
        Ok(Self {
            identity,
            transports,
            #[cfg(feature = "rdma")]
            rdma,
            notifies: NotifyQueue::default(),
            note: Mutex::default(),
            admission: config.admission(),
        })
    }

    pub(crate) fn transport(&self, protocol: Protocol) -> Option<&Arc<dyn Transport>> {
        self.transports
            .iter()
            .find(|transport| transport.protocol() == protocol)
    }

    pub(crate) fn describe(&self) -> SegmentDescriptor {
        let mut descriptor = SegmentDescriptor::new(&self.identity);
        for transport in &self.transports {
            transport.describe(&mut descriptor);
        }
        descriptor
    }

    /// Registers with every transport or with none.
    pub(crate) async fn register(&self, regions: &[Region]) -> Result<()> {
        let started = Instant::now();
        for (done, transport) in self.transports.iter().enumerate() {
            if let Err(error) = transport.register(regions).await {
                let earlier = self.transports[..done].iter();
                join_all(earlier.map(|it| it.unregister(regions))).await;
                return Err(error);
            }
        }
        self.record(Registration::Register, started);
        Ok(())
    }

    pub(crate) async fn unregister(&self, regions: &[Region]) -> Result<()> {
        let started = Instant::now();
        let results = join_all(self.transports.iter().map(|it| it.unregister(regions)));
        results.await.into_iter().collect::<Result<()>>()?;
        self.record(Registration::Unregister, started);
        Ok(())
    }

    pub(crate) async fn fence(&self, fence: Fence) -> Result<()> {
        let results = join_all(self.transports.iter().map(|it| it.fence(fence)));
        results.await.into_iter().collect()
    }

    /// RDMA does nearly all the work of a registration, and reports it itself.
    fn record(&self, operation: Registration, started: Instant) {
        if self.transport(Protocol::Rdma).is_none() {
            te_metrics::record_registration(operation, started.elapsed());
        }
    }
}

async fn start_local(identity: &Identity, config: &EngineConfig) -> Result<Arc<dyn Transport>> {
    let mut local = LocalConfig::default();
    local.timeout = config.timeout;
    local.secret = config.secret.clone();
    Ok(Arc::new(LocalTransport::bind(identity, local).await?))
}

async fn start_tcp(
    identity: &Identity,
    listen: SocketAddr,
    config: &EngineConfig,
) -> Result<Arc<dyn Transport>> {
    let mut tcp = TcpConfig::default();
    tcp.listen = listen;
    tcp.connections_per_link = config.tcp_connections;
    tcp.timeout = config.timeout;
    tcp.lead_runtime = config.tcp_lead_runtime.clone();
    tcp.secret = config.secret.clone();
    tcp.trusted_networks = config.trusted_networks.clone();
    Ok(Arc::new(TcpTransport::bind(identity, tcp).await?))
}

#[cfg(feature = "rdma")]
fn start_rdma(identity: &Identity, config: &EngineConfig) -> Result<Arc<RdmaTransport>> {
    let mut rdma = config.rdma.clone();
    rdma.timeout = config.timeout;
    RdmaTransport::new(identity.clone(), rdma).map(Arc::new)
}
