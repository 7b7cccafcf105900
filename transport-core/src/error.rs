use std::{io, sync::Arc, time::Duration};

use crate::Protocol;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request, or a call on a transport, failed.
///
/// A failed request may have moved some of its bytes. But once a write has failed nothing more of
/// it can land, unless the error is [`OutcomeUnknown`](Self::OutcomeUnknown).
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The peer does not offer this range, or not for this operation.
    #[error(
        "the peer does not offer {len} bytes at {addr:#x} for this operation; \
         check the range, and the access that it was registered with"
    )]
    OutOfRange {
        /// Where the range starts, in the peer's address space.
        addr: u64,
        /// The length of the range.
        len: u64,
    },

    /// A range lies outside the local buffer.
    #[error("{len} bytes at offset {offset} do not fit a buffer of {buffer_len} bytes")]
    OutOfBounds {
        /// Where the range starts in the buffer.
        offset: usize,
        /// The length of the range.
        len: usize,
        /// The length of the buffer.
        buffer_len: usize,
    },

    /// Local memory that must be registered is not.
    #[error("the local region at {addr:#x} is not registered; register it first")]
    NotRegistered {
        /// Where the region starts.
        addr: u64,
    },

    /// A region shares bytes with one that is registered already.
    #[error("{len} bytes at {addr:#x} overlap a registered region; unregister that one first")]
    Overlap {
        /// Where the new region starts.
        addr: u64,
        /// The length of the new region.
        len: usize,
    },

    /// The peer has restarted since it was opened.
    #[error("{peer} has restarted since it was opened; open it again")]
    Stale {
        /// The peer's name.
        peer: String,
    },

    /// The peer has fenced the token of this link.
    #[error("{peer} has fenced this link's token; get a new token")]
    Fenced {
        /// The peer's name.
        peer: String,
    },

    /// This node and the peer do not share a cluster secret.
    #[error("cannot use {peer}: {reason}")]
    Denied {
        /// The peer's name.
        peer: String,
        /// Which of them lacks it.
        reason: String,
    },

    /// There is no working path to the peer. The request may be tried again.
    #[error("cannot reach {peer}: {reason}")]
    Unreachable {
        /// The peer's name.
        peer: String,
        /// What was tried, and how it failed.
        reason: String,
    },

    /// The peer made no progress for the length of the deadline.
    #[error("{peer} made no progress for {after:?}; it may be frozen or cut off")]
    TimedOut {
        /// The peer's name.
        peer: String,
        /// The deadline.
        after: Duration,
    },

    /// A write left this node and was neither confirmed nor fenced, so it may still land.
    #[error("the write may have landed, or may yet; fence it before reusing the range: {cause}")]
    OutcomeUnknown {
        /// What interrupted the write.
        cause: Arc<Error>,
    },

    /// The caller cancelled the batch.
    #[error("the transfer was cancelled")]
    Cancelled,

    /// The transport, or the runtime that drove it, has shut down.
    #[error("the transport has shut down")]
    Closed,

    /// A queue or a size is past its limit.
    #[error("there are more than {limit} {what}; wait for earlier work, or submit less")]
    Limit {
        /// What is counted.
        what: &'static str,
        /// The most that is allowed.
        limit: usize,
    },

    /// This node or its peer lacks a transport.
    #[error("{protocol} is not available: {reason}")]
    Unsupported {
        /// The transport that is lacking.
        protocol: Protocol,
        /// Which end lacks it, and why.
        reason: String,
    },

    /// The peer broke the wire protocol.
    #[error("{peer} does not follow the protocol: {reason}")]
    PeerMisbehaved {
        /// The peer's name.
        peer: String,
        /// What it sent.
        reason: String,
    },

    /// An argument or a setting is wrong.
    #[error("{0}")]
    Invalid(String),

    /// A call to the operating system or a device failed.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being done.
        action: String,
        /// The system's error.
        cause: Arc<io::Error>,
    },
}

impl Error {
    /// An [`Io`](Self::Io) error. `action` completes the sentence "cannot …".
    pub fn io(action: impl Into<String>, cause: io::Error) -> Self {
        Self::Io {
            action: action.into(),
            cause: Arc::new(cause),
        }
    }

    /// An [`OutOfRange`](Self::OutOfRange) error.
    pub fn out_of_range(addr: u64, len: usize) -> Self {
        let len = len as u64;
        Self::OutOfRange { addr, len }
    }

    /// This error, as the cause of an [`OutcomeUnknown`](Self::OutcomeUnknown).
    pub fn with_unknown_outcome(self) -> Self {
        match self {
            Self::OutcomeUnknown { .. } => self,
            _ => Self::OutcomeUnknown {
                cause: Arc::new(self),
            },
        }
    }

    /// Whether this is a write that may still land.
    pub fn is_outcome_unknown(&self) -> bool {
        matches!(self, Self::OutcomeUnknown { .. })
    }

    /// What went wrong, whether or not the outcome is known.
    pub fn reason(&self) -> &Self {
        match self {
            Self::OutcomeUnknown { cause } => cause,
            _ => self,
        }
    }
}
