//! The settings of a directory.

use std::time::Duration;

use crate::{Error, Result};

/// The longest that any of the durations may be.
const MAX_DURATION: Duration = Duration::from_secs(24 * 60 * 60);

/// The settings of a [`Directory`](crate::Directory).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// Keeps clusters that share a store apart, as Mooncake's `MC_METADATA_CLUSTER_ID` does.
    /// Default: empty.
    pub cluster_id: String,
    /// How long a node's records outlive its last heartbeat. Default: 15 s.
    pub lease_ttl: Duration,
    /// How often records are renewed and repaired; at most half of `lease_ttl`. Default: 2 s.
    pub heartbeat: Duration,
    /// The limit on one request to the store, connecting and failing over included. Default: 5 s.
    pub timeout: Duration,
    /// How long a fresh lookup waits before it settles for the last known answer. Default: 1 s.
    pub refresh_timeout: Duration,
    /// How many addresses, and how many descriptors, are remembered. Default: 16,384.
    pub cache_capacity: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cluster_id: String::new(),
            lease_ttl: Duration::from_secs(15),
            heartbeat: Duration::from_secs(2),
            timeout: Duration::from_secs(5),
            refresh_timeout: Duration::from_secs(1),
            cache_capacity: 16_384,
        }
    }
}

impl Config {
    pub(crate) fn validate(&self) -> Result<()> {
        for (setting, value) in [
            ("lease_ttl", self.lease_ttl),
            ("heartbeat", self.heartbeat),
            ("timeout", self.timeout),
            ("refresh_timeout", self.refresh_timeout),
        ] {
            if !(Duration::from_millis(1)..=MAX_DURATION).contains(&value) {
                return Err(Error::invalid_argument(format!(
                    "the metadata setting {setting} is {value:?}, but must be from 1 ms to a day"
                )));
            }
        }
        if self.heartbeat > self.lease_ttl / 2 {
            return Err(Error::invalid_argument(format!(
                "the metadata heartbeat ({:?}) must be at most half of lease_ttl ({:?}), \
                 or one late beat lets the records expire",
                self.heartbeat, self.lease_ttl
            )));
        }
        Ok(())
    }
}
