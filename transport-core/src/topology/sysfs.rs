use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use rustix::thread::CpuSet;

use super::{LinkLayer, NicPort};

const NVIDIA: &str = "0x10de";
/// VGA and 3D controllers. NVLink switches have the same vendor and another class.
const GPU_CLASSES: [&str; 2] = ["0x0300", "0x0302"];

/// A sysfs tree. Containers hide parts of it, so whatever is missing reads as empty.
#[derive(Clone, Debug, Default)]
pub(super) struct Sysfs(PathBuf);

/// Where a device is attached.
#[derive(Clone, Debug, Default)]
pub(super) struct PciSlot {
    pub(super) node: Option<u32>,
    /// Its folder under `devices`, which has a level for each PCI bridge on the way.
    path: Option<PathBuf>,
}

impl Sysfs {
    pub(super) fn new(root: &Path) -> Self {
        Self(root.to_owned())
    }

    pub(super) fn numa_nodes(&self) -> BTreeMap<u32, Vec<usize>> {
        let folder = self.0.join("devices/system/node");
        let with_cpus = |node: usize| {
            let cpus = numbers(&read(&folder.join(format!("node{node}/cpulist"))));
            (!cpus.is_empty()).then_some((node as u32, cpus))
        };
        numbers(&read(&folder.join("has_memory")))
            .into_iter()
            .filter_map(with_cpus)
            .collect()
    }

    pub(super) fn nics(&self) -> BTreeMap<String, PciSlot> {
        let nics = entries(&self.0.join("class/infiniband")).into_iter();
        nics.map(|(name, path)| (name, PciSlot::at(&path.join("device"))))
            .collect()
    }

    pub(super) fn port(&self, nic: &str, number: u8) -> Option<NicPort> {
        let device = self.0.join("class/infiniband").join(nic);
        let of_port = |file| read(&device.join(format!("ports/{number}/{file}")));
        // As in "400 Gb/sec (4X NDR)" and "32.0 GT/s PCIe".
        let leading = |text: String| text.split(' ').next()?.parse::<f64>().ok();
        let of_pcie = |file| leading(read(&device.join("device").join(file)));
        let pcie = of_pcie("current_link_speed").zip(of_pcie("current_link_width"));
        let mbps = |gbps: f64| (gbps * 1000.0) as u32;
        Some(NicPort {
            link_layer: match &*of_port("link_layer") {
                "InfiniBand" => LinkLayer::InfiniBand,
                "Ethernet" => LinkLayer::Ethernet,
                _ => return None,
            },
            is_active: of_port("state") == "4: ACTIVE",
            mbps: leading(of_port("rate")).map_or(0, mbps),
            pcie_mbps: (pcie.map(|(speed, lanes)| mbps(speed * lanes))).filter(|&it| it > 0),
        })
    }

    /// In bus order.
    pub(super) fn gpus(&self) -> impl Iterator<Item = PciSlot> {
        let is_gpu = |path: &PathBuf| {
            let has_class =
                |class: String| GPU_CLASSES.iter().any(|known| class.starts_with(known));
            read(&path.join("vendor")) == NVIDIA && has_class(read(&path.join("class")))
        };
        let devices = entries(&self.0.join("bus/pci/devices")).into_values();
        devices.filter(is_gpu).map(|path| PciSlot::at(&path))
    }

    /// CUDA writes an address in capitals, and sysfs does not.
    pub(super) fn pci_device(&self, address: &str) -> PciSlot {
        PciSlot::at(
            &self
                .0
                .join("bus/pci/devices")
                .join(address.to_ascii_lowercase()),
        )
    }
}

impl PciSlot {
    fn at(link: &Path) -> Self {
        Self {
            // The kernel writes -1 when it does not know.
            node: read(&link.join("numa_node")).parse().ok(),
            path: link.canonicalize().ok(),
        }
    }

    /// The links crossed going up to the nearest common bridge and down again.
    pub(super) fn hops_to(&self, other: &Self) -> usize {
        let (Some(from), Some(to)) = (&self.path, &other.path) else {
            return usize::MAX;
        };
        let shared = from
            .iter()
            .zip(to)
            .take_while(|(ours, theirs)| ours == theirs)
            .count();
        from.iter().count() + to.iter().count() - 2 * shared
    }
}

fn read(file: &Path) -> String {
    fs::read_to_string(file)
        .unwrap_or_default()
        .trim()
        .to_owned()
}

fn entries(folder: &Path) -> BTreeMap<String, PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
        .collect()
}

/// The kernel's list format, such as `0-3,8`, as far as a CPU set reaches.
pub(crate) fn numbers(list: &str) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
    };
    list.split(',').filter_map(range).flatten().collect()
}
