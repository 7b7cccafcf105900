use std::{fmt::Display, io};

use transport_core::{Error, Protocol};

/// What this transport cannot do, and another may.
pub(crate) fn unsupported(reason: impl Display) -> Error {
    Error::Unsupported {
        protocol: Protocol::Local,
        reason: reason.to_string(),
    }
}

pub(crate) fn cannot_open(cause: io::Error) -> Error {
    Error::io("open a channel", cause)
}
