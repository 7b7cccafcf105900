//! The log that a leader leaves to later ones.
//!
//! It lies in pieces, since etcd limits a request to 1.5 MiB. Its [`Head`] says which pieces
//! count, and every commit replaces that by compare-and-swap. So a change of many commits shows all
//! at once, and a commit that timed out cannot land after a later one.
//!
//! A change starts from the layout that was last acknowledged and spoils none of its pieces. It
//! therefore undoes a failed change that landed after all, which makes repeating one safe.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::Keys;
use crate::{
    Condition, Error, Result,
    store::{Change, CoordinationStore},
};

const MAX_WRITE_BYTES: usize = 16 << 20;
const MAX_APPEND_BYTES: usize = 4 << 20;
const MAX_LOG_BYTES: usize = 256 << 20;
const CHUNK_BYTES: usize = 512 << 10;
/// This many small appends are merged into a chunk, so that the next leader has few keys to read.
const TAIL_PIECES: usize = 256;
/// Those of a full log of the smallest appends. A head that counts more is damaged.
const MAX_CHUNKS: usize = MAX_LOG_BYTES / TAIL_PIECES;
const PARALLEL_READS: usize = 16;
/// etcd allows 128 operations in a transaction.
const DELETES_PER_COMMIT: usize = 100;

/// The pieces of a log, in their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
struct Layout {
    /// It starts with the one key in which earlier releases kept all of it.
    has_roster: bool,
    /// Which of two sets of keys is in use. A write fills the other.
    side: u8,
    chunks: usize,
    tail: usize,
}

impl Layout {
    fn chunk_key(self, keys: &Keys, index: usize) -> String {
        format!("{}/{}/chunk/{index}", keys.log, self.side)
    }

    fn tail_key(self, keys: &Keys, index: usize) -> String {
        format!("{}/{}/tail/{index}", keys.log, self.side)
    }

    fn pieces(self, keys: &Keys) -> Vec<String> {
        let roster = self.has_roster.then(|| keys.log.clone());
        let chunks = (0..self.chunks).map(|index| self.chunk_key(keys, index));
        let tail = (0..self.tail).map(|index| self.tail_key(keys, index));
        roster.into_iter().chain(chunks).chain(tail).collect()
    }

    fn other_side(self) -> Self {
        Self {
            side: self.side ^ 1,
            ..Self::default()
        }
    }
}

/// The value of the key `stamp`.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Head {
    writer: u64,
    serial: u64,
    layout: Layout,
}

impl Head {
    pub(crate) fn parse(value: Option<&[u8]>) -> Option<Self> {
        let head: Self = serde_json::from_slice(value?).ok()?;
        (head.layout.chunks <= MAX_CHUNKS && head.layout.tail <= TAIL_PIECES).then_some(head)
    }
}

/// One term's access to the log. Each change returns `false` if the term is over.
#[derive(Debug)]
pub(super) struct LeaderLog {
    store: Arc<dyn CoordinationStore>,
    keys: Keys,
    leader_info: Vec<u8>,
    writer: u64,
    /// The value that the head was last seen to have.
    head: Option<Vec<u8>>,
    /// The serials of the last commit that was sent, and of the last that is known to have landed.
    sent: u64,
    landed: u64,
    layout: Layout,
    /// What the tail's pieces hold.
    tail: Vec<u8>,
    len: usize,
}

impl LeaderLog {
    pub(super) fn new(store: Arc<dyn CoordinationStore>, keys: Keys, leader_info: Vec<u8>) -> Self {
        Self {
            store,
            keys,
            leader_info,
            writer: fastrand::u64(..),
            head: None,
            sent: 0,
            landed: 0,
            layout: Layout::default(),
            tail: Vec::new(),
            len: 0,
        }
    }

    /// Reads what the earlier leaders left, or `None` if a part of that may be missing. `is_whole`
    /// says that the store has lost no write.
    pub(super) async fn load(&mut self, is_whole: bool) -> Result<Option<Vec<u8>>> {
        self.head = self.store.get(&self.keys.head).await?;
        match Head::parse(self.head.as_deref()) {
            Some(head) if is_whole => self.layout = head.layout,
            Some(head) => {
                self.layout = head.layout;
                return Ok(None);
            }
            None => self.layout.has_roster = self.store.get(&self.keys.log).await?.is_some(),
        }
        let store = &self.store;
        let pieces: Vec<_> = stream::iter(self.layout.pieces(&self.keys))
            .map(|key| async move { store.get(&key).await })
            .buffered(PARALLEL_READS)
            .try_collect()
            .await?;
        let Some(pieces) = pieces.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        self.tail = pieces[pieces.len() - self.layout.tail..].concat();
        let log = pieces.concat();
        self.len = log.len();
        Ok(Some(log))
    }

    /// Writes a key beside the log, provided that the store has lost no change of this term.
    pub(super) async fn set(&mut self, key: &str, value: &[u8]) -> Result<bool> {
        self.commit(self.layout, &[(key, Some(value))]).await
    }

    pub(super) async fn write(&mut self, bytes: &[u8]) -> Result<bool> {
        check_size("a write of the leaders' log", bytes.len(), MAX_WRITE_BYTES)?;
        let outdated = Layout {
            tail: TAIL_PIECES,
            ..self.layout
        };
        if !self.add_chunks(self.layout.other_side(), bytes).await? {
            return Ok(false);
        }
        self.len = bytes.len();
        if let Err(error) = self.delete(outdated).await {
            tracing::debug!(%error, "the last log's pieces are left to be overwritten");
        }
        Ok(true)
    }

    pub(super) async fn append(&mut self, bytes: &[u8]) -> Result<bool> {
        check_size(
            "an append to the leaders' log",
            bytes.len(),
            MAX_APPEND_BYTES,
        )?;
        check_size("the leaders' log", self.len + bytes.len(), MAX_LOG_BYTES)?;
        let mut layout = self.layout;
        if layout.tail < TAIL_PIECES && self.tail.len() + bytes.len() <= CHUNK_BYTES {
            let key = layout.tail_key(&self.keys, layout.tail);
            layout.tail += 1;
            if !self.commit(layout, &[(&key, Some(bytes))]).await? {
                return Ok(false);
            }
            self.layout = layout;
            self.tail.extend_from_slice(bytes);
        } else {
            let merged = [&self.tail, bytes].concat();
            if !self.add_chunks(layout, &merged).await? {
                return Ok(false);
            }
        }
        self.len += bytes.len();
        Ok(true)
    }

    /// Makes the log the chunks of `layout`, followed by `bytes`.
    async fn add_chunks(&mut self, mut layout: Layout, mut bytes: &[u8]) -> Result<bool> {
        layout.tail = 0;
        loop {
            let (chunk, rest) = bytes.split_at(bytes.len().min(CHUNK_BYTES));
            let key = layout.chunk_key(&self.keys, layout.chunks);
            layout.chunks += 1;
            let shown = if rest.is_empty() { layout } else { self.layout };
            if !self.commit(shown, &[(&key, Some(chunk))]).await? {
                return Ok(false);
            }
            if rest.is_empty() {
                self.layout = layout;
                self.tail.clear();
                return Ok(true);
            }
            bytes = rest;
        }
    }

    async fn delete(&mut self, outdated: Layout) -> Result<()> {
        for keys in outdated.pieces(&self.keys).chunks(DELETES_PER_COMMIT) {
            let deletes: Vec<_> = keys.iter().map(|key| (key.as_str(), None)).collect();
            self.commit(self.layout, &deletes).await?;
        }
        Ok(())
    }

    async fn commit(&mut self, layout: Layout, changes: &[Change<'_>]) -> Result<bool> {
        loop {
            self.sent += 1;
            let head = Head {
                writer: self.writer,
                serial: self.sent,
                layout,
            };
            let head = serde_json::to_vec(&head).expect("numbers are valid JSON");
            let when = [
                Condition::equals(&self.keys.leader, &self.leader_info),
                Condition::unchanged(&self.keys.head, self.head.as_deref()),
            ];
            let changes = [changes, &[(&self.keys.head, Some(&head))]].concat();
            if self.store.commit(&when, &changes).await? {
                (self.head, self.landed) = (Some(head), self.sent);
                return Ok(true);
            }
            // Unless a commit landed whose answer was lost, another master has led or the store has
            // gone back in time.
            let found = self.store.get(&self.keys.head).await?;
            let is_intact = Head::parse(found.as_deref())
                .is_some_and(|head| head.writer == self.writer && head.serial >= self.landed);
            if !is_intact {
                return Ok(false);
            }
            match self.store.get(&self.keys.leader).await? {
                Some(leader_info) if leader_info == self.leader_info => {}
                Some(_) => return Ok(false),
                // The next renewal takes it back, or ends the term.
                None => return Err(Error::unavailable("of the election", "the lease has ended")),
            }
            self.head = found;
        }
    }
}

fn check_size(what: &str, bytes: usize, limit: usize) -> Result<()> {
    if bytes > limit {
        return Err(Error::invalid_argument(format!(
            "{what} has {bytes} bytes, but may have at most {limit}"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_that_counts_too_many_pieces_is_not_believed() {
        let is_believed = |chunks, tail| {
            let layout = Layout {
                chunks,
                tail,
                ..Layout::default()
            };
            let head = Head {
                writer: 1,
                serial: 1,
                layout,
            };
            Head::parse(Some(&serde_json::to_vec(&head).unwrap())).is_some()
        };
        assert!(is_believed(MAX_CHUNKS, TAIL_PIECES));
        assert!(!is_believed(usize::MAX, 0) && !is_believed(0, usize::MAX));
    }
}
