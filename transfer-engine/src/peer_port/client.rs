use std::{io, time::Duration};

use async_trait::async_trait;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use te_net::{Denial, auth::Secret};
use tokio::{io::AsyncWriteExt, time};
use transport_core::{Handshake, Result};

use super::wire::{
    self, Kind, MAX_REPLY_LEN, MAX_REQUEST_LEN, NotifyMessage, PURPOSE, ProbeReply, Refusal,
};
use crate::{Incarnation, PeerAddress, SegmentDescriptor, TransferError};

/// Calls one peer's port.
#[derive(Clone, Debug)]
pub(crate) struct Client {
    address: PeerAddress,
    timeout: Duration,
    secret: Option<Secret>,
}

/// What became of a notify.
#[derive(Debug)]
pub(crate) struct Receipt {
    pub(crate) is_accepted: bool,
    pub(crate) reached: Option<Incarnation>,
}

impl Client {
    pub(crate) fn new(address: PeerAddress, timeout: Duration, secret: Option<Secret>) -> Self {
        Self {
            address,
            timeout,
            secret,
        }
    }

    pub(crate) fn address(&self) -> &PeerAddress {
        &self.address
    }

    pub(crate) async fn descriptor(&self) -> Result<Option<SegmentDescriptor>> {
        self.call(Kind::Metadata, &json!({})).await
    }

    /// Returns the incarnation of the node that answered.
    pub(crate) async fn probe(&self) -> Result<Option<Incarnation>> {
        let reply: ProbeReply = self.call(Kind::Probe, &json!({})).await?;
        Ok(reply.incarnation)
    }

    pub(crate) async fn note(&self) -> Result<Option<String>> {
        self.call(Kind::Note, &json!({})).await
    }

    pub(crate) async fn notify(
        &self,
        incarnation: Option<Incarnation>,
        name: &str,
        message: &str,
    ) -> Result<Receipt> {
        let notify = NotifyMessage {
            incarnation,
            name: name.to_owned(),
            notify_msg: message.to_owned(),
        };
        let receipt: NotifyMessage = self.call(Kind::Notify, &notify).await?;
        Ok(Receipt {
            is_accepted: !receipt.notify_msg.is_empty(),
            reached: receipt.incarnation,
        })
    }

    async fn call<T: DeserializeOwned>(&self, kind: Kind, request: &impl Serialize) -> Result<T> {
        let frame = wire::encode(kind, request)
            .map_err(|cause| TransferError::io("encode a message", cause))?;
        if frame.len() > MAX_REQUEST_LEN {
            return Err(TransferError::Limit {
                what: "bytes in a message to a peer",
                limit: MAX_REQUEST_LEN,
            });
        }
        let peer = self.address.to_string();
        match time::timeout(self.timeout, self.exchange_frames(kind, &frame)).await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(te_net::Error::Denied(denial @ Denial::Foreign))) => {
                let reason = denial.to_string();
                Err(TransferError::PeerMisbehaved { peer, reason })
            }
            Ok(Err(te_net::Error::Denied(denial))) => {
                let reason = denial.to_string();
                Err(TransferError::Denied { peer, reason })
            }
            Ok(Err(te_net::Error::Io(error))) if error.kind() == io::ErrorKind::InvalidData => {
                let reason = format!("{error}; is this a node's peer port?");
                Err(TransferError::PeerMisbehaved { peer, reason })
            }
            Ok(Err(error)) => {
                let reason = format!("{error}; check that a node is listening there");
                Err(TransferError::Unreachable { peer, reason })
            }
            Err(_) => Err(TransferError::TimedOut {
                peer,
                after: self.timeout,
            }),
        }
    }

    /// Closes as soon as the reply is read: Mooncake serves nobody else until then.
    async fn exchange_frames<T: DeserializeOwned>(
        &self,
        kind: Kind,
        frame: &[u8],
    ) -> Result<T, te_net::Error> {
        let mut stream = te_net::connect((self.address.host(), self.address.port())).await?;
        te_net::auth::introduce(&mut stream, self.secret.as_ref(), PURPOSE).await?;
        stream.write_all(frame).await?;
        let (answered, json) = wire::receive(&mut stream, MAX_REPLY_LEN).await?;
        drop(stream);
        match answered {
            Kind::Denied => {
                let refusal: Refusal = serde_json::from_slice(&json).map_err(io::Error::from)?;
                Err(Denial::Told(refusal.reply_msg).into())
            }
            _ if answered == kind => Ok(serde_json::from_slice(&json).map_err(io::Error::from)?),
            _ => Err(wire::invalid(format!("it answered {kind:?} with {answered:?}")).into()),
        }
    }
}

#[async_trait]
impl Handshake for Client {
    async fn exchange(&self, message: Value) -> Result<Value> {
        self.call(Kind::Connection, &message).await
    }
}
