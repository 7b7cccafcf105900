//! Discovery on composed sysfs trees.

use std::{fs, os::unix::fs::symlink, path::PathBuf, thread};

use rustix::thread::sched_getaffinity;
use tempfile::TempDir;
use transport_core::{Access, Buffer, Memory, MemoryLocation, Topology};

struct Tree(TempDir);

impl Tree {
    fn new(cpulists: &[&str]) -> Self {
        let tree = Self(TempDir::new().unwrap());
        for (node, cpus) in cpulists.iter().enumerate() {
            tree.write(&format!("devices/system/node/node{node}/cpulist"), cpus);
            tree.write("devices/system/node/has_memory", &format!("0-{node}"));
        }
        tree
    }

    fn place(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, file: &str, text: &str) {
        fs::write(self.place(file), format!("{text}\n")).unwrap();
    }

    /// A device whose last part of `path` is its address.
    fn pci(&self, path: &str, node: i32, vendor: &str, class: &str) -> PathBuf {
        for (file, text) in [
            ("numa_node", &*node.to_string()),
            ("vendor", vendor),
            ("class", class),
        ] {
            self.write(&format!("devices/{path}/{file}"), text);
        }
        let (folder, address) = (
            self.place(&format!("devices/{path}")),
            path.rsplit('/').next().unwrap(),
        );
        symlink(&folder, self.place(&format!("bus/pci/devices/{address}"))).unwrap();
        folder
    }

    fn gpu(&self, path: &str, node: i32) {
        self.pci(path, node, "0x10de", "0x030200");
    }

    fn nic(&self, name: &str, path: &str, node: i32) {
        let folder = self.pci(path, node, "0x15b3", "0x020700");
        symlink(
            folder,
            self.place(&format!("class/infiniband/{name}/device")),
        )
        .unwrap();
    }

    fn port(&self, nic: &str, number: u8, link_layer: &str, state: &str, gbps: &str) {
        let rate = format!("{gbps} Gb/sec (4X NDR)");
        for (file, text) in [
            ("link_layer", link_layer),
            ("state", state),
            ("rate", &rate),
        ] {
            self.write(
                &format!("class/infiniband/{nic}/ports/{number}/{file}"),
                text,
            );
        }
    }

    fn read(&self) -> Topology {
        Topology::from_sysfs(self.0.path())
    }
}

/// Two sockets, each with four PCI switches that hold a GPU and a NIC.
fn training_node() -> (Tree, Vec<String>) {
    let tree = Tree::new(&["0-55,112-167", "56-111,168-223"]);
    let nics: Vec<_> = (0..8).map(|index| format!("mlx5_{index}")).collect();
    for (index, nic) in (0..).zip(&nics) {
        let bus = index + 3;
        let switch = format!("pci0000:{bus:x}0/0000:{bus:x}0:01.0/0000:{bus:x}1:00.0");
        tree.gpu(
            &format!("{switch}/0000:{bus:x}2:00.0/0000:{bus:x}3:00.0"),
            index / 4,
        );
        tree.nic(
            nic,
            &format!("{switch}/0000:{bus:x}2:01.0/0000:{bus:x}4:00.0"),
            index / 4,
        );
    }
    tree.pci("pci0000:00/0000:05:00.0", 0, "0x10de", "0x068000");
    tree.pci("pci0000:00/0000:02:00.0", 0, "0x1a03", "0x030000");
    (tree, nics)
}

fn preferred(topology: &Topology, nics: &[String], location: &str) -> Vec<String> {
    let matrix = topology.matrix(nics);
    let (preferred, others) = matrix.get(location).unwrap();
    assert_eq!(preferred.len() + others.len(), nics.len());
    preferred.to_vec()
}

#[test]
fn each_of_eight_gpus_prefers_the_nic_on_its_switch() {
    let (tree, nics) = training_node();
    let topology = tree.read();
    for (gpu, nic) in (0..).zip(&nics) {
        assert_eq!(
            preferred(&topology, &nics, &format!("cuda:{gpu}")),
            [nic.as_str()]
        );
        assert_eq!(topology.node_of(MemoryLocation::Cuda(gpu)), Some(gpu / 4));
        assert_eq!(topology.node_of_nic(nic), Some(gpu / 4));
    }
    assert_eq!(topology.matrix(&nics).get("cuda:8"), None);
    assert_eq!(preferred(&topology, &nics, "cpu:0"), nics[..4]);
    assert_eq!(preferred(&topology, &nics, "cpu:1"), nics[4..]);
}

const ACTIVE: &str = "4: ACTIVE";

/// A training node on InfiniBand at 400 Gb/s.
fn cabled_node() -> (Tree, Vec<String>) {
    let (tree, nics) = training_node();
    for nic in &nics {
        tree.port(nic, 1, "InfiniBand", ACTIVE, "400");
    }
    (tree, nics)
}

#[test]
fn link_layer_state_and_speed_count_before_distance() {
    for (link_layer, state, gbps) in [
        ("InfiniBand", ACTIVE, "25"),
        ("InfiniBand", ACTIVE, "200"),
        ("InfiniBand", "1: DOWN", "400"),
        ("InfiniBand", "2: INIT", "400"),
        ("Ethernet", ACTIVE, "400"),
        ("Ethernet", ACTIVE, "800"),
    ] {
        let (tree, nics) = cabled_node();
        tree.port("mlx5_0", 1, link_layer, state, gbps);
        let topology = tree.read();
        assert_eq!(preferred(&topology, &nics, "cuda:0"), nics[1..4]);
        assert_eq!(preferred(&topology, &nics, "cuda:1"), nics[1..2]);
        assert_eq!(preferred(&topology, &nics, "cpu:0"), nics[1..4]);
        assert_eq!(preferred(&topology, &nics, "*"), nics[1..]);
        // Alone, it is the best there is.
        assert_eq!(preferred(&topology, &nics[..1], "cuda:0"), nics[..1]);
    }
}

#[test]
fn a_fast_nic_on_another_socket_beats_a_slow_one_but_not_seven_good_ones() {
    let (tree, nics) = cabled_node();
    tree.port("mlx5_7", 1, "InfiniBand", ACTIVE, "800");
    assert_eq!(tree.read().main_nics(&nics), nics);
    assert_eq!(tree.read().matrix(&nics).get("*"), None);

    tree.port("mlx5_3", 1, "InfiniBand", ACTIVE, "2.5");
    assert_eq!(preferred(&tree.read(), &nics[3..5], "cpu:0"), nics[4..5]);
}

#[test]
fn a_nic_is_judged_by_the_port_that_is_used() {
    let (tree, nics) = cabled_node();
    tree.port("mlx5_0", 1, "Ethernet", "1: DOWN", "40");
    tree.port("mlx5_0", 2, "InfiniBand", ACTIVE, "400");
    let pcie = "class/infiniband/mlx5_0/device/current_link";
    tree.write(&format!("{pcie}_speed"), "16.0 GT/s PCIe");
    tree.write(&format!("{pcie}_width"), "8");
    let mut topology = tree.read();
    topology.read_port("mlx5_0", 2);
    assert_eq!(preferred(&topology, &nics, "cuda:0"), nics[..1]);
    let port = topology.port_of_nic("mlx5_0").unwrap();
    assert_eq!((port.mbps, port.pcie_mbps), (400_000, Some(128_000)));
}

#[test]
fn a_filter_leaves_the_nearest_of_the_rest() {
    let (tree, nics) = training_node();
    assert_eq!(preferred(&tree.read(), &nics[2..6], "cuda:0"), nics[2..4]);
    assert_eq!(preferred(&tree.read(), &nics[..2], "cpu:1"), nics[..2]);
}

#[test]
fn a_gpu_that_cuda_numbers_otherwise_is_found_by_its_address() {
    let (tree, nics) = training_node();
    let mut topology = tree.read();
    topology.place_gpu(0, "0000:A3:00.0");
    assert_eq!(preferred(&topology, &nics, "cuda:0"), ["mlx5_7"]);
}

#[test]
fn without_numa_the_bus_decides_and_without_sysfs_all_are_equal() {
    let tree = Tree::new(&[]);
    tree.gpu("pci0000:00/0000:00:01.0/0000:01:00.0", -1);
    tree.nic("near", "pci0000:00/0000:00:01.0/0000:01:01.0", -1);
    tree.nic("far", "pci0000:80/0000:80:01.0", -1);
    let nics = ["far", "near", "virtual"].map(str::to_owned);
    assert_eq!(preferred(&tree.read(), &nics, "cuda:0"), ["near"]);
    assert_eq!(preferred(&tree.read(), &nics, "cpu:0"), nics);
    assert_eq!(preferred(&Tree::new(&[]).read(), &nics, "cpu:0"), nics);
}

#[test]
fn pinning_narrows_a_thread_and_never_widens_it() {
    let allowed = sched_getaffinity(None).unwrap();
    let first = (0..).find(|&cpu| allowed.is_set(cpu)).unwrap();
    let topology = Tree::new(&[&first.to_string(), &format!("{}-5000", first + 1)]).read();
    let pinned = thread::spawn(move || {
        assert!(topology.pin_thread(0).unwrap());
        assert!(!topology.pin_thread(1).unwrap());
        sched_getaffinity(None).unwrap()
    });
    let cpus = pinned.join().unwrap();
    assert!(cpus.count() == 1 && cpus.is_set(first));
}

#[test]
fn memory_on_a_node_says_where_it_is() {
    let node = Topology::discover()
        .numa_nodes()
        .first()
        .copied()
        .unwrap_or(0);
    let mut buffer = Buffer::new(Memory::allocate_on(1 << 20, node).unwrap(), Access::Local);
    buffer.copy_in(0, b"touched").unwrap();
    assert_eq!(buffer.region().location(), MemoryLocation::Cpu(node));
    assert!(Memory::allocate_on(1, 5000).is_err());
}
