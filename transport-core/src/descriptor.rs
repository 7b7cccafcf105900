use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize};

use crate::{Access, Identity, Incarnation, PriorityMatrix, Protocol, Region};

/// What a node tells its peers: how to reach it, and the memory that it offers.
///
/// As JSON this is Mooncake's segment descriptor, with additions that Mooncake ignores.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SegmentDescriptor {
    /// The memory on offer, in the order in which its regions were made.
    #[serde(deserialize_with = "null_as_default")]
    pub buffers: Vec<BufferDescriptor>,
    /// The node's RDMA devices.
    #[serde(
        deserialize_with = "null_as_default",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub devices: Vec<DeviceDescriptor>,
    /// This incarnation of the node. Only kvferry nodes have one, so it also announces our
    /// additions to the wire protocols.
    #[serde(
        rename = "kvferry_incarnation",
        skip_serializing_if = "Option::is_none"
    )]
    pub incarnation: Option<Incarnation>,
    /// The name by which peers open the node.
    pub name: String,
    /// Which of the devices suit which memory.
    #[serde(
        deserialize_with = "null_as_default",
        skip_serializing_if = "PriorityMatrix::is_empty"
    )]
    pub priority_matrix: PriorityMatrix,
    protocol: Protocols,
    /// If not empty, stands for `name` in NIC paths.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub rdma_server_name: String,
    /// The regions that peers on the node's host can map, if it has the same-host transport.
    #[serde(rename = "kvferry_shared", skip_serializing_if = "Option::is_none")]
    pub shared: Option<Vec<Range<u64>>>,
    /// The host of the TCP data port. If empty, it is the host of the peer port.
    pub tcp_data_host: String,
    /// The TCP data port, or 0 if there is none.
    pub tcp_data_port: u16,
    /// The newest version of TCP frames that the node serves. 0 stands for 1.
    pub tcp_proto_version: u32,
}

impl SegmentDescriptor {
    /// The descriptor of a node that has no transport yet. See
    /// [`Transport::describe`](crate::Transport::describe).
    pub fn new(identity: &Identity) -> Self {
        Self {
            name: identity.name.clone(),
            incarnation: Some(identity.incarnation),
            ..Self::default()
        }
    }

    /// The name by which peers open the node.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the node serves `protocol`.
    pub fn offers(&self, protocol: Protocol) -> bool {
        match protocol {
            Protocol::Local => self.shared.is_some(),
            Protocol::Tcp => self.tcp_data_port != 0,
            Protocol::Rdma => self.protocol.contains("rdma") && !self.devices.is_empty(),
        }
    }

    /// Names `protocol` as the one for Mooncake peers to use. They take one only, so RDMA wins.
    pub fn announce(&mut self, protocol: Protocol) {
        if !self.protocol.contains("rdma") {
            self.protocol = Protocols::One(protocol.as_str().to_owned());
        }
    }
}

/// A range of a node's memory that peers may reach.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct BufferDescriptor {
    /// The first address of the range.
    pub addr: u64,
    /// Whether this is a later chunk of the region in the entry before, so that a request may
    /// cross from one to the other.
    #[serde(
        rename = "kvferry_continues",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub continues: bool,
    /// Whether writes are refused.
    #[serde(
        rename = "kvferry_read_only",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub read_only: bool,
    /// The length in bytes.
    pub length: u64,
    /// Of no use to peers, but Mooncake requires as many as `rkey` has.
    #[serde(
        deserialize_with = "null_as_default",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub lkey: Vec<u32>,
    /// The memory's location, a key of the priority matrix.
    pub name: String,
    /// The remote key of the range on each of the node's devices, in their order.
    #[serde(
        deserialize_with = "null_as_default",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub rkey: Vec<u32>,
}

impl BufferDescriptor {
    /// The whole of `region`, without keys, or `None` if peers have no access to it.
    pub fn of(region: &Region) -> Option<Self> {
        (region.access() != Access::Local).then(|| Self {
            addr: region.addr(),
            length: region.len() as u64,
            name: region.location().to_string(),
            read_only: region.access() == Access::ReadOnly,
            ..Self::default()
        })
    }
}

/// One RDMA device of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeviceDescriptor {
    /// The port's GID: 16 two-digit hex bytes joined by `:`.
    pub gid: String,
    /// The port's LID, 0 on RoCE.
    pub lid: u16,
    /// The device's name, such as `mlx5_0`.
    pub name: String,
}

impl DeviceDescriptor {
    /// The device `name`, whose port has these addresses.
    pub fn new(name: String, gid: String, lid: u16) -> Self {
        Self { gid, lid, name }
    }
}

/// Some builds of Mooncake publish a list, which its release cannot read. We only read that form.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
enum Protocols {
    One(String),
    Many(Vec<String>),
}

impl Protocols {
    fn contains(&self, protocol: &str) -> bool {
        match self {
            Self::One(name) => name == protocol,
            Self::Many(names) => names.iter().any(|name| name == protocol),
        }
    }
}

impl Default for Protocols {
    fn default() -> Self {
        Self::One(String::new())
    }
}

/// Mooncake's JSON library writes `null` for a list or an object that was never added to.
fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_with_both_transports_announces_rdma_and_offers_both() {
        let mut descriptor = SegmentDescriptor::new(&Identity::new("node"));
        descriptor
            .devices
            .push(DeviceDescriptor::new("nic".into(), "00".into(), 0));
        descriptor.announce(Protocol::Rdma);
        descriptor.tcp_data_port = 9;
        descriptor.announce(Protocol::Tcp);

        let json = serde_json::to_value(&descriptor).unwrap();
        assert_eq!(json["protocol"], "rdma");
        assert_eq!(SegmentDescriptor::deserialize(json).unwrap(), descriptor);
        assert!(descriptor.offers(Protocol::Rdma) && descriptor.offers(Protocol::Tcp));
    }

    #[test]
    fn lists_of_protocols_nulls_and_unknown_fields_are_read() {
        let descriptor = SegmentDescriptor::deserialize(json!({
            "protocol": ["cxl", "rdma"],
            "buffers": [{"addr": u64::MAX - 1, "length": 1, "rkey": null, "shm_name": "x"}],
            "devices": [{"name": "nic"}],
            "priority_matrix": null,
            "timestamp": "noon",
        }))
        .unwrap();
        assert!(descriptor.offers(Protocol::Rdma) && !descriptor.offers(Protocol::Tcp));
        assert_eq!(descriptor.buffers[0].addr, u64::MAX - 1);
        assert_eq!(descriptor.incarnation, None);
    }
}
