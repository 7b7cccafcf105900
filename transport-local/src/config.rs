use std::{num::NonZero, thread, time::Duration};

use te_net::auth::Secret;

/// More threads than this only compete for the memory's bandwidth.
const MOST_DEFAULT_COPIERS: NonZero<usize> = NonZero::new(8).unwrap();

/// The settings of a [`LocalTransport`](crate::LocalTransport).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LocalConfig {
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
            copiers: cpus.min(MOST_DEFAULT_COPIERS),
            timeout: Duration::from_secs(10),
            secret: None,
        }
    }
}
