//! What is near what in a machine.

mod matrix;
mod port;
pub(crate) mod sysfs;

use std::{collections::BTreeMap, io, path::Path};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::sysfs::{PciSlot, Sysfs};
pub use self::{
    matrix::{MemoryLocation, PriorityMatrix},
    port::{LinkLayer, NicPort},
};

/// A machine's NUMA nodes, RDMA NICs and GPUs, and the PCI paths between them.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    sysfs: Sysfs,
    /// The CPUs of each NUMA node.
    nodes: BTreeMap<u32, Vec<usize>>,
    nics: BTreeMap<String, PciSlot>,
    ports: BTreeMap<String, NicPort>,
    gpus: BTreeMap<u32, PciSlot>,
}

impl Topology {
    /// Reads `/sys`. What cannot be read counts as equally far from everything.
    pub fn discover() -> Self {
        Self::from_sysfs("/sys")
    }

    /// Reads a sysfs tree at `root`.
    pub fn from_sysfs(root: impl AsRef<Path>) -> Self {
        let sysfs = Sysfs::new(root.as_ref());
        let mut topology = Self {
            nodes: sysfs.numa_nodes(),
            nics: sysfs.nics(),
            ports: BTreeMap::new(),
            gpus: (0..).zip(sysfs.gpus()).collect(),
            sysfs,
        };
        for nic in topology.nics() {
            topology.read_port(&nic, 1);
        }
        topology
    }

    /// Has `nic` judged by its port `number` as that is now. Until then it is judged by port 1.
    pub fn read_port(&mut self, nic: &str, number: u8) {
        match self.sysfs.port(nic, number) {
            Some(port) => self.ports.insert(nic.to_owned(), port),
            None => self.ports.remove(nic),
        };
    }

    /// The port that `nic` is judged by, if it is known.
    pub fn port_of_nic(&self, nic: &str) -> Option<NicPort> {
        self.ports.get(nic).copied()
    }

    /// Those of `nics` that are on the host's main network: active, of its link layer, and as fast
    /// as most of it. If none is known to be active, that is all of them.
    pub fn main_nics(&self, nics: &[String]) -> Vec<String> {
        let ports = nics.iter().filter_map(|nic| self.port_of_nic(nic));
        let standard = NicPort::standard(&ports.collect::<Vec<_>>());
        let is_main = |nic: &&String| {
            standard.is_none_or(|it| self.port_of_nic(nic).is_some_and(|port| port.meets(it)))
        };
        nics.iter().filter(is_main).cloned().collect()
    }

    /// Says that CUDA's device `ordinal` is at `pci_address`.
    ///
    /// Until then GPUs are numbered in bus order, which `CUDA_VISIBLE_DEVICES` can change.
    pub fn place_gpu(&mut self, ordinal: u32, pci_address: &str) {
        self.gpus
            .insert(ordinal, self.sysfs.pci_device(pci_address));
    }

    /// The NUMA nodes that have both memory and CPUs, in order.
    pub fn numa_nodes(&self) -> Vec<u32> {
        self.nodes.keys().copied().collect()
    }

    /// The RDMA devices that the kernel knows, in order. This process may not have access to all.
    pub fn nics(&self) -> Vec<String> {
        self.nics.keys().cloned().collect()
    }

    /// The numbers of the GPUs that are on the bus or were [placed](Self::place_gpu), in order.
    pub fn gpus(&self) -> Vec<u32> {
        self.gpus.keys().copied().collect()
    }

    /// Ranks `nics` for every NUMA node and GPU.
    ///
    /// Only [main](Self::main_nics) NICs are preferred. Of those, a node prefers its own. A GPU
    /// prefers the ones that are the fewest PCI hops away, among those of its own node if there are
    /// any. Where nothing is known, all are preferred.
    pub fn matrix(&self, nics: &[String]) -> PriorityMatrix {
        let (unknown, main) = (PciSlot::default(), self.main_nics(nics));
        let mut matrix = PriorityMatrix::default();
        let mut rank = |location: MemoryLocation, distance: &dyn Fn(&PciSlot) -> (bool, usize)| {
            let distance = |nic: &String| {
                let slot = self.nics.get(nic).unwrap_or(&unknown);
                (!main.contains(nic), distance(slot))
            };
            let least = nics.iter().map(distance).min();
            let (preferred, others) = nics
                .iter()
                .cloned()
                .partition(|nic| Some(distance(nic)) == least);
            matrix.insert(location.to_string(), preferred, others);
        };
        // Without an entry, memory of no particular node would prefer all.
        if main.len() < nics.len() {
            rank(MemoryLocation::Any, &|_| (false, 0));
        }
        // Peers expect an entry for node 0 even where the kernel knows no NUMA.
        for node in self
            .nodes
            .keys()
            .copied()
            .chain(self.nodes.is_empty().then_some(0))
        {
            rank(MemoryLocation::Cpu(node), &|nic| {
                (nic.node != Some(node), 0)
            });
        }
        for (&ordinal, gpu) in &self.gpus {
            rank(MemoryLocation::Cuda(ordinal), &|nic| {
                (nic.node != gpu.node, gpu.hops_to(nic))
            });
        }
        matrix
    }

    /// The NUMA node that `nic` is attached to, if that is known.
    pub fn node_of_nic(&self, nic: &str) -> Option<u32> {
        self.nics.get(nic)?.node
    }

    /// The NUMA node nearest to `location`, if that is known.
    pub fn node_of(&self, location: MemoryLocation) -> Option<u32> {
        match location {
            MemoryLocation::Any => None,
            MemoryLocation::Cpu(node) => Some(node),
            MemoryLocation::Cuda(ordinal) => self.gpus.get(&ordinal)?.node,
        }
    }

    /// Confines this thread to those of its CPUs that are on `node`, and returns whether it has any
    /// there. It never gains a CPU that the operator had kept from it.
    pub fn pin_thread(&self, node: u32) -> io::Result<bool> {
        let allowed = sched_getaffinity(None)?;
        let mut near = CpuSet::new();
        for &cpu in self.nodes.get(&node).into_iter().flatten() {
            if allowed.is_set(cpu) {
                near.set(cpu);
            }
        }
        if near.count() > 0 {
            sched_setaffinity(None, &near)?;
        }
        Ok(near.count() > 0)
    }
}
