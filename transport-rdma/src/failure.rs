use std::fmt;

/// Why a path does not work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub kind: FailureKind,
    detail: String,
}

/// As much of a failure as a metric's label can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    /// No connection could be made.
    Handshake,
    /// The peer's NIC did not answer, whether or not ours reported it.
    NoAnswer,
    /// Our NIC reported something else.
    NicError,
    PortDown,
    Injected,
}

impl FailureKind {
    pub(crate) fn because(self, detail: impl fmt::Display) -> Failure {
        Failure {
            kind: self,
            detail: detail.to_string(),
        }
    }

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Handshake => "handshake",
            Self::NoAnswer => "no_answer",
            Self::NicError => "nic_error",
            Self::PortDown => "port_down",
            Self::Injected => "injected",
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}
