//! What an election and a [`Register`](crate::Register) need of a store.

use async_trait::async_trait;

use super::{Condition, MetadataStore};
use crate::Result;

/// A key and its next value.
pub(crate) type Change<'a> = (&'a str, Option<&'a [u8]>);

/// A store with transactions and watches: redis or etcd.
#[async_trait]
pub(crate) trait CoordinationStore: MetadataStore {
    /// Writes keys that never expire and deletes those with no value, all or none. Returns whether
    /// every condition held.
    async fn commit(&self, when: &[Condition<'_>], changes: &[Change<'_>]) -> Result<bool>;

    /// Waits until `key` holds something other than `seen`, and returns that.
    async fn next_value(&self, key: &str, seen: Option<&[u8]>) -> Result<Option<Vec<u8>>>;

    /// Asks the server that the address leads to now. It fails if that has been replaced by one on
    /// which `leader_key` is held.
    async fn incarnation(&self, leader_key: &str) -> Result<Incarnation>;

    /// Drops old values, if the store keeps them and they have piled up.
    async fn compact(&self) -> Result<()> {
        Ok(())
    }
}

/// A stretch of time in which a store loses no write.
#[derive(Clone, Debug)]
pub(crate) struct Incarnation {
    pub(crate) id: String,
    /// It has every write on its own disk, and no replica that could take its place.
    pub(crate) is_durable: bool,
    /// Rises when the store's members elect a leader of their own.
    pub(crate) raft_term: u64,
}

impl Incarnation {
    const DURABLE: &str = " durable";

    /// Whether it has every write that `earlier` acknowledged.
    pub(crate) fn remembers(&self, earlier: &Self) -> bool {
        self.id == earlier.id || (self.is_durable && earlier.is_durable)
    }

    /// Leaves out the raft term.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let suffix = if self.is_durable { Self::DURABLE } else { "" };
        format!("{}{suffix}", self.id).into_bytes()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        Self {
            id: text.trim_end_matches(Self::DURABLE).to_owned(),
            is_durable: text.ends_with(Self::DURABLE),
            raft_term: 0,
        }
    }
}
