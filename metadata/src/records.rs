//! Mooncake's keys and values, in one store.

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};

use crate::{Config, Error, Location, MetadataStore, Result, store::MAX_VALUE_BYTES};

const ADDRESS_FOLDER: &str = "rpc_meta/";
const DESCRIPTOR_FOLDER: &str = "ram/";
const MAX_NAME_BYTES: usize = 1024;

/// A store, and how one cluster's records are spelled in it.
#[derive(Debug)]
pub(crate) struct Records {
    pub(crate) store: Arc<dyn MetadataStore>,
    pub(crate) store_name: String,
    prefix: String,
    /// Mooncake ends its values with a newline in etcd.
    terminator: &'static [u8],
}

impl Records {
    pub(crate) fn open(location: &Location, config: &Config) -> Result<Self> {
        let mut prefix = format!("mooncake/{}", config.cluster_id);
        if !prefix.ends_with('/') {
            prefix.push('/');
        }
        Ok(Self {
            store: location.open(config.timeout)?,
            store_name: location.to_string(),
            prefix,
            terminator: if location.is_etcd() { b"\n" } else { b"" },
        })
    }

    /// Shows that the store answers and accepts our credentials.
    pub(crate) async fn probe(&self) -> Result<()> {
        self.store.get(&self.prefix).await.map(drop)
    }

    pub(crate) fn address_key(&self, Name(name): Name<'_>) -> String {
        format!("{}{ADDRESS_FOLDER}{name}", self.prefix)
    }

    pub(crate) fn descriptor_key(&self, Name(name): Name<'_>) -> String {
        if name.contains('/') {
            format!("{}{name}", self.prefix)
        } else {
            format!("{}{DESCRIPTOR_FOLDER}{name}", self.prefix)
        }
    }

    pub(crate) fn encode(&self, record: &impl Serialize) -> Result<Vec<u8>> {
        let mut value = serde_json::to_vec(record)
            .map_err(|error| Error::invalid_argument(format!("cannot encode a record: {error}")))?;
        value.extend_from_slice(self.terminator);
        if value.len() > MAX_VALUE_BYTES {
            return Err(Error::invalid_argument(format!(
                "the segment's record takes {} bytes, over the limit of {MAX_VALUE_BYTES}: \
                 register fewer, larger regions",
                value.len()
            )));
        }
        Ok(value)
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self, key: &str, value: &[u8]) -> Result<T> {
        serde_json::from_slice(value).map_err(|error| Error::Malformed {
            key: key.to_owned(),
            store: self.store_name.clone(),
            reason: error.to_string(),
        })
    }
}

/// A segment name whose keys can be no other segment's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Name<'a>(&'a str);

impl<'a> Name<'a> {
    /// Leading slashes are dropped, as Mooncake drops them from a name that it opens.
    pub(crate) fn new(name: &'a str) -> Result<Self> {
        let name = name.trim_start_matches('/');
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(Error::invalid_argument(format!(
                "a segment name must have 1 to {MAX_NAME_BYTES} bytes, not {}",
                name.len()
            )));
        }
        if name.starts_with(ADDRESS_FOLDER) || name.starts_with(DESCRIPTOR_FOLDER) {
            return Err(Error::invalid_argument(format!(
                "the segment name {name:?} would share a key with another segment: \
                 it must not start with {ADDRESS_FOLDER} or {DESCRIPTOR_FOLDER}"
            )));
        }
        Ok(Self(name))
    }

    pub(crate) fn as_str(self) -> &'a str {
        self.0
    }
}
