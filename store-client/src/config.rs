use std::time::Duration;

/// A client's settings. Start from [`Config::default`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// How long a call waits for the master, reconnecting included, or for room in the store.
    /// Transfers have the engine's deadline. Default: 10 s.
    pub timeout: Duration,
    /// The byte budget of the local hot cache. Default: 0, which turns it off.
    pub hot_cache_bytes: usize,
    /// The number of recent gets of a value at which it enters the hot cache. Default: 2.
    pub hot_cache_admit_after: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            hot_cache_bytes: 0,
            hot_cache_admit_after: 2,
        }
    }
}

/// How to store a batch.
#[derive(Clone, Debug)]
pub struct PutOptions {
    pub(crate) replicas: u32,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self { replicas: 1 }
    }
}

impl PutOptions {
    /// Asks for 1 to 16 copies, each on another donor. With fewer donors, fewer are made.
    #[must_use]
    pub fn replicas(mut self, replicas: u32) -> Self {
        self.replicas = replicas;
        self
    }
}

/// How to remove a batch.
#[derive(Clone, Debug, Default)]
pub struct RemoveOptions {
    pub(crate) force: bool,
}

impl RemoveOptions {
    /// Removes leased objects too. Gets that are under way still give the right bytes or an error.
    #[must_use]
    pub fn force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }
}
