//! Writing values in ranges, over several calls.
//!
//! A value is put together in the client's memory, and the store sees one ordinary put of it. So
//! what was not written is zeros, a writer that dies holds nothing, and the put can start again on
//! another donor or under another master.

use std::fmt;
use std::sync::Arc;

use hashbrown::HashMap;
use store_protocol::Keys;
use tokio::sync::OwnedSemaphorePermit;
use transport_core::Buffer;

use crate::registration::Registration;
use crate::{Client, Error, PutOptions, Result, Stored};

/// The value of one key, between [`Client::begin_puts`] and [`Client::end_puts`]. It starts as
/// zeros. Dropping it revokes the put.
#[must_use = "dropping it revokes the put"]
pub struct PutSession {
    key: Box<[u8]>,
    value: Buffer,
    batch: Arc<SessionBatch>,
    /// Its position in that batch.
    at: usize,
}

/// What the sessions that were begun together share, until the last of them is gone.
struct SessionBatch {
    options: PutOptions,
    _memory: Registration,
    _budget: Vec<OwnedSemaphorePermit>,
}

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
        let (mut permits, mut total) = (Vec::new(), 0);
        let admit = |((key, len), has_value): (&(_, usize), Result<bool>)| {
            let key: &[u8] = AsRef::as_ref(key);
            if !Keys::is_valid(key) {
                return Err(Error::InvalidKey);
            } else if *len == 0 {
                return Err(Error::EmptyValue);
            } else if has_value? && !options.replaces() {
                return Err(Error::Exists);
            }
            permits.push(self.0.session_budget.take(len.saturating_add(key.len()))?);
            total += len;
            Ok((Box::from(key), *len))
        };
        let found = self.batch_probe(&keys).await;
        let admitted: Vec<_> = values.iter().zip(found).map(admit).collect();
        if total == 0 {
            let errors = admitted.into_iter().filter_map(Result::err);
            return errors.map(Err).collect();
        }

        let (memory, mut rest) = match self.0.allocate(total).await {
            Ok(allocated) => allocated,
            Err(error) => return all_fail(Error::NoSessionMemory(error.to_string())),
        };
        let batch = Arc::new(SessionBatch {
            options: options.clone(),
            _memory: memory,
            _budget: permits,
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
        for mut members in batches {
            members.sort_unstable_by_key(|(_, it)| it.at);
            // It keeps the memory registered.
            let batch = members[0].1.batch.clone();
            let split = |(nth, it): (_, PutSession)| (nth, it.at, it.key, it.value);
            let (nths, positions, keys, values): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
                members.into_iter().map(split).collect();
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
