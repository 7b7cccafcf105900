//! A node's settings, in a form that a child process can be given.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use te_testkit::TIMEOUT;
use transfer_engine::{EngineConfig, PeerAddress};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) protocols: String,
    pub(crate) device: String,
    pub(crate) accepts_queue_pairs: bool,
    pub(crate) metadata: String,
    pub(crate) name: Option<String>,
    pub(crate) timeout: Duration,
    /// The unit in which a target's memory is laid out.
    pub(crate) page: usize,
    pub(super) peer_port: u16,
    pub(super) data_port: u16,
}

impl Setup {
    pub(crate) fn new(protocols: &str, device: &str, page: usize) -> Self {
        Self {
            protocols: protocols.to_owned(),
            device: device.to_owned(),
            accepts_queue_pairs: true,
            metadata: "P2PHANDSHAKE".to_owned(),
            name: None,
            timeout: TIMEOUT,
            page,
            peer_port: 0,
            data_port: 0,
        }
    }

    pub(crate) fn config(&self) -> EngineConfig {
        let mut config = EngineConfig::default();
        config.listen = PeerAddress::new("127.0.0.1", self.peer_port);
        config.tcp_port = self.data_port;
        config.tcp_connections = 2;
        config.protocols = self.protocols.parse().unwrap();
        config.name = self.name.clone();
        config.metadata = self.metadata.parse().unwrap();
        config.directory.heartbeat = Duration::from_millis(200);
        config.timeout = self.timeout;
        #[cfg(feature = "rdma")]
        {
            config.rdma.devices = vec![self.device.clone()];
            config.rdma.max_accepted_queue_pairs *= usize::from(self.accepts_queue_pairs);
        }
        config
    }
}

impl super::Rig {
    /// Has both ends use the metadata store at `url`, and names the far one `target`.
    pub(crate) fn with_store(mut self, url: &str) -> Self {
        (self.near.metadata, self.far.metadata) = (url.to_owned(), url.to_owned());
        self.far.name = Some("target".to_owned());
        self
    }
}
