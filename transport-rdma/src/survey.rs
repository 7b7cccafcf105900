//! A look at the host's ports that starts no transport.

use std::io;

use transport_core::{Error, Result, Topology};

use crate::{
    RdmaConfig,
    device::{
        Device,
        verbs::{self, VerbsDevice},
    },
    gid::{self, GidEntry, GidStatus},
    pkey::Pkey,
    transport::{present, select},
};

/// One port of an RDMA device of this host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortStatus {
    /// The device's name.
    pub nic: String,
    /// The port's number on the device, from 1.
    pub number: u8,
    /// Whether the settings name this port. A node uses one port of each device.
    pub is_selected: bool,
    /// Why the port cannot be used, if it cannot.
    pub outage: Option<String>,
    /// The MTU in bytes, while the port is active.
    pub mtu: Option<u32>,
    /// The LID, on InfiniBand.
    pub lid: Option<u16>,
    /// The GID table, while the port is active.
    pub gids: Vec<GidStatus>,
    /// The partition that connections will be in, while the port is active.
    pub pkey: Option<Pkey>,
}

impl RdmaConfig {
    /// Every port of the devices that these settings select: none on a host without devices. It
    /// blocks for some milliseconds for each.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if libibverbs cannot be loaded. [`Error::Unsupported`] if the devices cannot
    /// be listed, or a named one is not among them.
    pub fn survey(&self) -> Result<Vec<PortStatus>> {
        verbs::load().map_err(|error| Error::io("load libibverbs", error))?;
        let present = present()?;
        if present.is_empty() {
            return Ok(Vec::new());
        }
        let mut ports = Vec::new();
        for nic in select(present, self)? {
            // The selected port is listed in any case, to say why it cannot be used.
            let count = VerbsDevice::open(&nic, self).map_or(0, |device| device.port_count());
            for number in (1..=count).chain((self.port > count).then_some(self.port)) {
                let mut status = PortStatus {
                    nic: nic.clone(),
                    number,
                    is_selected: number == self.port,
                    ..PortStatus::default()
                };
                status.outage = self.inspect(&mut status).err().map(|why| why.to_string());
                ports.push(status);
            }
        }
        Ok(ports)
    }

    /// This host's topology, with the port of each device that these settings select.
    pub fn topology(&self) -> Topology {
        let mut topology = Topology::discover();
        for nic in topology.nics() {
            topology.read_port(&nic, self.port);
        }
        topology
    }

    /// Fills in `status` as far as the port allows.
    fn inspect(&self, status: &mut PortStatus) -> io::Result<()> {
        let config = Self {
            port: status.number,
            ..self.clone()
        };
        let device = VerbsDevice::open(&status.nic, &config)?;
        let port = device.port()?;
        let chosen = gid::choose(&port.gids, self, None).map(|entry| entry.index);
        let describe = |entry: &GidEntry| entry.status(chosen.as_ref().ok() == Some(&entry.index));
        let in_use = port.gids.iter().filter(|entry| entry.is_in_use());
        status.gids = in_use.map(describe).collect();
        (status.mtu, status.lid) = (Some(port.mtu), Some(port.lid).filter(|&lid| lid != 0));
        status.pkey = Some(Pkey::choose(&device, self)?);
        chosen.map(drop)
    }
}
