use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use crate::Error;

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

impl FromStr for MemoryLocation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.trim().to_ascii_lowercase();
        match lower
            .split_once(':')
            .map(|(kind, index)| (kind, index.parse()))
        {
            None if lower == "*" => Ok(Self::Any),
            Some(("cpu", Ok(node))) => Ok(Self::Cpu(node)),
            Some(("cuda", Ok(gpu))) => Ok(Self::Cuda(gpu)),
            _ => Err(Error::Invalid(format!(
                "{text:?} is not a memory location; write cpu:N, cuda:N or *"
            ))),
        }
    }
}

/// For each memory location, the NICs to prefer and the others that can serve it.
///
/// As JSON it has Mooncake's form: `{"cpu:0": [["mlx5_0"], ["mlx5_1"]]}`. A file that a person
/// wrote is read with `parse`.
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

    /// The indices of those of `nics` that rank best for `location`: all, if it ranks none of them.
    /// A location with no entry takes that of `*`.
    pub fn best<N: AsRef<str>>(
        &self,
        location: &str,
        nics: &[N],
    ) -> impl Iterator<Item = usize> + use<N> {
        let among = |names: &[String]| -> Vec<_> {
            let is_named = |&index: &usize| names.iter().any(|name| name == nics[index].as_ref());
            (0..nics.len()).filter(is_named).collect()
        };
        let ranks = self.get(location).or_else(|| self.get("*")).into_iter();
        let mut ranks = ranks.flat_map(|(preferred, others)| [among(preferred), among(others)]);
        let best = ranks.find(|rank| !rank.is_empty());
        best.unwrap_or_else(|| (0..nics.len()).collect())
            .into_iter()
    }

    /// Every NIC that is named, once, sorted.
    pub fn nics(&self) -> Vec<String> {
        let lists = self
            .0
            .values()
            .flat_map(|(preferred, others)| [preferred, others]);
        let nics: BTreeSet<_> = lists.flatten().cloned().collect();
        nics.into_iter().collect()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for PriorityMatrix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |problem: String| Error::Invalid(format!("the priority matrix {problem}"));
        let Self(written) =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
                invalid(format!(
                    r#"is not like {{"cpu:0": [["preferred NIC"], ["other NIC"]]}}: {error}"#
                ))
            })?;
        let mut entries = BTreeMap::new();
        for (location, (preferred, others)) in written {
            // Other vendors' locations, such as `hip:0`, are kept and never asked for.
            let location = location.trim().to_ascii_lowercase();
            let trimmed =
                |nics: Vec<String>| nics.iter().map(|nic| nic.trim().to_owned()).collect();
            if entries
                .insert(location.clone(), (trimmed(preferred), trimmed(others)))
                .is_some()
            {
                return Err(invalid(format!("has {location:?} twice")));
            }
        }
        let matrix = Self(entries);
        match matrix.nics().is_empty() {
            true => Err(invalid("names no NIC".to_owned())),
            false => Ok(matrix),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_saved_on_windows_reads_like_a_clean_one() {
        let clean: PriorityMatrix = r#"{"cuda:0":[["b"],["a"]]}"#.parse().unwrap();
        let saved = "\u{feff}{\r\n\r\n \"CUDA:0\": [[\"b \"], [\"a\"]]\r\n}\r\n";
        assert_eq!(saved.parse::<PriorityMatrix>().unwrap(), clean);
        assert_eq!(clean.nics(), ["a", "b"]);
    }

    #[test]
    fn a_location_with_no_entry_ranks_as_memory_of_no_node() {
        let text = r#"{"*": [["b"], ["a"]], "cpu:0": [["a"], ["b"]]}"#;
        let matrix: PriorityMatrix = text.parse().unwrap();
        let best = |location| Vec::from_iter(matrix.best(location, &["a", "b"]));
        assert_eq!(["cpu:0", "cpu:5"].map(best), [[0], [1]]);
    }

    #[test]
    fn a_bad_matrix_is_refused_with_the_cause() {
        for (text, cause) in [
            (r#"{"cpu:0": ["a"]}"#, "line 1"),
            (r#"{"cpu:0": [["a"], []], "CPU:0": [["b"], []]}"#, "twice"),
            (r#"{"cpu:0": [[], []]}"#, "no NIC"),
        ] {
            let error = text.parse::<PriorityMatrix>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
