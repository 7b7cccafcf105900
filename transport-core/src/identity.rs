use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    process,
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

/// Who a node is: its name, and which incarnation of that name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// The name by which peers open the node.
    pub name: String,
    /// This incarnation of the name.
    pub incarnation: Incarnation,
}

impl Identity {
    /// A new incarnation of `name`.
    pub fn new(name: impl Into<String>) -> Self {
        // `RandomState` is keyed by the system. The input tells forked children apart.
        let incarnation = RandomState::new().hash_one((process::id(), SystemTime::now()));
        Self {
            name: name.into(),
            incarnation: Incarnation(incarnation),
        }
    }
}

/// A random number that changes each time a node starts, by which peers notice a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Incarnation(u64);

impl From<u64> for Incarnation {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl From<Incarnation> for u64 {
    fn from(incarnation: Incarnation) -> Self {
        incarnation.0
    }
}

impl fmt::Display for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// A label on a link, by which its target can [`Fence`] it.
///
/// Tokens are ordered by epoch, then by serial. Whoever issues them should do so in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LinkToken {
    /// The issuer's term of office.
    pub epoch: u64,
    /// The token's number within the epoch.
    pub serial: u64,
}

/// The links to shut out of a node for good. Links with no token are never among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fence {
    /// Those opened under this token.
    Token(LinkToken),
    /// Those opened under any lesser token.
    Below(LinkToken),
}
