use std::fmt;

/// The name of a [`Transport`](crate::Transport).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// Shared memory, between the processes of one host.
    Local,
    /// One-sided verbs on InfiniBand or RoCE.
    Rdma,
    /// Sockets.
    Tcp,
}

impl Protocol {
    /// The name in lower case, as settings, reports and metrics spell it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
