//! Mooncake's variables for a disk, huge pages and a cluster, and its way to write sizes.

use std::env;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use transfer_engine::HugePageSize;

use crate::DiskConfig;

const DEFAULT_FOLDER: &str = "/data/file_storage";

/// These count the journal too, and zero is their word for no limit.
const LIMITS_ON_FILES: [&str; 4] = [
    "MOONCAKE_BUCKET_MAX_TOTAL_SIZE",
    "MOONCAKE_OFFLOAD_BUCKET_MAX_PHYSICAL_BYTES",
    "MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE",
    "MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE_LIST",
];

const KEEP: &str = "unset it, and give the master --enable_disk_eviction=false";
const FOLDER_ONLY: &str = "a disk is a folder; unset it, and name one on that storage";

/// Values that would keep data, or keep it elsewhere, each with what to do instead.
const REFUSED: [(&str, &[&str], &str); 5] = [
    ("MOONCAKE_BUCKET_EVICTION_POLICY", &["none"], KEEP),
    ("MOONCAKE_OFFLOAD_BUCKET_EVICTION_POLICY", &["none"], KEEP),
    (
        "MOONCAKE_OFFLOAD_ENABLE_EVICTION",
        &["0", "false", "no", "off"],
        KEEP,
    ),
    (
        "MOONCAKE_OFFLOAD_STORAGE_BACKEND_DESCRIPTOR",
        &["distributed_storage_backend", "nvme_kv_storage_backend"],
        FOLDER_ONLY,
    ),
    (
        "MOONCAKE_OFFSET_PERSIST_MODE",
        &["strict"],
        "a disk is synced every second; unset it",
    ),
];

/// A setting of Mooncake's that is wrong, or that a disk cannot honour.
#[derive(Debug, thiserror::Error)]
#[error("{name} is {value:?}: {advice}")]
pub struct BadSetting {
    name: &'static str,
    value: String,
    advice: &'static str,
}

impl DiskConfig {
    /// The disk that the variables `MOONCAKE_OFFLOAD_*` describe, in `folder` if that is given.
    pub fn from_mooncake(folder: Option<&str>) -> Result<Self, BadSetting> {
        configure(folder, variable)
    }
}

fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn configure(
    folder: Option<&str>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<DiskConfig, BadSetting> {
    let bad = |name, value, advice| BadSetting {
        name,
        value,
        advice,
    };
    for (name, values, advice) in REFUSED {
        if let Some(value) = variable(name).filter(|it| values.contains(&&*it.to_lowercase())) {
            return Err(bad(name, value, advice));
        }
    }
    let folder =
        (folder.map(str::to_owned)).or_else(|| variable("MOONCAKE_OFFLOAD_FILE_STORAGE_PATH"));
    let folder = match folder {
        Some(list) if list.contains(",/") && !Path::new(&list).exists() => {
            return Err(bad(
                "the disk's folder",
                list,
                "name one, and run a node for each other",
            ));
        }
        folder => PathBuf::from(folder.as_deref().unwrap_or(DEFAULT_FOLDER)),
    };
    let mut config = DiskConfig::fitted(folder);
    let inner = variable("MOONCAKE_OFFLOAD_FSDIR");
    config
        .folder
        .extend(inner.iter().map(|it| it.trim_start_matches('/')));

    let size = |name| {
        let advice = "give a size such as 4096, 16mb or 1.5gb";
        let parse = |text: String| parse_size(&text).ok_or_else(|| bad(name, text, advice));
        variable(name).map(parse).transpose()
    };
    let mut limits = Vec::from_iter(size("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES")?);
    for name in LIMITS_ON_FILES {
        limits.extend(
            size(name)?
                .filter(|&it| it > 0)
                .map(DiskConfig::capacity_within),
        );
    }
    config.capacity = limits.into_iter().fold(config.capacity, u64::min);

    let name = "MOONCAKE_OFFLOAD_TOTAL_KEYS_LIMIT";
    let count = |text: String| {
        (text.parse::<NonZeroU64>()).map_err(|_| bad(name, text, "give a whole number from 1"))
    };
    config.max_objects = variable(name).map(count).transpose()?;
    Ok(config)
}

/// The [reserved pages](crate::Config::reserved_pages) that `MC_STORE_USE_HUGEPAGE` and
/// `MC_STORE_HUGEPAGE_SIZE` ask for.
pub fn reserved_pages() -> Result<Option<HugePageSize>, BadSetting> {
    choose_pages(variable)
}

fn choose_pages(
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<HugePageSize>, BadSetting> {
    let bad = |name, advice| BadSetting {
        name,
        value: variable(name).unwrap_or_default(),
        advice,
    };
    let (switch, size) = ("MC_STORE_USE_HUGEPAGE", "MC_STORE_HUGEPAGE_SIZE");
    match &*variable(switch).unwrap_or_default().to_lowercase() {
        "" | "0" | "false" | "no" | "off" => Ok(None),
        "1" | "true" | "yes" | "on" => parse_size(variable(size).as_deref().unwrap_or("2mb"))
            .and_then(HugePageSize::from_bytes)
            .map(Some)
            .ok_or_else(|| bad(size, "give 2MB, 512MB or 1GB")),
        _ => Err(bad(switch, "give 1 or 0")),
    }
}

/// The variable that names an election's cluster.
pub const CLUSTER_VARIABLE: &str = "MC_STORE_CLUSTER_ID";

/// A master's address in the cluster that [`CLUSTER_VARIABLE`] names, unless it names one itself.
pub fn in_cluster(master: &str) -> String {
    let is_named = master.contains("?cluster=") || master.contains("&cluster=");
    let is_open = master.contains("://") && !is_named;
    let separator = if master.contains('?') { '&' } else { '?' };
    match env::var(CLUSTER_VARIABLE).unwrap_or_default().trim() {
        cluster if is_open && !cluster.is_empty() => {
            format!("{master}{separator}cluster={cluster}")
        }
        _ => master.to_owned(),
    }
}

/// A size such as `4096`, `16mb` or `1.5 GB`. Every unit is binary.
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.find(|it: char| !it.is_ascii_digit() && it != '.');
    let (number, unit) = text.split_at(digits.unwrap_or(text.len()));
    let shift = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return None,
    };
    // Exact for whole sizes up to 8 PiB, and a larger one saturates.
    Some((number.parse::<f64>().ok()? * (1_u64 << shift) as f64) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configured(variables: &[(&str, &str)]) -> Result<DiskConfig, BadSetting> {
        configure(None, |name| {
            let mut variables = variables.iter();
            let found = variables.find(|(it, _)| name.strip_prefix("MOONCAKE_") == Some(it));
            found.map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn the_lowest_limit_holds() {
        let config = configured(&[
            ("OFFLOAD_FILE_STORAGE_PATH", "/ssd"),
            ("OFFLOAD_FSDIR", "/blue"),
            ("OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", "1.5 GB"),
            ("OFFLOAD_BUCKET_MAX_TOTAL_SIZE", "0"),
            ("OFFLOAD_BUCKET_MAX_PHYSICAL_BYTES", "16mb"),
            ("OFFLOAD_BUCKET_EVICTION_POLICY", "lru"),
        ]);
        let DiskConfig {
            folder, capacity, ..
        } = config.unwrap();
        assert_eq!((folder, capacity), ("/ssd/blue".into(), 15 << 20));
    }

    #[test]
    fn reserved_pages_need_the_switch_and_a_size_that_exists() {
        for (switch, size, expected) in [
            (None, Some("1GB"), Ok(None)),
            (Some("False"), None, Ok(None)),
            (Some("1"), None, Ok(Some(HugePageSize::Mib2))),
            (Some("ON"), Some("1 gb"), Ok(Some(HugePageSize::Gib1))),
            (Some("1"), Some("4MB"), Err("MC_STORE_HUGEPAGE_SIZE")),
            (Some("2MB"), None, Err("MC_STORE_USE_HUGEPAGE")),
        ] {
            let value = |name: &str| if name.ends_with("SIZE") { size } else { switch };
            let chosen = choose_pages(|name| value(name).map(str::to_owned));
            assert_eq!(chosen.map_err(|it| it.name), expected);
        }
    }

    #[test]
    fn what_is_wrong_or_would_not_be_honoured_is_refused() {
        for variable in [
            ("OFFLOAD_BUCKET_EVICTION_POLICY", "None"),
            ("OFFLOAD_FILE_STORAGE_PATH", "/a,/b"),
            ("OFFLOAD_TOTAL_KEYS_LIMIT", "0"),
            ("OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", "-1"),
        ] {
            let error = configured(&[variable]).unwrap_err();
            assert_eq!(error.value, variable.1);
        }
    }
}
