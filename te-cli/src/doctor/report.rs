use std::fmt;

use serde::Serialize;

use super::{
    devices::Devices,
    findings::Findings,
    gpus::Gpus,
    memory::Memory,
    mooncake::MooncakeNames,
    peer::PeerCheck,
    services::{Master, Metadata},
    topology::HostTopology,
};

#[derive(Debug, Serialize)]
pub(super) struct Report {
    pub(super) rdma: Devices,
    pub(super) memory: Memory,
    pub(super) topology: HostTopology,
    pub(super) gpus: Gpus,
    pub(super) metadata: Option<Metadata>,
    pub(super) mooncake: Option<MooncakeNames>,
    /// Those that a node with these settings runs, best first.
    pub(super) transports: Vec<&'static str>,
    pub(super) master: Option<Master>,
    pub(super) peer: Option<PeerCheck>,
    pub(super) findings: Findings,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.rdma, self.memory, self.topology)?;
        write!(f, "{}", self.gpus)?;
        match &self.transports[..] {
            [] => writeln!(f, "Transports: none")?,
            transports => writeln!(f, "Transports: {}", transports.join(", "))?,
        }
        match &self.metadata {
            Some(metadata) => writeln!(f, "Metadata store: {metadata}")?,
            None => writeln!(f, "Metadata store: none (P2PHANDSHAKE)")?,
        }
        if let Some(names) = &self.mooncake {
            write!(f, "{names}")?;
        }
        if let Some(master) = &self.master {
            writeln!(f, "Master: {master}")?;
        }
        if let Some(peer) = &self.peer {
            write!(f, "{peer}")?;
        }
        write!(f, "\n{}", self.findings)
    }
}
