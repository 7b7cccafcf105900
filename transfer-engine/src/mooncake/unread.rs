//! Mooncake's variables that the engine does not act on.

use super::variables::Variables;
use crate::{Result, TransferError};

/// How the names of those that Mooncake's library reads begin. Other `MOONCAKE_*` variables belong
/// to the frameworks.
const PREFIXES: &str = "MC_ MOONCAKE_AWS_ MOONCAKE_BUCKET_ MOONCAKE_DFS_
    MOONCAKE_DISK_EVICTION_ MOONCAKE_DISTRIBUTED_ MOONCAKE_NVME_KV_ MOONCAKE_OFFLOAD_
    MOONCAKE_OFFSET_ MOONCAKE_SCANMETA_ MOONCAKE_STORE_CHECKSUM MOONCAKE_USE_URING";

/// By whoever sets up logging, the store, its disks, the metadata server and the frameworks.
const READ_ELSEWHERE: &str = "MC_LOG_LEVEL MC_MS_AUTO_DISC MC_MS_FILTERS MC_RPC_TIMEOUT_MS
    MC_STORE_CLIENT_MAX_PORT MC_STORE_CLIENT_MIN_PORT MC_STORE_HUGEPAGE_SIZE MC_STORE_USE_HUGEPAGE
    MC_STORE_CLUSTER_ID MC_STORE_LOCAL_HOT_ADMISSION_THRESHOLD MC_STORE_LOCAL_HOT_CACHE_SIZE
    MC_METADATA_HTTP_ALLOW_INSECURE MC_METADATA_MAX_BODY_BYTES MC_METADATA_MAX_KEYS
    MC_METADATA_MAX_TOTAL_BYTES MOONCAKE_BUCKET_MAX_TOTAL_SIZE
    MOONCAKE_OFFLOAD_BUCKET_MAX_PHYSICAL_BYTES MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE
    MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE_LIST MOONCAKE_OFFLOAD_ENABLED
    MOONCAKE_OFFLOAD_FILE_STORAGE_PATH MOONCAKE_OFFLOAD_FSDIR MOONCAKE_OFFLOAD_TOTAL_KEYS_LIMIT
    MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES";

/// Those that keep data apart or limit a resource, each with what to do instead.
const REFUSED: [(&str, &str); 3] = [
    ("MC_ETCD_CA_FILE", ETCD_TLS),
    ("MC_ETCD_TLS_CA_CERT", ETCD_TLS),
    (
        "MC_STORE_PIN_MEMORY_MAX_BYTES",
        "all lent memory that a GPU copies may be pinned; unset it, and lend less",
    ),
];

const ETCD_TLS: &str = "unset it, and write etcd://https://HOST:PORT?cacert=FILE";

/// The names of those that ask for something and will have no effect.
pub(super) fn review(variables: &Variables) -> Result<Vec<&str>> {
    let is_ignored = |name: &&str| {
        PREFIXES.split_whitespace().any(|it| name.starts_with(it))
            && READ_ELSEWHERE.split_whitespace().all(|it| it != *name)
    };
    let names: Vec<_> = variables.unread().filter(is_ignored).collect();
    match REFUSED.iter().find(|(name, _)| names.contains(name)) {
        Some((name, advice)) => {
            Err(TransferError::Invalid(format!("{name} cannot be honoured: {advice}")).into())
        }
        None => Ok(names),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_asks_something_of_mooncakes_library_is_named() {
        let variables = Variables::new([
            ("MC_STORE_PIN_MEMORY_MAX_BYTES", "0"),
            ("MC_STORE_MEMCPY", "False"),
            ("MOONCAKE_MASTER", "a:1"),
            ("MOONCAKE_OFFLOAD_ENABLED", "1"),
            ("MOONCAKE_OFFLOAD_USE_URING", "1"),
        ]);
        assert_eq!(review(&variables).unwrap(), ["MOONCAKE_OFFLOAD_USE_URING"]);
        for (name, _) in REFUSED {
            let error = review(&Variables::new([(name, "1")])).unwrap_err();
            assert!(error.to_string().starts_with(name), "{error}");
        }
    }
}
