use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::runtime::Handle;
use transfer_engine::{Engine, EngineConfig};

use crate::{Config, Error};

/// The settings of an [`EmbeddedStore`](super::EmbeddedStore). Start from [`new`](Self::new) or
/// [`from_mooncake`](Self::from_mooncake), and change fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct EmbeddedConfig {
    /// As for [`Client::connect`](crate::Client::connect).
    pub master: String,
    /// The address of a `kvferry node` that names the master, the tenant and the home instead.
    pub node: Option<String>,
    /// The segment's name, `host` or `host:port`. Default: the engine's.
    pub name: String,
    /// The ports for a name that has none, or is taken. They tell the ranks of a host apart, and no
    /// firewall need know them. Default: 12300 to 14300.
    pub name_ports: RangeInclusive<u16>,
    /// The settings of its own engine.
    pub engine: EngineConfig,
    /// An engine to run on instead, unless that is on loopback and the master is not.
    pub shared_engine: Option<Engine>,
    /// The client's settings.
    pub client: Config,
    /// The runtime of the client's background work. Default: the current one.
    pub client_runtime: Option<Handle>,
    /// The donor's settings. With a capacity of zero there is none.
    pub donor: store_donor::Config,
    /// The capacity of its [`Staging`](crate::Staging). Default: 16 MiB.
    pub staging_bytes: usize,
    /// The longest that a handover takes. Default: 20 s.
    pub hand_over_timeout: Duration,
    /// The port for `/metrics` and `/health`, or any other if that is taken. Default: none.
    pub metrics_port: Option<u16>,
}

impl EmbeddedConfig {
    /// Joins the store of `master`, and lends it `capacity` bytes.
    pub fn new(master: &str, capacity: usize) -> Self {
        let mut donor = store_donor::Config::new(capacity);
        // A server's exit does not wait long for a master that is gone.
        donor.outage_timeout = Some(store_donor::FAILOVER_TIME);
        Self {
            master: master.to_owned(),
            node: None,
            name: String::new(),
            name_ports: 12300..=14300,
            engine: EngineConfig::default(),
            shared_engine: None,
            client: Config::default(),
            client_runtime: None,
            donor,
            staging_bytes: 16 << 20,
            hand_over_timeout: Duration::from_secs(20),
            metrics_port: None,
        }
    }
}

/// Leaves out the master's address, for its password.
impl fmt::Debug for EmbeddedConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EmbeddedConfig").finish_non_exhaustive()
    }
}

/// Why an [`EmbeddedStore`](super::EmbeddedStore) did not open.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// A setting is wrong, or cannot be honoured.
    #[error("{0}")]
    Setting(String),
    /// The [node](EmbeddedConfig::node) did not name its store.
    #[error("{0}")]
    Node(String),
    /// The engine could not start, or register memory.
    #[error(transparent)]
    Engine(#[from] transfer_engine::Error),
    /// The client could not connect, or have its memory.
    #[error(transparent)]
    Client(#[from] Error),
    /// The donor could not start.
    #[error(transparent)]
    Donor(#[from] store_donor::Error),
}
