use std::{fmt::Display, io, time::Duration};

use te_net::auth::Secret;
use tokio::net::TcpStream;
use transport_core::{Error, Incarnation, LinkToken, PeerAddress, Protocol, Remote, Result};

use crate::{
    greeting::{Answer, ConnectionId, Greeting, PURPOSE},
    socket,
    wire::Version,
};

/// Makes the connections of one link, and words its errors.
#[derive(Debug)]
pub(super) struct Dialer {
    peer: String,
    address: PeerAddress,
    pub(super) version: Version,
    /// `None` for Mooncake, which takes no greeting.
    incarnation: Option<Incarnation>,
    token: Option<LinkToken>,
    secret: Option<Secret>,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) stream: TcpStream,
    /// `None` if the peer cannot fence.
    pub(super) id: Option<ConnectionId>,
}

impl Dialer {
    pub(super) fn new(remote: &Remote, secret: Option<Secret>) -> Result<Self> {
        let descriptor = &remote.descriptor;
        let peer = descriptor.name.clone();
        if !descriptor.offers(Protocol::Tcp) || descriptor.tcp_data_host.is_empty() {
            return Err(Error::Unsupported {
                protocol: Protocol::Tcp,
                reason: format!("{peer} publishes no TCP data port"),
            });
        }
        if remote.token.is_some() && descriptor.incarnation.is_none() {
            return Err(Error::Invalid(format!(
                "{peer} is not a kvferry node and cannot fence; open it without a token"
            )));
        }
        Ok(Self {
            peer,
            address: PeerAddress::new(&descriptor.tcp_data_host, descriptor.tcp_data_port),
            version: match descriptor.tcp_proto_version {
                0 | 1 => Version::V1,
                _ => Version::V2,
            },
            incarnation: descriptor.incarnation,
            token: remote.token,
            secret,
        })
    }

    pub(super) fn is_kvferry(&self) -> bool {
        self.incarnation.is_some()
    }

    /// Connects. If the peer answers the greeting at all, nothing more can land from the
    /// connection that this one `replaces`.
    pub(super) async fn dial(
        &self,
        replaces: Option<ConnectionId>,
    ) -> io::Result<Result<Connection>> {
        let mut stream = te_net::connect((self.address.host(), self.address.port())).await?;
        socket::tune(&stream)?;
        match te_net::auth::introduce(&mut stream, self.secret.as_ref(), PURPOSE).await {
            Ok(()) => {}
            Err(te_net::Error::Io(error)) => return Err(error),
            Err(te_net::Error::Denied(denial)) => return Ok(Err(self.denied(denial))),
        }
        let Some(incarnation) = self.incarnation else {
            return Ok(Ok(Connection { stream, id: None }));
        };
        let greeting = Greeting {
            incarnation,
            token: self.token,
            replaces,
        };
        let peer = self.peer.clone();
        Ok(match greeting.exchange(&mut stream).await? {
            Answer::Welcome { connection } => Ok(Connection {
                stream,
                id: Some(connection),
            }),
            Answer::Stale => Err(Error::Stale { peer }),
            Answer::Fenced => Err(Error::Fenced { peer }),
            Answer::Denied { reason } => Err(Error::Denied { peer, reason }),
        })
    }

    fn denied(&self, denial: te_net::Denial) -> Error {
        Error::Denied {
            peer: self.peer.clone(),
            reason: denial.to_string(),
        }
    }

    pub(super) fn unreachable(&self, cause: impl Display) -> Error {
        Error::Unreachable {
            peer: self.peer.clone(),
            reason: format!("TCP data port {}: {cause}", self.address),
        }
    }

    pub(super) fn timed_out(&self, after: Duration) -> Error {
        let peer = self.peer.clone();
        Error::TimedOut { peer, after }
    }

    pub(super) fn misbehaved(&self, reason: &str) -> Error {
        Error::PeerMisbehaved {
            peer: self.peer.clone(),
            reason: reason.to_owned(),
        }
    }
}
