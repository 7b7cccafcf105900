//! Starting a store's engine, under a name that no other store has.

use std::{ops::RangeInclusive, sync::Arc};

use tokio::net::TcpListener;
use transfer_engine::{EngineConfig, Error, PeerAddress, Result, TransferError, metadata};

use super::{name_claim::NameClaim, segment_name::SegmentName};
use crate::node::Node;

/// What a store asks to be called.
pub(super) struct Request<'a> {
    pub(super) name: &'a str,
    pub(super) master: &'a str,
    pub(super) lends: bool,
    /// These tell the ranks of a host apart. They are only names, so no firewall need know them.
    pub(super) ports: RangeInclusive<u16>,
}

pub(super) struct NamedNode {
    pub(super) node: Arc<Node>,
    /// The name of its segment, as its user knows it.
    pub(super) name: String,
    pub(super) claim: Option<NameClaim>,
}

impl From<Arc<Node>> for NamedNode {
    fn from(node: Arc<Node>) -> Self {
        let (name, claim) = (node.engine().name().to_owned(), None);
        Self { node, name, claim }
    }
}

impl Request<'_> {
    /// `config` must be settled.
    pub(super) async fn start(self, config: EngineConfig) -> Result<NamedNode> {
        let Ok(named) = PeerAddress::with_default_port(self.name, 0) else {
            return Ok(Node::start(config).await?.into());
        };
        if named.port() != 0 {
            // One that lends nothing must not keep the name from one that does.
            let claim = match self.lends {
                true => self.claim(&self.listed(self.name, &config))?,
                false => None,
            };
            if claim.is_some() || !self.lends {
                let (node, name) = (Node::start(config).await?, self.name.to_owned());
                return Ok(NamedNode { node, name, claim });
            }
        }
        let started = self.start_with_any_port(named.host(), config).await?;
        if named.port() != 0 {
            let name = &started.name;
            tracing::warn!("another store of this host is {named}, so this one is {name}");
        }
        Ok(started)
    }

    async fn start_with_any_port(&self, host: &str, config: EngineConfig) -> Result<NamedNode> {
        // At random, so that a name seldom passes from one store to the next.
        let mut ports = Vec::from_iter(self.ports.clone());
        fastrand::shuffle(&mut ports);
        for port in ports {
            let name = PeerAddress::new(host, port).to_string();
            let listed = self.listed(&name, &config);
            // The master knows a node by its address too, so no name may be that of a listener.
            let bound = TcpListener::bind((config.listen.host(), port)).await;
            if bound.is_err_and(|it| it.kind() == std::io::ErrorKind::AddrInUse) {
                continue;
            }
            let claim @ Some(_) = self.claim(&listed)? else {
                continue;
            };
            // In a metadata store, peers open the engine by its segment's name.
            let mut config = config.clone();
            let is_renamed = config.name.is_none() && !config.metadata.is_peer_to_peer();
            config.name = config.name.or(is_renamed.then_some(listed));
            match Node::start(config).await {
                Err(Error::Metadata(metadata::Error::NameTaken { .. })) if is_renamed => {}
                node => return node.map(|node| NamedNode { node, name, claim }),
            }
        }
        let (least, most) = (self.ports.start(), self.ports.end());
        let reason = format!(
            "no port from {least} to {most} is free for the segment's name; widen the range of \
             MC_STORE_CLIENT_MIN_PORT and MC_STORE_CLIENT_MAX_PORT"
        );
        Err(TransferError::Invalid(reason).into())
    }

    fn listed(&self, name: &str, config: &EngineConfig) -> String {
        let home = PeerAddress::new(config.host(), 0);
        SegmentName::new(name.to_owned(), home, self.master).own()
    }

    fn claim(&self, listed: &str) -> Result<Option<NameClaim>, TransferError> {
        let claim = NameClaim::take(self.master, listed);
        claim.map_err(|cause| TransferError::io(format!("claim the name {listed}"), cause))
    }
}
