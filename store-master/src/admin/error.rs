use std::io;

/// Why the admin port could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The port is taken, or the host is not this one.
    #[error("cannot serve metrics on port {port} of {host}: {cause}")]
    #[non_exhaustive]
    Listen {
        /// The host that was asked for.
        host: String,
        /// The port that was asked for.
        port: u16,
        /// The system's error.
        cause: io::Error,
    },

    /// The policy of quotas cannot be read, or has a mistake.
    #[error("cannot use the quotas in {place}: {cause}")]
    #[non_exhaustive]
    Policy {
        /// The file, or the key of etcd.
        place: String,
        /// What is wrong with it.
        cause: PolicyError,
    },

    /// A policy was given for a master that was started with no quotas.
    #[error("the master has no quotas; start it with those of the policy in `Config::quotas`")]
    MasterWithoutQuotas,
}

/// What is wrong with a [policy of quotas](super::QuotaPolicy).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PolicyError {
    /// Its file cannot be read or replaced.
    #[error(transparent)]
    File(#[from] io::Error),

    /// etcd's address is wrong, or etcd fails.
    #[error(transparent)]
    Etcd(#[from] metadata::Error),

    /// Its text has a mistake.
    #[error("{}{reason}", line.map(|it| format!("line {it}: ")).unwrap_or_default())]
    #[non_exhaustive]
    Invalid {
        /// Counted from 1, if one line is at fault.
        line: Option<usize>,
        /// The mistake.
        reason: String,
    },
}

impl PolicyError {
    pub(super) fn invalid(line: impl Into<Option<usize>>, reason: impl Into<String>) -> Self {
        let (line, reason) = (line.into(), reason.into());
        Self::Invalid { line, reason }
    }
}
