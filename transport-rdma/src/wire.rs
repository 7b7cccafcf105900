//! Mooncake's connection message, and what kvferry adds to it.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use transport_core::{Incarnation, LinkToken};

use crate::{config::MTUS, gid::Gid};

/// The most queue pairs on one path.
pub(crate) const MAX_QUEUE_PAIRS: usize = 16;
const MAX_PATH_BYTES: usize = 1024;
/// Queue pair and packet numbers have 24 bits.
const NUMBERS: u32 = 1 << 24;

/// A request or a reply. "Local" is always the sender.
///
/// A field of another type than Mooncake expects aborts its process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Message {
    /// Absent unless both nodes are kvferry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kvferry: Option<Extension>,
    pub local_gid: String,
    pub local_lid: u16,
    pub local_nic_path: String,
    pub payload: String,
    pub peer_nic_path: String,
    pub qp_num: Vec<u32>,
    /// `false` announces that a third message will follow, and `true` marks that message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_ack: Option<bool>,
    /// Any text is a refusal.
    pub reply_msg: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Extension {
    /// The target's incarnation: as the request expects it, and as the reply has it.
    pub incarnation: Option<Incarnation>,
    /// The initiator's random name for the connection.
    pub connection: u64,
    /// Asks the target to destroy the connection, instead of making it.
    pub release: bool,
    /// In a release: the key of the request that broke the connection. The reply repeats it if no
    /// region has that key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused_key: Option<u32>,
    /// The initiator can do without the connection. In a reply: it has to.
    pub extra: bool,
    pub token: Option<LinkToken>,
    /// In a reply: the token has been fenced.
    pub fenced: bool,
    pub psn: u32,
    pub mtu: u32,
}

/// What one end of a path tells the other.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct EndpointInfo {
    pub gid: Gid,
    pub lid: u16,
    pub queue_pairs: Vec<u32>,
    pub psn: u32,
    pub mtu: u32,
}

impl Message {
    pub(crate) fn decode(json: Value) -> Result<Self, String> {
        let message: Self = serde_json::from_value(json)
            .map_err(|error| format!("malformed handshake: {:.200}", error.to_string()))?;
        if message
            .local_nic_path
            .len()
            .max(message.peer_nic_path.len())
            > MAX_PATH_BYTES
        {
            return Err(format!("a NIC path is over {MAX_PATH_BYTES} bytes long"));
        }
        Ok(message)
    }

    pub(crate) fn encode(&self) -> Value {
        serde_json::to_value(self).expect("a message is plain data")
    }

    pub(crate) fn with_endpoint(self, info: EndpointInfo) -> Self {
        Self {
            kvferry: self.kvferry.map(|extension| Extension {
                psn: info.psn,
                mtu: info.mtu,
                ..extension
            }),
            local_gid: info.gid.to_string(),
            local_lid: info.lid,
            qp_num: info.queue_pairs,
            ..self
        }
    }

    pub(crate) fn endpoint(&self) -> Result<EndpointInfo, String> {
        let count = self.qp_num.len();
        if !(1..=MAX_QUEUE_PAIRS).contains(&count) {
            return Err(format!(
                "{count} queue pairs were offered, not 1 to {MAX_QUEUE_PAIRS}"
            ));
        }
        // Mooncake starts at packet 0, and leaves each end to use its own MTU.
        let (psn, mtu) = self.kvferry.map_or((0, 4096), |ours| (ours.psn, ours.mtu));
        if !MTUS.contains(&mtu) {
            return Err(format!("{mtu} is not an MTU"));
        }
        if let Some(number) = self.qp_num.iter().chain([&psn]).find(|&&n| n >= NUMBERS) {
            return Err(format!("{number} is not a queue pair or packet number"));
        }
        Ok(EndpointInfo {
            gid: self.local_gid.parse()?,
            lid: self.local_lid,
            queue_pairs: self.qp_num.clone(),
            psn,
            mtu,
        })
    }

    /// The first packet number for an end of the connection that this request asks for. A random
    /// one keeps a new queue pair from taking packets meant for an old one of the same number.
    pub(crate) fn choose_psn(&self) -> u32 {
        self.kvferry.map_or(0, |_| fastrand::u32(..NUMBERS))
    }
}

pub(crate) fn nic_path(server: &str, device: &str) -> String {
    format!("{server}@{device}")
}
