//! Puts and gets of plain bytes, which are copied through registered memory.

use std::collections::VecDeque;
use std::fmt;

use transport_core::BufferPool;

use crate::registration::Registration;
use crate::{Buffers, Client, Error, PutOptions, Result, Stored};

/// A batch takes this share of the memory at a time, unless one value needs more, so that a batch
/// that waits for a frozen donor leaves room for others.
const SHARES: usize = 4;

/// The room that a get offers a value of unknown length. A longer one costs a second lookup.
const FIRST_GUESS_BYTES: usize = 64 << 10;

/// How often a get makes more room for a value that upserts keep lengthening.
const MAX_REGROWTHS: u8 = 8;

/// A client's calls on values that lie in ordinary memory, which RDMA cannot reach.
///
/// Each value is copied once, on the caller's thread, and must fit the pool. A batch may be longer.
/// Calls may run at once, and dropping one's future cancels it as it does the client's own.
pub struct Staging {
    client: Client,
    pool: BufferPool,
    _registration: Option<Registration>,
}

impl Staging {
    /// Registers `pool` with the client's engine, for as long as this exists.
    pub async fn new(client: &Client, pool: BufferPool) -> transfer_engine::Result<Self> {
        let registration = match pool.region() {
            Some(region) => {
                Some(Registration::new(client.engine(), &client.0.runtime, region).await?)
            }
            None => None,
        };
        Ok(Self {
            client: client.clone(),
            pool,
            _registration: registration,
        })
    }

    /// The length of the longest value that can pass.
    pub fn capacity(&self) -> usize {
        self.pool.capacity()
    }

    /// [`Client::batch_put`] of each key's parts, laid end to end.
    ///
    /// An empty key, or a value that is empty or too long, fails the batch before any is stored.
    pub async fn batch_put<Part: AsRef<[u8]>>(
        &self,
        keys: &[impl AsRef<[u8]>],
        values: &[impl AsRef<[Part]>],
        options: &PutOptions,
    ) -> Result<Vec<Result<Stored>>> {
        if keys.len() != values.len() {
            let (keys, buffers) = (keys.len(), values.len());
            return Err(Error::BatchMismatch { keys, buffers });
        }
        options.check(keys.len())?;
        let mut lens = Vec::with_capacity(keys.len());
        for (key, parts) in keys.iter().zip(values) {
            let len = parts.as_ref().iter().map(|it| it.as_ref().len()).sum();
            match (key.as_ref(), len) {
                ([], _) => return Err(Error::InvalidKey),
                (_, 0) => return Err(Error::EmptyValue),
                _ => lens.push(self.check(len)?),
            }
        }

        let mut results = Vec::with_capacity(keys.len());
        while results.len() < keys.len() {
            let first = results.len();
            let mut staged = self.take(lens[first..].iter().copied()).await?;
            for (buffers, parts) in staged.iter_mut().zip(&values[first..]) {
                copy_in(buffers, parts.as_ref())?;
            }
            let part = first..first + staged.len();
            let own =
                (part.len() < keys.len()).then(|| options.select(&Vec::from_iter(part.clone())));
            let put = (self.client).batch_put(&keys[part], staged, own.as_ref().unwrap_or(options));
            results.extend(put.await.into_iter().map(|it| it.result));
            if let Some(error) = results[first..].iter().find_map(master_failure) {
                results.resize(keys.len(), Err(error));
            }
        }
        Ok(results)
    }

    /// [`Client::batch_get`] into new memory, of values whose length need not be known.
    pub async fn batch_get(&self, keys: &[impl AsRef<[u8]>]) -> Vec<Result<Vec<u8>>> {
        let len = FIRST_GUESS_BYTES.min(self.share() / keys.len().max(1));
        // Each key's position, the room that it needs, and how often that has grown.
        let mut open: VecDeque<_> = (0..keys.len()).map(|at| (at, len, 0)).collect();
        let mut results = vec![Err(Error::NotFound); keys.len()];
        while !open.is_empty() {
            let targets = self.take(open.iter().map(|&(_, len, _)| len)).await;
            let targets = targets.expect("each length was checked");
            let part: Vec<_> = open.drain(..targets.len()).collect();
            let names: Vec<_> = part.iter().map(|&(at, ..)| keys[at].as_ref()).collect();
            let outcomes = self.client.batch_get(&names, targets).await;
            let failure = outcomes.iter().find_map(|it| master_failure(&it.result));

            for ((at, _, regrowths), outcome) in part.into_iter().zip(outcomes) {
                match outcome.result {
                    Ok(found) => results[at] = copy_out(&outcome.buffers, found.len),
                    Err(Error::TargetTooSmall { needed, .. }) if regrowths < MAX_REGROWTHS => {
                        match self.check(needed as usize) {
                            Ok(len) => open.push_back((at, len, regrowths + 1)),
                            Err(error) => results[at] = Err(error),
                        }
                    }
                    Err(error) => results[at] = Err(error),
                }
            }
            if let Some(error) = failure {
                (open.drain(..)).for_each(|(at, ..)| results[at] = Err(error.clone()));
            }
        }
        results
    }

    fn share(&self) -> usize {
        self.capacity() / SHARES
    }

    fn check(&self, len: usize) -> Result<usize> {
        match self.capacity() {
            capacity if len > capacity => Err(Error::TooLongToStage { len, capacity }),
            _ => Ok(len),
        }
    }

    /// Room for the first values of these lengths: one at least, and more while they fit a share.
    async fn take(&self, lens: impl Iterator<Item = usize>) -> Result<Vec<Buffers>> {
        let (mut first, mut total) = (Vec::new(), 0);
        for len in lens {
            total += len;
            if !first.is_empty() && total > self.share() {
                break;
            }
            first.push(len);
        }
        Ok(self.pool.take(&first).await?)
    }
}

impl fmt::Debug for Staging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Staging").field(&self.pool).finish()
    }
}

/// An error that the rest of the batch would only wait a whole timeout for again.
fn master_failure<T>(result: &Result<T>) -> Option<Error> {
    let is_masters =
        |it: &&_| matches!(it, Error::MasterUnreachable { .. } | Error::TimedOut { .. });
    result.as_ref().err().filter(is_masters).cloned()
}

/// Fills `buffers` from `parts`, which together are as long.
fn copy_in(buffers: &mut Buffers, parts: &[impl AsRef<[u8]>]) -> Result<()> {
    let (mut at, mut offset) = (0, 0);
    for mut rest in parts.iter().map(AsRef::as_ref) {
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(buffers[at].len() - offset));
            buffers[at].copy_in(offset, piece)?;
            offset += piece.len();
            if offset == buffers[at].len() {
                (at, offset) = (at + 1, 0);
            }
        }
    }
    Ok(())
}

fn copy_out(buffers: &Buffers, len: usize) -> Result<Vec<u8>> {
    let (mut bytes, mut start) = (vec![0; len], 0);
    for buffer in buffers.iter() {
        let end = len.min(start + buffer.len());
        buffer.copy_out(0, &mut bytes[start..end])?;
        start = end;
    }
    Ok(bytes)
}
