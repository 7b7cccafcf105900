//! What kvferry adds to Mooncake's protocol: one exchange at the start of a connection.
//!
//! The initiator sends [`Header::GREETING`] and a [`Greeting`], and waits for the [`Answer`]. Both
//! are JSON behind a little-endian `u16` length. With a cluster secret, its handshake comes first.

use std::io;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use transport_core::{Incarnation, LinkToken};

use crate::wire::Header;

/// What proofs of the cluster secret are for on this port.
pub(crate) const PURPOSE: &str = "tcp data";

/// A connection's number at its target.
pub(crate) type ConnectionId = u64;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Greeting {
    /// The incarnation of the target that the initiator means.
    pub(crate) incarnation: Incarnation,
    pub(crate) token: Option<LinkToken>,
    /// An earlier connection, which the target fences before it answers.
    pub(crate) replaces: Option<ConnectionId>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "answer", rename_all = "snake_case")]
pub(crate) enum Answer {
    Welcome { connection: ConnectionId },
    Stale,
    Fenced,
    Denied { reason: String },
}

impl Greeting {
    pub(crate) async fn exchange(&self, stream: &mut TcpStream) -> io::Result<Answer> {
        send(stream, &Header::GREETING.encode(), self).await?;
        receive(stream).await
    }

    /// Reads what follows the header.
    pub(crate) async fn receive(stream: &mut TcpStream) -> io::Result<Self> {
        receive(stream).await
    }
}

impl Answer {
    pub(crate) async fn send(&self, stream: &mut TcpStream) -> io::Result<()> {
        send(stream, &[], self).await
    }
}

async fn send(stream: &mut TcpStream, prefix: &[u8], message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let len = u16::try_from(json.len()).map_err(io::Error::other)?;
    stream
        .write_all(&[prefix, &len.to_le_bytes(), &json].concat())
        .await
}

pub(crate) async fn receive<T: DeserializeOwned>(stream: &mut TcpStream) -> io::Result<T> {
    let mut json = vec![0; stream.read_u16_le().await?.into()];
    stream.read_exact(&mut json).await?;
    Ok(serde_json::from_slice(&json)?)
}
