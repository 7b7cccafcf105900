//! The host's RDMA devices and their ports.

use std::{collections::BTreeSet, fmt};

use serde::Serialize;
use transfer_engine::EngineConfig;
use transport_core::{Error, Topology};

use super::findings::Findings;

/// What RoCE makes of Ethernet frames of 9,000 bytes.
const FULL_MTU: u32 = 4096;

#[derive(Debug, Serialize)]
pub(super) struct Devices {
    /// Whether this build has the cargo feature.
    built_in: bool,
    ports: Vec<Port>,
}

#[derive(Debug, Serialize)]
struct Port {
    device: String,
    port: u8,
    selected: bool,
    outage: Option<String>,
    mtu: Option<u32>,
    lid: Option<u16>,
    numa_node: Option<u32>,
    gids: Vec<Gid>,
}

#[derive(Debug, Serialize)]
struct Gid {
    index: u8,
    address: String,
    kind: &'static str,
    interface: Option<String>,
    chosen: bool,
    routable: bool,
}

impl Devices {
    pub(super) fn examine(config: &EngineConfig, findings: &mut Findings) -> Self {
        let topology = Topology::discover();
        let mut devices = Self {
            built_in: cfg!(feature = "rdma"),
            ports: Vec::new(),
        };
        match survey(config, &topology) {
            Ok(ports) if ports.is_empty() => devices.explain_absence(&topology.nics(), findings),
            Ok(ports) => {
                devices.ports = ports;
                devices.judge(findings);
            }
            Err(error @ Error::Io { .. }) => advise_installing(&error, &topology.nics(), findings),
            Err(error) => findings.problem(
                error,
                "Name only devices that ibv_devices lists, in --device_name, MC_TE_FILTERS or the matrix.",
            ),
        }
        devices
    }

    /// The devices that a node would open.
    pub(super) fn selected(&self) -> Vec<String> {
        let ports = self.ports.iter().filter(|port| port.selected);
        ports.map(|port| port.device.clone()).collect()
    }

    fn explain_absence(&self, in_kernel: &[String], findings: &mut Findings) {
        const REBUILD: &str = "For RDMA, build kvferry with its default features.";
        let names = in_kernel.join(", ");
        match (self.built_in, in_kernel.is_empty()) {
            (false, true) => findings.note("this build has no RDMA, so transfers use TCP", REBUILD),
            (false, false) => findings.warning(
                format!("this build has no RDMA, so transfers use TCP and not {names}"),
                REBUILD,
            ),
            (true, true) => findings.note(
                "this host has no RDMA device, so transfers use TCP",
                "If it should have one, load the NIC's driver and check `rdma link`.",
            ),
            (true, false) => findings.warning(
                format!("the kernel has {names}, but libibverbs finds no device"),
                "Install ibverbs-providers and load ib_uverbs. Give a container /dev/infiniband.",
            ),
        }
    }

    fn judge(&self, findings: &mut Findings) {
        let selected = || self.ports.iter().filter(|port| port.selected);
        for port in selected() {
            port.judge(findings);
        }
        let mtus: BTreeSet<_> = selected().filter_map(|port| port.mtu).collect();
        match Vec::from_iter(mtus)[..] {
            [least, .., most] => findings.warning(
                format!("the ports have unequal MTUs, from {least} to {most}"),
                "Make them equal, or for Mooncake peers set MC_MTU to the lowest on every node.",
            ),
            [mtu] if mtu < FULL_MTU => findings.note(
                format!("the MTU is {mtu}, and {FULL_MTU} is faster"),
                "If the switches carry jumbo frames, `ip link set INTERFACE mtu 9000` on every node.",
            ),
            _ => {}
        }
    }
}

fn advise_installing(error: &Error, in_kernel: &[String], findings: &mut Findings) {
    const INSTALL: &str = "For RDMA, install libibverbs1 and ibverbs-providers (Debian, Ubuntu) \
                           or libibverbs (Red Hat).";
    let what = format!("{error}; there is no RDMA, so transfers use TCP");
    match in_kernel {
        [] => findings.note(what, INSTALL),
        nics => findings.warning(format!("{what} and not {}", nics.join(", ")), INSTALL),
    }
}

#[cfg(feature = "rdma")]
fn survey(config: &EngineConfig, topology: &Topology) -> Result<Vec<Port>, Error> {
    let gid = |gid: transfer_engine::GidStatus| Gid {
        index: gid.index,
        address: gid.address,
        kind: gid.kind,
        interface: gid.interface,
        chosen: gid.is_chosen,
        routable: gid.is_routable,
    };
    let port = |port: transfer_engine::PortStatus| Port {
        numa_node: topology.node_of_nic(&port.nic),
        device: port.nic,
        port: port.number,
        selected: port.is_selected,
        outage: port.outage,
        mtu: port.mtu,
        lid: port.lid,
        gids: port.gids.into_iter().map(gid).collect(),
    };
    Ok(config.rdma.survey()?.into_iter().map(port).collect())
}

#[cfg(not(feature = "rdma"))]
fn survey(_: &EngineConfig, _: &Topology) -> Result<Vec<Port>, Error> {
    Ok(Vec::new())
}

impl Port {
    fn judge(&self, findings: &mut Findings) {
        let device = &self.device;
        if let Some(outage) = &self.outage {
            let advice = match self.mtu {
                Some(_) => {
                    "Give its interface an address, and check MC_GID_INDEX and NCCL_IB_GID_INDEX."
                }
                None => {
                    "Check its cable, `rdma link` and MC_IB_PORT, or leave it out with --device_name."
                }
            };
            findings.warning(format!("{device} cannot be used: {outage}"), advice);
        }
        if let Some(gid) = self.gids.iter().find(|gid| gid.chosen && !gid.routable) {
            findings.warning(
                format!(
                    "{device} goes by {} ({}), which may not cross a router",
                    gid.address, gid.kind
                ),
                "Give its interface an IP address, or choose a RoCE v2 entry with MC_GID_INDEX.",
            );
        }
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.built_in, self.ports.is_empty()) {
            (false, _) => writeln!(f, "RDMA: not in this build"),
            (true, true) => writeln!(f, "RDMA: no device"),
            (true, false) => {
                writeln!(f, "RDMA")?;
                self.ports.iter().try_for_each(|port| port.fmt(f))
            }
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = [
            Some(self.outage.as_deref().unwrap_or("active").to_owned()),
            self.mtu.map(|mtu| format!("MTU {mtu}")),
            self.lid.map(|lid| format!("LID {lid}")),
            self.numa_node.map(|node| format!("NUMA node {node}")),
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
            writeln!(f, "{}", if gid.chosen { " (chosen)" } else { "" })?;
        }
        Ok(())
    }
}
