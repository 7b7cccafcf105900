//! The host's RDMA devices and their ports.

use std::{collections::BTreeSet, fmt};

use serde::Serialize;
use transfer_engine::EngineConfig;
use transport_core::{Error, Topology};

use super::{findings::Findings, port::Port};

/// What RoCE makes of Ethernet frames of 9,000 bytes.
const FULL_MTU: u32 = 4096;

#[derive(Debug, Serialize)]
pub(super) struct Devices {
    /// Whether this build has the cargo feature.
    built_in: bool,
    ports: Vec<Port>,
}

impl Devices {
    pub(super) fn examine(
        config: &EngineConfig,
        topology: &Topology,
        findings: &mut Findings,
    ) -> Self {
        let mut devices = Self {
            built_in: cfg!(feature = "rdma"),
            ports: Vec::new(),
        };
        match Port::survey(config, topology) {
            Ok(ports) if ports.is_empty() => devices.explain_absence(&topology.nics(), findings),
            Ok(ports) => {
                devices.ports = ports;
                devices.judge(topology, findings);
            }
            Err(error @ Error::Io { .. }) => advise_installing(&error, &topology.nics(), findings),
            Err(error) => findings.problem(
                error,
                "Name only devices that ibv_devices lists, in --device_name, MC_MS_FILTERS, MC_TE_FILTERS or the matrix.",
            ),
        }
        devices
    }

    /// The devices that a node would open.
    pub(super) fn selected(&self) -> Vec<String> {
        let ports = self.ports.iter().filter(|port| port.selected);
        ports.map(|port| port.device.clone()).collect()
    }

    /// Notes the pages in which the selected devices would map lent memory.
    pub(super) fn set_page_bytes(&mut self, bytes: Option<usize>) {
        let selected = self.ports.iter_mut().filter(|port| port.selected);
        selected.for_each(|port| port.page_bytes = bytes);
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

    fn judge(&self, topology: &Topology, findings: &mut Findings) {
        let selected = || self.ports.iter().filter(|port| port.selected);
        for port in selected() {
            port.judge(topology.numa_nodes().len(), findings);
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
