//! One port of an RDMA device: what a node would use of it, and what will be slow.

use std::fmt;

use bytesize::ByteSize;
use serde::Serialize;
use transfer_engine::EngineConfig;
use transport_core::{Error, Topology};

use super::findings::Findings;

#[derive(Debug, Default, Serialize)]
pub(super) struct Port {
    pub(super) device: String,
    port: u8,
    pub(super) selected: bool,
    outage: Option<String>,
    link_layer: Option<String>,
    gbps: Option<f64>,
    pcie_gbps: Option<f64>,
    /// Whether it is among the main NICs, which alone are preferred. With a given matrix all are.
    main: bool,
    pub(super) mtu: Option<u32>,
    lid: Option<u16>,
    pkey: Option<Pkey>,
    numa_node: Option<u32>,
    /// The pages in which it would map lent memory.
    pub(super) page_bytes: Option<usize>,
    gids: Vec<Gid>,
}

#[derive(Debug, Serialize)]
struct Pkey {
    index: u16,
    value: u16,
    full_member: bool,
}

#[derive(Debug, Default, Serialize)]
struct Gid {
    index: u8,
    address: String,
    kind: &'static str,
    interface: Option<String>,
    chosen: bool,
    routable: bool,
    foreign: bool,
}

impl Port {
    #[cfg(feature = "rdma")]
    pub(super) fn survey(config: &EngineConfig, topology: &Topology) -> Result<Vec<Self>, Error> {
        let ports = config.rdma.survey()?;
        let selected = ports.iter().filter(|port| port.is_selected);
        let main = topology.main_nics(&Vec::from_iter(selected.map(|port| port.nic.clone())));
        let is_main = |nic: &String| config.rdma.priority_matrix.is_some() || main.contains(nic);
        let gbps = |mbps| f64::from(mbps) / 1000.0;
        let gid = |gid: transfer_engine::GidStatus| Gid {
            index: gid.index,
            address: gid.address,
            kind: gid.kind,
            interface: gid.interface,
            chosen: gid.is_chosen,
            routable: gid.is_routable,
            foreign: gid.is_foreign,
        };
        let pkey = |pkey: transfer_engine::Pkey| Pkey {
            index: pkey.index,
            value: pkey.value,
            full_member: pkey.is_full_member(),
        };
        let port = |port: transfer_engine::PortStatus| {
            let link = topology.port_of_nic(&port.nic).filter(|_| port.is_selected);
            Self {
                link_layer: link.map(|link| link.link_layer.to_string()),
                gbps: link.filter(|it| it.is_active).map(|link| gbps(link.mbps)),
                pcie_gbps: link.and_then(|link| link.pcie_mbps).map(gbps),
                main: port.is_selected && is_main(&port.nic),
                numa_node: topology.node_of_nic(&port.nic),
                device: port.nic,
                port: port.number,
                selected: port.is_selected,
                outage: port.outage,
                mtu: port.mtu,
                lid: port.lid,
                pkey: port.pkey.map(pkey),
                page_bytes: None,
                gids: port.gids.into_iter().map(gid).collect(),
            }
        };
        Ok(ports.into_iter().map(port).collect())
    }

    #[cfg(not(feature = "rdma"))]
    pub(super) fn survey(_: &EngineConfig, _: &Topology) -> Result<Vec<Self>, Error> {
        Ok(Vec::new())
    }

    /// `numa_nodes` is how many the host has.
    pub(super) fn judge(&self, numa_nodes: usize, findings: &mut Findings) {
        let Some(outage) = &self.outage else {
            self.judge_addresses(findings);
            return self.judge_speed(numa_nodes, findings);
        };
        let advice = match (self.mtu, &self.pkey) {
            (None, _) => {
                "Check its cable, `rdma link` and MC_IB_PORT, or leave it out with --device_name."
            }
            (Some(_), None) => "Check MC_PKEY_INDEX, and the subnet manager's partitions.",
            (Some(_), Some(_)) => {
                "Give its interface an address, and check MC_GID_INDEX and NCCL_IB_GID_INDEX."
            }
        };
        findings.warning(format!("{} cannot be used: {outage}", self.device), advice);
    }

    fn judge_addresses(&self, findings: &mut Findings) {
        let device = &self.device;
        match self.gids.iter().find(|gid| gid.chosen) {
            Some(gid @ Gid { address, .. }) if !gid.routable => findings.warning(
                format!("{device} goes by {address} ({}), which may not cross a router", gid.kind),
                "Give its interface an IP address, or choose a RoCE v2 entry with MC_GID_INDEX.",
            ),
            Some(gid @ Gid { address, .. }) if gid.foreign => findings.warning(
                format!("{device} goes by {address}, an address of another network namespace"),
                "Give the container an interface on that port, and unset MC_GID_INDEX and NCCL_IB_GID_INDEX.",
            ),
            _ => {}
        }
        match &self.pkey {
            Some(pkey) if !pkey.full_member => findings.warning(
                format!("{device} is a limited member of its partition, and reaches only full ones"),
                "Choose a P_Key of 0x8001 or above with MC_PKEY_INDEX, or have the subnet manager give one.",
            ),
            Some(Pkey { index: index @ 1.., .. }) => findings.note(
                format!("{device} uses the P_Key at index {index}, and Mooncake's default is 0"),
                "If there are Mooncake nodes, give them the same partition with MC_PKEY_INDEX.",
            ),
            _ => {}
        }
    }

    fn judge_speed(&self, numa_nodes: usize, findings: &mut Findings) {
        let device = &self.device;
        if let (false, Some(layer), Some(gbps)) = (self.main, &self.link_layer, self.gbps) {
            findings.warning(
                format!("{device} ({layer}, {gbps} Gb/s) is slower than the main NICs or on another network, so no memory prefers it"),
                "If it should be one of them, check its cable. Otherwise leave it out with --device_name.",
            );
        }
        if let Some((gbps, pcie)) = self.gbps.zip(self.pcie_gbps).filter(|(it, bus)| bus < it) {
            findings.warning(
                format!("{device} runs at {gbps} Gb/s, but its PCIe link carries under {pcie}"),
                "Compare LnkSta with LnkCap in `lspci -vv`, and reseat the card or move it to a faster slot.",
            );
        }
        if self.numa_node.is_none() && numa_nodes > 1 {
            findings.warning(
                format!("the NUMA node of {device} is unknown, so its traffic may cross sockets"),
                "Have the firmware or the hypervisor report it, or give --nic_priority_matrix.",
            );
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pkey = |it: &Pkey| format!("P_Key {:#06x} at index {}", it.value, it.index);
        let facts = [
            Some(self.outage.as_deref().unwrap_or("active").to_owned()),
            self.link_layer.clone(),
            self.gbps.map(|gbps| format!("{gbps} Gb/s")),
            self.mtu.map(|mtu| format!("MTU {mtu}")),
            self.lid.map(|lid| format!("LID {lid}")),
            self.pkey.as_ref().map(pkey),
            self.numa_node.map(|node| format!("NUMA node {node}")),
            (self.page_bytes).map(|bytes| format!("pages of {}", ByteSize(bytes as u64))),
            (!self.selected).then(|| "not selected by MC_IB_PORT".to_owned()),
        ];
        let facts: Vec<_> = facts.into_iter().flatten().collect();
        writeln!(
            f,
            "  {} port {}: {}",
            self.device,
            self.port,
            facts.join(", ")
        )?;
        for gid in &self.gids {
            write!(f, "    GID {}: {}, {}", gid.index, gid.address, gid.kind)?;
            if let Some(interface) = &gid.interface {
                write!(f, " on {interface}")?;
            }
            if gid.foreign && gid.routable {
                write!(f, " of another network namespace")?;
            }
            writeln!(f, "{}", if gid.chosen { " (chosen)" } else { "" })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn healthy() -> Port {
        Port {
            device: "mlx5_0".into(),
            port: 1,
            selected: true,
            link_layer: Some("InfiniBand".into()),
            gbps: Some(400.0),
            pcie_gbps: Some(512.0),
            main: true,
            mtu: Some(4096),
            pkey: Some(Pkey {
                index: 0,
                value: 0x800b,
                full_member: true,
            }),
            numa_node: Some(1),
            page_bytes: Some(2 << 20),
            gids: vec![Gid {
                address: "fe80::1".into(),
                kind: "InfiniBand",
                chosen: true,
                routable: true,
                ..Gid::default()
            }],
            ..Port::default()
        }
    }

    fn findings(change: impl FnOnce(&mut Port)) -> String {
        let (mut port, mut findings) = (healthy(), Findings::default());
        change(&mut port);
        port.judge(2, &mut findings);
        findings.to_string()
    }

    #[test]
    fn a_healthy_port_shows_what_it_will_use() {
        let expected = "  mlx5_0 port 1: active, InfiniBand, 400 Gb/s, MTU 4096, P_Key 0x800b at \
                        index 0, NUMA node 1, pages of 2.0 MiB\n    GID 0: fe80::1, InfiniBand (chosen)\n";
        assert_eq!(healthy().to_string(), expected);
        assert_eq!(findings(|_| ()), "No findings\n");
    }

    #[test]
    fn what_will_be_slow_or_unreachable_is_named() {
        fn pkey(port: &mut Port) -> &mut Pkey {
            port.pkey.as_mut().unwrap()
        }
        for (found, expected) in [
            (findings(|it| it.main = false), "no memory prefers it"),
            (findings(|it| it.pcie_gbps = Some(128.0)), "under 128"),
            (findings(|it| it.numa_node = None), "may cross sockets"),
            (findings(|it| it.gids[0].foreign = true), "namespace"),
            (
                findings(|it| pkey(it).full_member = false),
                "limited member",
            ),
            (findings(|it| pkey(it).index = 1), "Mooncake's default"),
        ] {
            assert!(found.contains(expected), "{found}");
        }
    }
}
