use crate::TransferError;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call on an [`Engine`](crate::Engine) or a [`Peer`](crate::Peer) failed.
///
/// The requests of a batch have results of their own, whose error is [`TransferError`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A transport, a peer or a setting is at fault.
    #[error(transparent)]
    Transfer(#[from] TransferError),

    /// The metadata store is at fault, or lacks a name, or has it already.
    #[error(transparent)]
    Metadata(#[from] metadata::Error),

    /// The master that a node was to [wait for](crate::EngineConfig::settle) is not there.
    #[error("cannot reach the master at {address}: {reason}")]
    #[non_exhaustive]
    NoMaster {
        /// Its address as it was given, less any password.
        address: String,
        /// How the last attempt ended.
        reason: String,
    },

    /// The peer has no room for another notify.
    #[error("{peer} refused the notify; it has to collect those it holds first")]
    #[non_exhaustive]
    NotifyRefused {
        /// The peer's name.
        peer: String,
    },
}

impl Error {
    /// This error as that of a request to `peer`: any other kind makes the peer unreachable.
    pub fn into_transfer(self, peer: &str) -> TransferError {
        match self {
            Self::Transfer(error) => error,
            other => TransferError::Unreachable {
                peer: peer.to_owned(),
                reason: other.to_string(),
            },
        }
    }
}
