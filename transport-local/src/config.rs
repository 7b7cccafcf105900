use std::{num::NonZero, sync::Arc, thread, time::Duration};

use te_net::auth::Secret;
use transport_core::Transport;

/// More threads than this only compete for the memory's bandwidth.
const MOST_DEFAULT_COPIERS: NonZero<usize> = NonZero::new(8).unwrap();

/// The settings of a [`LocalTransport`](crate::LocalTransport).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LocalConfig {
    /// The transport for every batch that this one cannot serve. It is registered with, fenced,
    /// described and shut down through this one.
    ///
    /// Default: none. Such batches then fail as unsupported, and a caller with transports of its
    /// own asks [`Link::takes`](transport_core::Link::takes) first.
    pub carrier: Option<Arc<dyn Transport>>,
    /// The most threads that copy within the host. Default: one per CPU, up to 8.
    pub copiers: NonZero<usize>,
    /// How long a peer may take to answer. Default: 10 s.
    pub timeout: Duration,
    /// What both ends must prove that they have before any memory is shared. Default: none.
    pub secret: Option<Secret>,
}

impl Default for LocalConfig {
    fn default() -> Self {
        let cpus = thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN);
        Self {
            carrier: None,
            copiers: cpus.min(MOST_DEFAULT_COPIERS),
            timeout: Duration::from_secs(10),
            secret: None,
        }
    }
}
