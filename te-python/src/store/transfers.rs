//! The calls that move bytes: from Python's lists to buffers, and from outcomes to numbers.

use std::sync::Arc;

use store_client::{Buffers, Error, Outcome, Result};
use tokio::task::spawn_blocking;
use transfer_engine::Buffer;

use super::{
    arguments::{Keys, Lists, PutSettings, Ranges, check_count, check_shape, invalid},
    codes::{PerKey, each},
    connection::Call,
    values::Part,
};

/// The address, the size and the offset in the value of each buffer of each key.
type AtOffsets = (Lists<u64>, Lists<usize>, Lists<usize>);

/// The positions of the keys that have a bad address, and why.
type Refused = Vec<(usize, Error)>;

pub(super) async fn get_values(call: Call, keys: Keys) -> PerKey<Vec<u8>> {
    Ok(call.store.staging.batch_get(&keys.to_vec()).await)
}

pub(super) async fn put_values(
    call: Call,
    keys: Keys,
    values: Arc<Lists<Part>>,
    how: PutSettings,
) -> PerKey<i64> {
    let (options, keys) = (how.options(&call.store, keys.len())?, keys.to_vec());
    let stored = call.store.staging.batch_put(&keys, &values, &options);
    each(stored.await?, |_| 0)
}

/// The length of each key's value.
pub(super) async fn get(call: Call, keys: Keys, ranges: Ranges) -> PerKey<i64> {
    ranges.check(keys.len())?;
    let (targets, refused) = lend(&keys, |at| buffers(&call, &ranges, at));
    let outcomes = call.client().batch_get(&keys.to_vec(), targets).await;
    merge(outcomes, refused, |found| found.len as i64)
}

pub(super) async fn put(call: Call, keys: Keys, ranges: Ranges, how: PutSettings) -> PerKey<i64> {
    let options = how.options(&call.store, keys.len())?;
    ranges.check(keys.len())?;
    let (values, refused) = lend(&keys, |at| buffers(&call, &ranges, at));
    let outcomes = (call.client().batch_put(&keys.to_vec(), values, &options)).await;
    merge(outcomes, refused, |_| 0)
}

/// The size of each range that was read. A key is named once for each of its ranges.
pub(super) async fn get_ranges(
    call: Call,
    keys: Keys,
    ranges: Vec<(u64, usize, usize)>,
) -> PerKey<i64> {
    check_count(keys.len(), [ranges.len()])?;
    let (mut results, mut reads) = (Vec::new(), Vec::new());
    for (at, (addr, len, offset)) in ranges.into_iter().enumerate() {
        let buffer = call.buffer(addr, len);
        let read = buffer.map(|buffer| reads.push((keys.get(at), offset, buffer)));
        results.push(read.map(|()| len as i64));
    }
    let outcomes = call.client().get_ranges(reads).await;
    for (result, outcome) in results.iter_mut().filter(|it| it.is_ok()).zip(outcomes) {
        *result = outcome.result.and(result.clone());
    }
    Ok(results)
}

/// The bytes read for each key.
pub(super) async fn read_ranges(call: Call, keys: Keys, ranges: AtOffsets) -> PerKey<i64> {
    check_count(keys.len(), [ranges.0.len(), ranges.1.len(), ranges.2.len()])?;
    check_shape(&ranges.0, &ranges.1).and(check_shape(&ranges.0, &ranges.2))?;
    let (mut targets, refused) = lend(&keys, |at| at_offsets(&call, &ranges, at));
    (targets.iter_mut()).for_each(|it| it.retain(|(buffer, _)| !buffer.is_empty()));
    let outcomes = call.reads.batch_read(&keys.to_vec(), targets).await;
    merge(outcomes, refused, |found| found.len as i64)
}

pub(super) async fn begin_puts(
    call: Call,
    keys: Keys,
    sizes: Vec<usize>,
    how: PutSettings,
) -> PerKey<i64> {
    check_count(keys.len(), [sizes.len()])?;
    let options = how.options(&call.store, keys.len())?;
    let values = Vec::from_iter(keys.to_vec().into_iter().zip(sizes));
    each(call.puts.begin(&values, &options).await, |()| 0)
}

/// The bytes written for each key.
pub(super) async fn write_ranges(call: Call, keys: Keys, ranges: AtOffsets) -> PerKey<i64> {
    check_count(keys.len(), [ranges.0.len(), ranges.1.len(), ranges.2.len()])?;
    let sources = Vec::from_iter((0..keys.len()).map(|at| at_offsets(&call, &ranges, at)));
    let sessions = call.puts.clone();
    let write = move |(at, ranges): (usize, Result<Vec<(Buffer, usize)>>)| {
        let ranges = ranges?;
        sessions.write(keys.get(at), &ranges)?;
        Ok(ranges.iter().map(|(buffer, _)| buffer.len() as i64).sum())
    };
    let written = spawn_blocking(|| sources.into_iter().enumerate().map(write).collect());
    written.await.or(Err(Error::Closed))
}

fn buffers(call: &Call, ranges: &Ranges, at: usize) -> Result<Buffers> {
    let pieces = ranges.of(at).filter(|&(_, len)| len > 0);
    pieces.map(|(addr, len)| call.buffer(addr, len)).collect()
}

fn at_offsets(call: &Call, ranges: &AtOffsets, at: usize) -> Result<Vec<(Buffer, usize)>> {
    let (addrs, sizes, offsets) = (&ranges.0[at], &ranges.1[at], &ranges.2[at]);
    if addrs.len() != sizes.len() || addrs.len() != offsets.len() {
        return Err(invalid("each address needs one size and one offset"));
    }
    let pieces = addrs.iter().zip(sizes).zip(offsets);
    (pieces.map(|((&addr, &len), &offset)| Ok((call.buffer(addr, len)?, offset)))).collect()
}

/// A key with a bad address gets no buffers, so that it fails alone.
fn lend<T: Default>(keys: &Keys, buffers: impl Fn(usize) -> Result<T>) -> (Vec<T>, Refused) {
    let mut refused = Refused::new();
    let lend = |at| (buffers(at).map_err(|error| refused.push((at, error)))).unwrap_or_default();
    ((0..keys.len()).map(lend).collect(), refused)
}

fn merge<T>(outcomes: Vec<Outcome<T>>, refused: Refused, number: fn(T) -> i64) -> PerKey<i64> {
    let mut results = Vec::from_iter(outcomes.into_iter().map(|it| it.result.map(number)));
    for (at, error) in refused {
        results[at] = Err(error);
    }
    Ok(results)
}
