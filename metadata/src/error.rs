//! What can go wrong, and what to do about it.

use transport_core::PeerAddress;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of discovery. No variant ever holds a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The connection string cannot be understood.
    #[error("invalid metadata location: {reason}")]
    #[non_exhaustive]
    InvalidLocation {
        /// What is wrong with it.
        reason: String,
    },

    /// The master's address cannot be understood.
    #[error("invalid master address: {reason}")]
    #[non_exhaustive]
    InvalidMasterAddress {
        /// What is wrong with it.
        reason: String,
    },

    /// No master has won the election.
    #[error(
        "no master leads the cluster {cluster:?} in {store}: check that one is running, \
         with the same store and cluster id"
    )]
    #[non_exhaustive]
    NoLeader {
        /// The store's location.
        store: String,
        /// The cluster's name.
        cluster: String,
    },

    /// The connection string names a back end, or TLS, that this build lacks.
    #[error("this build has no support for {feature}: rebuild with the cargo feature `{feature}`")]
    #[non_exhaustive]
    NotCompiledIn {
        /// The cargo feature that adds it.
        feature: &'static str,
    },

    /// The location is `P2PHANDSHAKE`, which has no store to connect to.
    #[error("P2PHANDSHAKE has no metadata store: ask the peer itself for its descriptor")]
    NoStore,

    /// A setting or an argument is out of range.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidArgument {
        /// Which one, and what is allowed.
        reason: String,
    },

    /// The store did not answer. A write may or may not have happened; trying again is safe.
    #[error("the metadata store {store} is unavailable: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The store's location.
        store: String,
        /// What was seen.
        reason: String,
    },

    /// The store turned down the user, the password or the cluster secret.
    #[error("the metadata store {store} denied access: {reason}")]
    #[non_exhaustive]
    AccessDenied {
        /// The store's location.
        store: String,
        /// What to check.
        reason: String,
    },

    /// A certificate cannot be used, or was turned down by either end.
    #[error(
        "TLS to the metadata store {store} failed ({reason}): check its address, \
         and the files that cacert=, cert= and key= name there"
    )]
    #[non_exhaustive]
    Tls {
        /// The store's location.
        store: String,
        /// What was seen.
        reason: String,
    },

    /// The store answered with a refusal, which trying again will not change.
    #[error("the metadata store {store} refused a request: {reason}")]
    #[non_exhaustive]
    Refused {
        /// The store's location.
        store: String,
        /// The store's reason.
        reason: String,
    },

    /// No node has published this name.
    #[error(
        "no segment {name:?} in {store} (key {key:?}): check the spelling, that its node is \
         running, and that both nodes use the same metadata store and cluster id"
    )]
    #[non_exhaustive]
    NotFound {
        /// The name that was looked up.
        name: String,
        /// The key that is absent.
        key: String,
        /// The store's location.
        store: String,
    },

    /// Another node holds the name.
    #[error(
        "the segment name {name:?} is held by the node at {holder}: \
         stop that node or choose another name"
    )]
    #[non_exhaustive]
    NameTaken {
        /// The name that was claimed.
        name: String,
        /// Where its holder listens.
        holder: PeerAddress,
    },

    /// The claim has been withdrawn.
    #[error("the claim on the segment name {name:?} was withdrawn: claim it again to publish")]
    #[non_exhaustive]
    Withdrawn {
        /// The name that was given up.
        name: String,
    },

    /// A key holds something other than the record that belongs there.
    #[error("the key {key:?} in {store} is not a valid record ({reason}): correct or delete it")]
    #[non_exhaustive]
    Malformed {
        /// The key that was read.
        key: String,
        /// The store's location.
        store: String,
        /// What is wrong with its value.
        reason: String,
    },
}

impl Error {
    /// Whether the same call would fail again until someone changes a setting.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::AccessDenied { .. } | Self::Tls { .. })
    }

    pub(crate) fn invalid_argument(reason: impl Into<String>) -> Self {
        Self::InvalidArgument {
            reason: reason.into(),
        }
    }

    pub(crate) fn unavailable(store: &str, reason: impl Into<String>) -> Self {
        Self::Unavailable {
            store: store.to_owned(),
            reason: reason.into(),
        }
    }
}
