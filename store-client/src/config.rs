use std::time::Duration;

use store_protocol::Tenant;
use transfer_engine::PeerAddress;

/// A client's settings. Start from [`Config::default`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// How long a call waits for the master's answer or for room in the store, and the age of an
    /// outage of the master from which calls fail at once. It also ends the retries at a silent
    /// donor. A transfer that moves has no limit. Default: 10 s.
    pub timeout: Duration,
    /// The time from the start of an outage of the master within which an exists, a probe or
    /// `leading_hits` fails. Later ones fail at once. Default: 1 s.
    pub exists_timeout: Duration,
    /// The byte budget of the local hot cache. Default: 0, which turns it off.
    pub hot_cache_bytes: usize,
    /// The number of recent gets of a value at which it enters the hot cache. Default: 2.
    pub hot_cache_admit_after: u32,
    /// The host memory that its open [put sessions](crate::PutSession) may take. Default: 16 GiB.
    pub put_session_bytes: usize,
    /// Whose keys it uses. No call reaches another tenant's. Default: `default`.
    pub tenant: Tenant,
    /// The address of the node whose memory its new prompts go to first. Default: its own engine's.
    pub home: Option<PeerAddress>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            exists_timeout: Duration::from_secs(1),
            hot_cache_bytes: 0,
            hot_cache_admit_after: 2,
            put_session_bytes: 16 << 30,
            tenant: Tenant::default(),
            home: None,
        }
    }
}
