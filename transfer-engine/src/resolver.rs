use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use metadata::{Claim, Directory};

use crate::{
    EngineConfig, PeerAddress, Result, Secret, SegmentDescriptor, TransferError, peer_port::Client,
};

/// How long the holder of a name has to answer before it is taken for dead.
const HOLDER_TIMEOUT: Duration = Duration::from_secs(3);

/// Finds peers. The metadata store only says where to ask; what a peer says of itself wins.
#[derive(Debug)]
pub(crate) struct Resolver {
    directory: Option<Directory>,
    /// The node's own address, and the way there that a NAT cannot refuse.
    own_address: Option<(PeerAddress, PeerAddress)>,
    default_port: u16,
    timeout: Duration,
    secret: Option<Secret>,
}

/// What a peer was opened by.
#[derive(Clone, Debug)]
pub(crate) enum PeerKey {
    Name(String),
    Address(PeerAddress),
}

/// A peer as it was just found.
#[derive(Debug)]
pub(crate) struct Resolved {
    pub(crate) client: Client,
    pub(crate) descriptor: SegmentDescriptor,
}

impl Resolver {
    pub(crate) fn new(
        directory: Option<Directory>,
        config: &EngineConfig,
        own: &PeerAddress,
        bound: SocketAddr,
    ) -> Self {
        let loopback: SocketAddr = match bound {
            SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, bound.port()).into(),
            SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        };
        Self {
            directory,
            own_address: (bound.ip().is_unspecified()).then(|| (own.clone(), loopback.into())),
            default_port: config.default_peer_port,
            timeout: config.timeout,
            secret: config.secret.clone(),
        }
    }

    pub(crate) async fn resolve(&self, key: &PeerKey) -> Result<Resolved> {
        let address = match (key, &self.directory) {
            (PeerKey::Address(address), _) => address.clone(),
            (PeerKey::Name(name), Some(directory)) => directory.locate_fresh(name).await?,
            (PeerKey::Name(name), None) => PeerAddress::with_default_port(name, self.default_port)?,
        };
        self.ask(key, address).await
    }

    /// Looks for a known peer where it was last seen, so that a metadata outage does not matter,
    /// and then wherever its name now leads.
    pub(crate) async fn resolve_again(
        &self,
        key: &PeerKey,
        last_seen: &PeerAddress,
    ) -> Result<Resolved> {
        let error = match self.ask(key, last_seen.clone()).await {
            Ok(resolved) => return Ok(resolved),
            Err(error) => error,
        };
        if let (PeerKey::Name(name), Some(directory)) = (key, &self.directory) {
            let address = directory.locate_fresh(name).await?;
            if address != *last_seen {
                return self.ask(key, address).await;
            }
        }
        Err(error)
    }

    /// Claims `name` for the node at `address`, if there is a metadata store.
    pub(crate) async fn claim(&self, name: &str, address: PeerAddress) -> Result<Option<Claim>> {
        let Some(directory) = &self.directory else {
            return Ok(None);
        };
        let holder_answers = |holder| self.is_held(name, holder);
        Ok(Some(directory.claim(name, address, holder_answers).await?))
    }

    /// Whether the node at `holder` answers to `name`. Another node may have its port by now.
    async fn is_held(&self, name: &str, holder: PeerAddress) -> bool {
        match Client::new(holder, HOLDER_TIMEOUT, self.secret.clone())
            .descriptor()
            .await
        {
            Ok(descriptor) => descriptor.is_none_or(|descriptor| is_named(&descriptor, name)),
            Err(error) => matches!(error, TransferError::Denied { .. }),
        }
    }

    async fn ask(&self, key: &PeerKey, address: PeerAddress) -> Result<Resolved> {
        let address = match &self.own_address {
            Some((own, loopback)) if *own == address => loopback.clone(),
            _ => address,
        };
        let client = Client::new(address, self.timeout, self.secret.clone());
        let address = client.address();
        let listed = match (key, &self.directory) {
            (PeerKey::Name(name), Some(directory)) => Some((name, directory)),
            _ => None,
        };
        let mut descriptor = match (client.descriptor().await?, listed) {
            (Some(descriptor), Some((name, _))) if !is_named(&descriptor, name) => {
                let reason = format!("its port {address} now belongs to {:?}", descriptor.name);
                return Err(TransferError::Unreachable {
                    peer: name.clone(),
                    reason,
                }
                .into());
            }
            (Some(descriptor), _) => descriptor,
            // A Mooncake node that uses a metadata store describes itself only there.
            (None, Some((name, directory))) => (*directory.descriptor_fresh(name).await?).clone(),
            (None, None) => {
                return Err(TransferError::Invalid(format!(
                    "the node at {address} publishes itself in a metadata store; \
                     use that store, and open the node by its name"
                ))
                .into());
            }
        };
        if descriptor.tcp_data_host.is_empty() {
            descriptor.tcp_data_host = address.host().to_owned();
        }
        Ok(Resolved { client, descriptor })
    }
}

/// As in the metadata store, slashes at the start of a name do not count.
fn is_named(descriptor: &SegmentDescriptor, name: &str) -> bool {
    descriptor.name.trim_start_matches('/') == name.trim_start_matches('/')
}
