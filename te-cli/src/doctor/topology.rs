//! The host's NUMA nodes and GPUs, and the devices that each prefers.

use std::fmt;

use memory_cuda::Cuda;
use serde::Serialize;
use transfer_engine::{EngineConfig, MemoryLocation, PriorityMatrix};
use transport_core::Topology;

use super::findings::Findings;

#[derive(Debug, Serialize)]
pub(super) struct HostTopology {
    places: Vec<Locality>,
    /// Why CUDA cannot be used, if it cannot.
    no_gpu_reason: Option<String>,
}

/// Somewhere that memory can be.
#[derive(Debug, Serialize)]
struct Locality {
    location: String,
    numa_node: Option<u32>,
    pci_address: Option<&'static str>,
    preferred_devices: Vec<String>,
}

impl HostTopology {
    pub(super) fn examine(
        config: &EngineConfig,
        mut topology: Topology,
        nics: &[String],
        findings: &mut Findings,
    ) -> Self {
        let nodes = topology.numa_nodes().into_iter();
        let mut locations: Vec<_> = nodes.map(|it| (MemoryLocation::Cpu(it), None)).collect();
        let gpus = gpus();
        for (gpu, &address) in (0..).zip(gpus.iter().flatten()) {
            topology.place_gpu(gpu, address);
            locations.push((MemoryLocation::Cuda(gpu), Some(address)));
        }
        if let Err(error) = &gpus
            && !topology.gpus().is_empty()
        {
            findings.warning(
                format!("there is a GPU on the bus, but CUDA cannot use it: {error}"),
                "For GPU memory, install NVIDIA's driver, and start a container with --gpus.",
            );
        }

        let matrix = given_matrix(config).unwrap_or_else(|| topology.matrix(nics));
        let place = |(location, pci_address): (MemoryLocation, _)| {
            let name = location.to_string();
            let preferred = matrix.best(&name, nics).map(|at| nics[at].clone());
            Locality {
                numa_node: topology.node_of(location),
                pci_address,
                preferred_devices: preferred.collect(),
                location: name,
            }
        };
        let places: Vec<_> = locations.into_iter().map(place).collect();
        let far = places
            .iter()
            .filter(|place| place.is_far_from_its_devices(&topology));
        let far: Vec<_> = far.map(|place| place.location.as_str()).collect();
        if !far.is_empty() {
            findings.note(
                format!("the devices that serve {} are on another NUMA node", far.join(", ")),
                "Use a device on the same node if there is one, or else memory on the devices' node.",
            );
        }
        Self {
            places,
            no_gpu_reason: gpus.err().map(|error| error.to_string()),
        }
    }
}

impl Locality {
    fn is_far_from_its_devices(&self, topology: &Topology) -> bool {
        let is_far = |nic: &String| {
            let nodes = topology.node_of_nic(nic).zip(self.numa_node);
            nodes.is_some_and(|(theirs, ours)| theirs != ours)
        };
        !self.preferred_devices.is_empty() && self.preferred_devices.iter().all(is_far)
    }
}

/// The bus address of each GPU, in CUDA's order.
fn gpus() -> transport_core::Result<Vec<&'static str>> {
    let cuda = Cuda::load()?;
    (0..cuda.device_count())
        .map(|gpu| cuda.pci_address(gpu))
        .collect()
}

#[cfg(feature = "rdma")]
fn given_matrix(config: &EngineConfig) -> Option<PriorityMatrix> {
    config.rdma.priority_matrix.clone()
}

#[cfg(not(feature = "rdma"))]
fn given_matrix(_: &EngineConfig) -> Option<PriorityMatrix> {
    None
}

impl fmt::Display for HostTopology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Topology")?;
        for place in &self.places {
            match place.pci_address {
                Some(address) => write!(f, "  {}: GPU at {address}", place.location)?,
                None => write!(f, "  {}: host memory", place.location)?,
            }
            if let Some(node) = place.numa_node {
                write!(f, " on NUMA node {node}")?;
            }
            match &place.preferred_devices[..] {
                [] => writeln!(f)?,
                nics => writeln!(f, ", prefers {}", nics.join(", "))?,
            }
        }
        match &self.no_gpu_reason {
            Some(reason) => writeln!(f, "  no GPU: {reason}"),
            None => Ok(()),
        }
    }
}
