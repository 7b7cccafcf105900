use std::{fmt, str::FromStr};

use crate::{Protocol, TransferError};

const ALL: [Protocol; 3] = [Protocol::Local, Protocol::Rdma, Protocol::Tcp];

/// The transports that a node may use, best first.
///
/// As text, `rdma` and `tcp` mean that transport only, `rdma,tcp` falls back from the first to the
/// second, and `auto`, the default, allows all: `local,rdma,tcp`. Since `local` reaches only
/// this host, and not all memory there, another must follow it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Protocols(Option<Vec<Protocol>>);

impl Protocols {
    pub(crate) fn in_order(&self) -> &[Protocol] {
        self.0.as_deref().unwrap_or(&ALL)
    }

    pub(crate) fn validate(&self) -> Result<(), TransferError> {
        match self.in_order().last() {
            Some(Protocol::Local) => Err(TransferError::Invalid(
                "local reaches only this host, so another transport must follow it; \
                 write local,tcp or auto"
                    .to_owned(),
            )),
            _ => Ok(()),
        }
    }
}

impl From<Protocol> for Protocols {
    fn from(only: Protocol) -> Self {
        Self(Some(vec![only]))
    }
}

impl FromStr for Protocols {
    type Err = TransferError;

    fn from_str(text: &str) -> Result<Self, TransferError> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::default());
        }
        let mut listed = Vec::new();
        for word in text.split(',').map(str::trim) {
            let known = ALL
                .into_iter()
                .find(|protocol| word.eq_ignore_ascii_case(protocol.as_str()));
            let Some(protocol) = known.filter(|protocol| !listed.contains(protocol)) else {
                return Err(TransferError::Invalid(format!(
                    "{text:?} is not a protocol setting; use auto, rdma, tcp, \
                     or a list such as rdma,tcp or local,tcp"
                )));
            };
            listed.push(protocol);
        }
        let protocols = Self(Some(listed));
        protocols.validate()?;
        Ok(protocols)
    }
}

impl fmt::Display for Protocols {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(listed) = &self.0 else {
            return f.write_str("auto");
        };
        let names: Vec<_> = listed.iter().map(|protocol| protocol.as_str()).collect();
        f.write_str(&names.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_in_any_case_and_keep_their_order() {
        for (text, clean) in [
            ("AUTO", "auto"),
            ("Tcp", "tcp"),
            ("tcp, RDMA", "tcp,rdma"),
            ("Local,tcp", "local,tcp"),
        ] {
            assert_eq!(text.parse::<Protocols>().unwrap().to_string(), clean);
        }
        for text in ["", "nvlink", "tcp,tcp", "auto,tcp", "local", "tcp,local"] {
            assert!(text.parse::<Protocols>().is_err(), "{text}");
        }
    }
}
