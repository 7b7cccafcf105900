//! Puts and gets that use the caller's memory in place.

use store_client::{Buffers, Error, Outcome, Result};

use super::{
    arguments::{Keys, PutSettings, Ranges},
    codes::PerKey,
    connection::Call,
};

/// The length of each key's value.
pub(super) async fn get(call: Call, keys: Keys, ranges: Ranges) -> PerKey<i64> {
    let (targets, refused) = lend(&call, &keys, &ranges)?;
    let outcomes = call.client().batch_get(&keys.to_vec(), targets).await;
    Ok(merge(outcomes, refused, |found| found.len as i64))
}

/// Zero for each key that is stored.
pub(super) async fn put(call: Call, keys: Keys, ranges: Ranges, how: PutSettings) -> PerKey<i64> {
    how.check(keys.len())?;
    let (values, refused) = lend(&call, &keys, &ranges)?;
    let (keys, options) = (keys.to_vec(), how.options(&call, 0..keys.len()));
    let outcomes = call.client().batch_put(&keys, values, &options).await;
    Ok(merge(outcomes, refused, |_| 0))
}

/// The positions of the keys that have a bad address, and why.
type Refused = Vec<(usize, Error)>;

/// A key with a bad address gets no buffers, so that it fails alone.
fn lend(call: &Call, keys: &Keys, ranges: &Ranges) -> Result<(Vec<Buffers>, Refused)> {
    ranges.check(keys.len())?;
    let mut refused = Refused::new();
    let buffers = (0..keys.len()).map(|at| {
        let pieces = ranges.of(at).filter(|&(_, len)| len > 0);
        let buffers: Result<_> = pieces.map(|(addr, len)| call.buffer(addr, len)).collect();
        (buffers.map_err(|error| refused.push((at, error)))).unwrap_or_default()
    });
    Ok((buffers.collect(), refused))
}

fn merge<T>(outcomes: Vec<Outcome<T>>, refused: Refused, number: fn(T) -> i64) -> Vec<Result<i64>> {
    let results = outcomes.into_iter().map(|it| it.result.map(number));
    let mut results: Vec<_> = results.collect();
    for (at, error) in refused {
        results[at] = Err(error);
    }
    results
}
