//! Which NICs suit which memory.

use std::{collections::BTreeMap, iter};

use parking_lot::{Mutex, RwLock};
use transport_core::{MemoryLocation, PriorityMatrix, Region, Topology};

use crate::nic_set::NicSet;

/// This node's preferences, for its NUMA nodes and wherever else it has registered memory.
#[derive(Debug)]
pub(crate) struct Preferences {
    nics: Vec<String>,
    given: Option<PriorityMatrix>,
    topology: Mutex<Topology>,
    preferred: RwLock<BTreeMap<MemoryLocation, NicSet>>,
}

impl Preferences {
    pub(crate) fn new(
        nics: Vec<String>,
        topology: Topology,
        given: Option<PriorityMatrix>,
    ) -> Self {
        // Peers expect an entry for node 0 even where the kernel knows no NUMA.
        let nodes = iter::once(0).chain(topology.numa_nodes());
        let preferences = Self {
            nics,
            given,
            topology: Mutex::new(topology),
            preferred: RwLock::default(),
        };
        nodes.for_each(|node| preferences.rank(MemoryLocation::Cpu(node), None));
        preferences
    }

    /// Ranks the NICs for the locations of `regions`. A new GPU is looked up in sysfs, which blocks.
    pub(crate) fn learn(&self, regions: &[Region]) {
        for region in regions {
            let pci_address = region.device().and_then(|device| device.pci_address());
            self.rank(region.location(), pci_address);
        }
    }

    /// Ranks afresh now that the port `number` of `nic` is up, which blocks.
    ///
    /// A port that goes down keeps its rank, and its paths pass the work on. Peers keep the matrix
    /// that they were last given, and would otherwise shun the port long after it is back.
    pub(crate) fn note_port_up(&self, nic: &str, number: u8) {
        let mut topology = self.topology.lock();
        topology.read_port(nic, number);
        for (&location, preferred) in self.preferred.write().iter_mut() {
            *preferred = self.best_for(location, &topology);
        }
    }

    /// Pages can be found on a node that is not ranked, such as one with no CPUs.
    pub(crate) fn preferred(&self, location: MemoryLocation) -> NicSet {
        let ranked = self.preferred.read();
        let preferred = (ranked.get(&location)).or_else(|| ranked.get(&MemoryLocation::Any));
        preferred.copied().unwrap_or(NicSet::ALL)
    }

    /// The NUMA nodes that have one of the NICs that they prefer, or may have for all that is known.
    pub(crate) fn nodes_with_nics(&self) -> Vec<u32> {
        let topology = self.topology.lock();
        let mut nodes = topology.numa_nodes();
        nodes.retain(|&node| {
            let preferred = self.preferred(MemoryLocation::Cpu(node));
            let is_near = |nic: &str| topology.node_of_nic(nic).is_none_or(|it| it == node);
            (self.nics.iter().enumerate()).any(|(at, nic)| preferred.contains(at) && is_near(nic))
        });
        nodes
    }

    /// The matrix for peers. Mooncake numbers the NICs that it finds there and indexes `devices`
    /// and the keys with those numbers, so each entry names exactly the NICs in use.
    pub(crate) fn matrix(&self) -> PriorityMatrix {
        let mut matrix = PriorityMatrix::default();
        for (&location, &preferred) in self.preferred.read().iter() {
            let named = |is_preferred| {
                let nics = self.nics.iter().enumerate();
                let nics = nics.filter(|&(index, _)| preferred.contains(index) == is_preferred);
                nics.map(|(_, name)| name.clone()).collect()
            };
            if (location, preferred) != (MemoryLocation::Any, NicSet::ALL) {
                matrix.insert(location.to_string(), named(true), named(false));
            }
        }
        matrix
    }

    fn rank(&self, location: MemoryLocation, pci_address: Option<&str>) {
        if self.preferred.read().contains_key(&location) {
            return;
        }
        let mut topology = self.topology.lock();
        if let (MemoryLocation::Cuda(ordinal), Some(address)) = (location, pci_address) {
            topology.place_gpu(ordinal, address);
        }
        let preferred = self.best_for(location, &topology);
        self.preferred.write().insert(location, preferred);
    }

    fn best_for(&self, location: MemoryLocation, topology: &Topology) -> NicSet {
        let matrix = (self.given.clone()).unwrap_or_else(|| topology.matrix(&self.nics));
        let nics: Vec<_> = self.nics.iter().map(String::as_str).collect();
        NicSet::preferred(&matrix, &location.to_string(), &nics)
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use serde_json::json;

    use super::*;

    fn published(preferences: &Preferences) -> serde_json::Value {
        serde_json::to_value(preferences.matrix()).unwrap()
    }

    #[test]
    fn a_gpu_prefers_the_nic_beside_its_pci_address() {
        let sysfs = tempfile::tempdir().unwrap();
        for (device, name) in [
            (
                "pci0000:10/0000:10:01.0/0000:11:00.0",
                "class/infiniband/far/device",
            ),
            (
                "pci0000:20/0000:20:01.0/0000:21:00.0",
                "class/infiniband/near/device",
            ),
            (
                "pci0000:20/0000:20:01.0/0000:22:00.0",
                "bus/pci/devices/0000:22:00.0",
            ),
        ] {
            let (device, name) = (
                sysfs.path().join("devices").join(device),
                sysfs.path().join(name),
            );
            fs::create_dir_all(&device).unwrap();
            fs::create_dir_all(name.parent().unwrap()).unwrap();
            symlink(device, name).unwrap();
        }
        let nics = vec!["far".into(), "near".into()];
        let preferences = Preferences::new(nics, Topology::from_sysfs(sysfs.path()), None);
        preferences.rank(MemoryLocation::Cuda(3), Some("0000:22:00.0"));
        let expected = json!({"cpu:0": [["far", "near"], []], "cuda:3": [["near"], ["far"]]});
        assert_eq!(published(&preferences), expected);
    }

    #[test]
    fn a_port_that_was_down_at_start_is_preferred_once_it_is_up() {
        let sysfs = tempfile::tempdir().unwrap();
        let set_state = |nic: &str, state| {
            let port = sysfs.path().join(format!("class/infiniband/{nic}/ports/1"));
            fs::create_dir_all(&port).unwrap();
            for (file, text) in [
                ("link_layer", "Ethernet"),
                ("rate", "100"),
                ("state", state),
            ] {
                fs::write(port.join(file), text).unwrap();
            }
        };
        set_state("a", "4: ACTIVE");
        set_state("b", "1: DOWN");
        let nics = vec!["a".into(), "b".into()];
        let preferences = Preferences::new(nics, Topology::from_sysfs(sysfs.path()), None);
        preferences.rank(MemoryLocation::Any, None);
        let expected = json!({"*": [["a"], ["b"]], "cpu:0": [["a"], ["b"]]});
        assert_eq!(published(&preferences), expected);

        set_state("b", "4: ACTIVE");
        preferences.note_port_up("b", 1);
        assert_eq!(published(&preferences), json!({"cpu:0": [["a", "b"], []]}));
    }

    #[test]
    fn only_nodes_with_a_nic_in_use_get_lent_memory() {
        let sysfs = tempfile::tempdir().unwrap();
        let write = |file: String, text: &str| {
            let file = sysfs.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        };
        write("devices/system/node/has_memory".into(), "0-3");
        for node in ["0", "1", "2", "3"] {
            write(format!("devices/system/node/node{node}/cpulist"), node);
        }
        for (nic, node) in [("a", "0"), ("b", "2"), ("c", "2"), ("unplaced", "-1")] {
            write(format!("class/infiniband/{nic}/device/numa_node"), node);
        }
        for (nics, nodes) in [
            (&["a", "b", "c"][..], &[0, 2][..]),
            (&["c"], &[2]),
            (&["unplaced"], &[0, 1, 2, 3]),
        ] {
            let nics = nics.iter().map(ToString::to_string).collect();
            let preferences = Preferences::new(nics, Topology::from_sysfs(sysfs.path()), None);
            assert_eq!(preferences.nodes_with_nics(), nodes);
        }
    }

    #[test]
    fn pages_on_a_node_that_is_not_ranked_keep_to_the_nics_of_host_memory() {
        let given = r#"{"*": [["b"], ["a"]]}"#.parse().ok();
        let preferences =
            Preferences::new(vec!["a".into(), "b".into()], Topology::default(), given);
        preferences.rank(MemoryLocation::Any, None);
        for node in [0, 5] {
            let preferred = preferences.preferred(MemoryLocation::Cpu(node));
            assert_eq!(preferred, NicSet::from_iter([1]));
        }
    }

    #[test]
    fn a_given_matrix_is_published_with_exactly_the_nics_in_use() {
        let given = r#"{"cpu:0": [["unused"], ["b"]]}"#.parse().ok();
        let preferences =
            Preferences::new(vec!["a".into(), "b".into()], Topology::default(), given);
        preferences.rank(MemoryLocation::Any, None);
        assert_eq!(published(&preferences), json!({"cpu:0": [["b"], ["a"]]}));
    }
}
