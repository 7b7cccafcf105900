use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

/// Where in a machine some memory is. Its text form is a key of the [`PriorityMatrix`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum MemoryLocation {
    /// Host memory on no particular NUMA node: `*`.
    Any,
    /// Host memory on this NUMA node: `cpu:N`.
    Cpu(u32),
    /// The memory of this GPU: `cuda:N`.
    Cuda(u32),
}

impl fmt::Display for MemoryLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("*"),
            Self::Cpu(node) => write!(f, "cpu:{node}"),
            Self::Cuda(gpu) => write!(f, "cuda:{gpu}"),
        }
    }
}

/// For each memory location, the NICs to prefer and the others that can serve it.
///
/// As JSON it has Mooncake's form: `{"cpu:0": [["mlx5_0"], ["mlx5_1"]]}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PriorityMatrix(BTreeMap<String, (Vec<String>, Vec<String>)>);

impl PriorityMatrix {
    /// Sets the NICs of `location`.
    pub fn insert(&mut self, location: String, preferred: Vec<String>, others: Vec<String>) {
        self.0.insert(location, (preferred, others));
    }

    /// The preferred and the other NICs of `location`, if it has an entry.
    pub fn get(&self, location: &str) -> Option<(&[String], &[String])> {
        let (preferred, others) = self.0.get(location)?;
        Some((preferred, others))
    }

    /// Whether any entry names `nic`. Mooncake takes a failed NIC out of them all.
    pub fn mentions(&self, nic: &str) -> bool {
        let mut nics = self
            .0
            .values()
            .flat_map(|(preferred, others)| preferred.iter().chain(others));
        nics.any(|name| name == nic)
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
