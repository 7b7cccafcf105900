use std::{io, net::IpAddr};

/// Why a caller is turned away. The same words are logged at one end and reported at the other.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Denial {
    /// The caller has no secret.
    #[error(
        "the listener requires the cluster secret and the caller has none; \
         set KVFERRY_SECRET_FILE or KVFERRY_SECRET"
    )]
    Missing,
    /// Each end has another secret.
    #[error("the two ends have different cluster secrets; give both the same")]
    Wrong,
    /// The listener has no secret.
    #[error("the caller has a cluster secret and the listener has none; give both the same")]
    Unexpected,
    /// The listener does not know the secret's handshake.
    #[error("the listener does not take a cluster secret; it is not kvferry's, or not this port")]
    Foreign,
    /// The caller is on the listener's host, as this user.
    #[error(
        "the caller is user {0}, and the listener serves only its own user and root; \
         run both as one user, or give both KVFERRY_SECRET_FILE"
    )]
    OtherUser(u32),
    /// The caller is on the listener's host, and the kernel does not tell who it is.
    #[error(
        "the caller's user cannot be told, and the listener serves only its own user and root; \
         give both KVFERRY_SECRET_FILE"
    )]
    UnknownUser,
    /// The caller has this address.
    #[error(
        "{0} is on no network that the listener trusts; \
         add it to KVFERRY_TRUSTED_NETWORKS there, or give both KVFERRY_SECRET_FILE"
    )]
    Untrusted(IpAddr),
    /// The listener's process is at this hard limit.
    #[error(
        "the listener is at its limit of {0} open files; \
         raise `ulimit -Hn` or systemd's LimitNOFILE there"
    )]
    OutOfFiles(u64),
    /// One of these, as the listener has told it.
    #[error("{0}")]
    Told(String),
}

/// Why a connection did not get past its opening.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The stream failed, which another attempt may not.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// One end turned the other away.
    #[error(transparent)]
    Denied(#[from] Denial),
}
