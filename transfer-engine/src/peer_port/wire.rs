//! A frame is a little-endian `u64` length, and then that many bytes: a [`Kind`] and JSON.

use std::io;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::Incarnation;

/// What proofs of the cluster secret are for on this port. They come before the request.
pub(super) const PURPOSE: &str = "peer port";

/// The longest request, which is Mooncake's limit too.
pub(super) const MAX_REQUEST_LEN: usize = 1 << 20;
/// The longest reply: a descriptor of about 200,000 regions on eight NICs.
pub(super) const MAX_REPLY_LEN: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Kind {
    Connection = 0,
    Metadata = 1,
    Notify = 2,
    Probe = 3,
    /// The reply to any request from a caller that is turned away: a [`Refusal`].
    Denied = 0x80,
    Note = 0x81,
}

impl Kind {
    const ALL: [Self; 6] = [
        Self::Connection,
        Self::Metadata,
        Self::Notify,
        Self::Probe,
        Self::Denied,
        Self::Note,
    ];
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Refusal {
    /// The field that Mooncake logs.
    pub(super) reply_msg: String,
}

/// A notify, and also its receipt, whose empty message is a refusal.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct NotifyMessage {
    /// In a notify, the incarnation that it is meant for. In a receipt, the one it reached.
    #[serde(
        rename = "kvferry_incarnation",
        skip_serializing_if = "Option::is_none"
    )]
    pub(super) incarnation: Option<Incarnation>,
    pub(super) name: String,
    pub(super) notify_msg: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ProbeReply {
    #[serde(rename = "kvferry_incarnation")]
    pub(super) incarnation: Option<Incarnation>,
    status: String,
}

impl ProbeReply {
    pub(super) fn of(incarnation: Incarnation) -> Self {
        Self {
            incarnation: Some(incarnation),
            status: "success".to_owned(),
        }
    }
}

pub(super) fn encode(kind: Kind, message: &impl Serialize) -> io::Result<Vec<u8>> {
    const PREFIX_LEN: usize = size_of::<u64>();
    let mut frame = vec![0; PREFIX_LEN];
    frame.push(kind as u8);
    serde_json::to_writer(&mut frame, message)?;
    let len = (frame.len() - PREFIX_LEN) as u64;
    frame[..PREFIX_LEN].copy_from_slice(&len.to_le_bytes());
    Ok(frame)
}

pub(super) async fn receive(
    stream: &mut (impl AsyncRead + Unpin),
    max_len: usize,
) -> io::Result<(Kind, Vec<u8>)> {
    let len = stream.read_u64_le().await?;
    if !(1..=max_len as u64).contains(&len) {
        return Err(invalid(format!(
            "a frame claims {len} bytes; the limit is {max_len}"
        )));
    }
    let byte = stream.read_u8().await?;
    let kind = Kind::ALL.into_iter().find(|&kind| kind as u8 == byte);
    let kind = kind.ok_or_else(|| invalid(format!("a frame has the unknown type {byte}")))?;

    // The vector grows with what comes, not with what was claimed.
    let mut json = Vec::new();
    match stream.take(len - 1).read_to_end(&mut json).await? as u64 == len - 1 {
        true => Ok((kind, json)),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

pub(super) fn invalid(reason: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}
