//! Writing values in ranges, over several calls.
//!
//! A value is put together in the client's memory, and the store sees one ordinary put of it. So
//! what was not written is zeros, a writer that dies holds nothing, and the put can start again on
//! another donor or under another master.

use std::fmt;
use std::sync::Arc;

use hashbrown::HashMap;
use store_protocol::Keys;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use transport_core::Buffer;

use crate::registration::Registration;
use crate::{Client, Error, PutOptions, Result, Stored};

/// The unit in which sessions count against their limit.
const PAGE_BYTES: usize = 4096;

/// The value of one key, between [`Client::begin_puts`] and [`Client::end_puts`]. It starts as
/// zeros. Dropping it revokes the put.
#[must_use = "dropping it revokes the put"]
pub struct PutSession {
    key: Box<[u8]>,
    value: Buffer,
    batch: Arc<Begun>,
    /// Its position in that batch.
    at: usize,
}

/// What the sessions that were begun together share, until the last of them is gone.
struct Begun {
    options: PutOptions,
    _memory: Registration,
    _room: Vec<OwnedSemaphorePermit>,
}

/// The memory that a client's put sessions may still take.
pub(crate) struct Room(Arc<Semaphore>);

impl Client {
    /// Begins a put for each key, of a value of the length beside it.
    ///
    /// A key that has a value fails as [`Error::Exists`], unless the put is to
    /// [replace](PutOptions::replace) it. Nothing is reserved in the store before the end.
    pub async fn begin_puts(
        &self,
        values: &[(impl AsRef<[u8]>, usize)],
        options: &PutOptions,
    ) -> Vec<Result<PutSession>> {
        let all_fail = |error: Error| values.iter().map(|_| Err(error.clone())).collect();
        if let Err(error) = options.check(values.len()) {
            return all_fail(error);
        }
        let keys: Vec<_> = values.iter().map(|(key, _)| key.as_ref()).collect();
        let (mut room, mut total) = (Vec::new(), 0);
        let admit = |((key, len), has_value): (&(_, usize), Result<bool>)| {
            let key: &[u8] = AsRef::as_ref(key);
            if !Keys::is_valid(key) {
                return Err(Error::InvalidKey);
            } else if *len == 0 {
                return Err(Error::EmptyValue);
            } else if has_value? && !options.replaces() {
                return Err(Error::Exists);
            }
            room.push(self.0.session_room.take(len.saturating_add(key.len()))?);
            total += len;
            Ok((Box::from(key), *len))
        };
        let found = self.batch_probe(&keys).await;
        let admitted: Vec<_> = values.iter().zip(found).map(admit).collect();
        if total == 0 {
            return admitted
                .into_iter()
                .filter_map(Result::err)
                .map(Err)
                .collect();
        }

        let (memory, mut rest) = match Registration::allocate(&self.0, total).await {
            Ok(allocated) => allocated,
            Err(error) => return all_fail(Error::NoSessionMemory(error.to_string())),
        };
        let batch = Arc::new(Begun {
            options: options.clone(),
            _memory: memory,
            _room: room,
        });
        let begin = |(at, admitted): (usize, Result<_>)| {
            admitted.map(|(key, len)| PutSession {
                key,
                value: rest.split_to(len),
                batch: batch.clone(),
                at,
            })
        };
        admitted.into_iter().enumerate().map(begin).collect()
    }

    /// Stores the value of each session, with the options that it was begun with. Those that were
    /// begun together are one [`batch_put`](Self::batch_put), and dropping this future does the same.
    pub async fn end_puts(
        &self,
        sessions: impl IntoIterator<Item = PutSession>,
    ) -> Vec<Result<Stored>> {
        let (mut batches, mut known) = (Vec::<Vec<_>>::new(), HashMap::new());
        let mut results = Vec::new();
        for session in sessions {
            let batch = Arc::as_ptr(&session.batch).addr();
            let nth = *known.entry(batch).or_insert(batches.len());
            batches.resize_with(known.len(), Vec::new);
            batches[nth].push((results.len(), session));
            results.push(Err(Error::Lapsed));
        }
        for mut fellows in batches {
            fellows.sort_unstable_by_key(|(_, it)| it.at);
            // It keeps the memory registered.
            let batch = fellows[0].1.batch.clone();
            let split = |(nth, it): (_, PutSession)| (nth, it.at, it.key, it.value);
            let (nths, positions, keys, values): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
                fellows.into_iter().map(split).collect();
            let options = batch.options.select(&positions);
            let outcomes = self.batch_put(&keys, values, &options).await;
            for (nth, outcome) in nths.into_iter().zip(outcomes) {
                results[nth] = outcome.result;
            }
        }
        results
    }
}

impl PutSession {
    /// Copies each buffer to the offset beside it in the value, or none if one ends past that.
    /// On a device this blocks, as [`Buffer::copy_out`] does.
    pub fn write(&mut self, ranges: &[(Buffer, usize)]) -> Result<()> {
        let value = self
            .value
            .bytes_mut()
            .expect("the memory is local and ours");
        let end = |(buffer, offset): &(Buffer, usize)| offset.saturating_add(buffer.len());
        if ranges.iter().any(|range| end(range) > value.len()) {
            let object_len = value.len() as u64;
            return Err(Error::InvalidRange { object_len });
        }
        for (buffer, offset) in ranges {
            buffer.copy_out(0, &mut value[*offset..][..buffer.len()])?;
        }
        Ok(())
    }
}

impl fmt::Debug for PutSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PutSession")
            .field("len", &self.value.len())
            .finish_non_exhaustive()
    }
}

impl Room {
    pub(crate) fn new(bytes: usize) -> Self {
        Self(Arc::new(Semaphore::new(bytes / PAGE_BYTES)))
    }

    fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let pages = u32::try_from(bytes.div_ceil(PAGE_BYTES)).ok();
        let permit = pages.and_then(|pages| self.0.clone().try_acquire_many_owned(pages).ok());
        permit.ok_or_else(|| Error::NoSessionMemory("the open ones are at their limit".into()))
    }
}
