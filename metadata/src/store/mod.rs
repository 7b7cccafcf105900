//! The one trait that every back end implements.

mod coordination;
#[cfg(feature = "etcd")]
mod etcd;
#[cfg(feature = "http")]
mod http;
mod memory;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(any(feature = "etcd", feature = "http", feature = "redis"))]
mod remote;
pub(crate) mod servers;
#[cfg_attr(
    not(all(feature = "tls", any(feature = "etcd", feature = "redis"))),
    allow(
        dead_code,
        reason = "such a build parses the settings only to refuse them"
    )
)]
pub(crate) mod tls;

use std::{fmt, time::Duration};

use async_trait::async_trait;
pub(crate) use coordination::{Change, CoordinationStore, Incarnation};
#[cfg(feature = "etcd")]
pub(crate) use etcd::EtcdStore;
#[cfg(feature = "http")]
pub(crate) use http::HttpStore;
pub use memory::MemoryStore;
#[cfg(feature = "redis")]
pub(crate) use redis::RedisStore;

use crate::Result;

/// The largest value that is written or read: Mooncake's own limit for etcd messages.
pub(crate) const MAX_VALUE_BYTES: usize = 32 << 20;

/// A key-value store with conditional writes and leases, from
/// [`Location::open`](crate::Location::open). Most programs want a [`Directory`](crate::Directory)
/// instead.
///
/// Every call ends within the timeout that the store was opened with. A write that fails as
/// [`Unavailable`](crate::Error::Unavailable), or whose future is dropped, may still happen.
///
/// The HTTP protocol has no leases, so there records stay until they are deleted. It also has no
/// transactions, so there a condition is checked just before the write instead of with it.
///
/// Only this crate implements it, so it may gain methods.
#[async_trait]
pub trait MetadataStore: fmt::Debug + Send + Sync {
    /// Reads a key.
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Writes a key that lasts as long as `lease`. Returns `None` if `when` does not hold.
    async fn put(
        &self,
        key: &str,
        value: &[u8],
        lease: Lease,
        when: Condition<'_>,
    ) -> Result<Option<Version>>;

    /// Deletes a key if it exists. Returns whether `when` held.
    async fn delete(&self, key: &str, when: Condition<'_>) -> Result<bool>;

    /// Renews the lease of a key without sending its value again. Returns `false`, and renews
    /// nothing, if the key has expired or no longer holds what `version` stands for.
    async fn keep_alive(&self, key: &str, version: Version, lease: Lease) -> Result<bool>;
}

/// What a key, not necessarily the one written, must hold for a write to happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition<'a> {
    key: &'a str,
    value: Option<&'a [u8]>,
}

impl<'a> Condition<'a> {
    /// Holds while `key` does not exist.
    pub fn absent(key: &'a str) -> Self {
        Self { key, value: None }
    }

    /// Holds while `key` has exactly this value.
    pub fn equals(key: &'a str, value: &'a [u8]) -> Self {
        Self {
            key,
            value: Some(value),
        }
    }

    /// Holds while `key` is as a [`get`](MetadataStore::get) found it.
    pub fn unchanged(key: &'a str, found: Option<&'a [u8]>) -> Self {
        Self { key, value: found }
    }
}

/// The lifetime of one owner's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    /// Chosen here and not by etcd, so that a lease that etcd has lost can be granted again.
    id: i64,
    ttl: Duration,
}

impl Lease {
    /// A lease that ends `ttl` after its last renewal. etcd rounds it up to whole seconds.
    pub fn new(ttl: Duration) -> Self {
        Self {
            id: fastrand::i64(1..),
            ttl,
        }
    }
}

/// Lets the store that returned it recognise what a [`put`](MetadataStore::put) wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(u64);
