//! NICs' ports, and which of them are fit to carry a host's data.

use std::fmt;

/// What sysfs says of one port of an RDMA device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NicPort {
    /// The kind of network that it is on.
    pub link_layer: LinkLayer,
    /// Whether it can carry data.
    pub is_active: bool,
    /// Its speed in megabits a second. A port that is not active reports a placeholder.
    pub mbps: u32,
    /// What the device's PCIe link carries in megabits a second, if that is known.
    pub pcie_mbps: Option<u32>,
}

/// A kind of network. Ports of different kinds cannot reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Ethernet, for RoCE.
    Ethernet,
    /// InfiniBand.
    InfiniBand,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl NicPort {
    /// The slowest port of the host's main network: of the sets of active ports with one link
    /// layer, the one that carries most when all its ports get equal shares.
    ///
    /// So a few management or storage ports are left out, and one port that is faster than the
    /// rest does not get all the work. Ties go to the faster ports, and then to InfiniBand.
    pub(super) fn standard(ports: &[Self]) -> Option<Self> {
        let active = ports.iter().filter(|port| port.is_active).copied();
        active.max_by_key(|&least| {
            let members = ports.iter().filter(|port| port.meets(least)).count();
            let total = members as u64 * u64::from(least.mbps);
            (total, least.mbps, least.link_layer)
        })
    }

    pub(super) fn meets(&self, standard: Self) -> bool {
        self.is_active && self.link_layer == standard.link_layer && self.mbps >= standard.mbps
    }
}
