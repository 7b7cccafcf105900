//! How a node's NICs and paths are doing.

use std::{fmt, time::Duration};

/// One pair of a local NIC and a peer's NIC, on an open link.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathStatus {
    /// The peer's name.
    pub peer: String,
    /// This node's NIC.
    pub local_nic: String,
    /// The peer's NIC.
    pub remote_nic: String,
    /// Whether the path gets data.
    pub state: PathState,
    /// Why it last failed, until it is live again.
    pub reason: Option<String>,
    /// The bytes that this node's requests have moved over it since the link was opened.
    pub bytes: u64,
    /// The round trip of its latest probe, while it is live. A batch with no requests has every
    /// path that is not at work probed.
    pub latency: Option<Duration>,
}

/// Whether a path gets data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum PathState {
    /// It has no connection, as it was not needed yet or was evicted.
    #[default]
    Idle,
    /// It is being connected and probed.
    Probing,
    /// It has answered a probe.
    Live,
    /// It has failed, and stays down until it answers a probe.
    Down,
}

impl PathState {
    /// The name in lower case, as reports and metrics spell it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Probing => "probing",
            Self::Live => "live",
            Self::Down => "down",
        }
    }
}

impl fmt::Display for PathState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// One local NIC.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailStatus {
    /// The device's name.
    pub nic: String,
    /// Why its port cannot be used, if it cannot.
    pub outage: Option<String>,
    /// The bytes that this node's requests have moved through it, on closed links too.
    pub bytes: u64,
}
