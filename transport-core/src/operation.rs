use std::fmt;

/// The direction of a [`Request`](crate::Request).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// From the peer's memory into the local buffer.
    Read,
    /// From the local buffer into the peer's memory.
    Write,
}

impl Operation {
    /// `read` or `write`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }

    /// The source and the destination, of the initiator's end `here` and the target's end `there`.
    pub fn ends<T>(self, here: T, there: T) -> (T, T) {
        match self {
            Self::Read => (there, here),
            Self::Write => (here, there),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// What peers may do with a registered [`Region`](crate::Region).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Nothing. The region serves only as the local side of this node's requests.
    Local,
    /// Read it.
    ReadOnly,
    /// Read and write it.
    ReadWrite,
}

impl Access {
    /// Whether a peer may perform `operation`.
    pub fn allows(self, operation: Operation) -> bool {
        match self {
            Self::Local => false,
            Self::ReadOnly => operation == Operation::Read,
            Self::ReadWrite => true,
        }
    }
}
