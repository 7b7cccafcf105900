//! Puts and gets of Python's `bytes`, which pass through the staging memory a wave at a time.

use std::{collections::VecDeque, sync::Arc};

use store_client::{Buffers, Error, Result};

use super::{
    arguments::{Keys, PutSettings, check_count},
    codes::PerKey,
    connection::Call,
    values::Part,
};

/// The room that a get offers a value of unknown length. A longer one costs a second lookup.
const FIRST_GUESS_BYTES: usize = 64 << 10;

/// How often a get makes more room for a value that upserts keep lengthening.
const MAX_REGROWTHS: u8 = 8;

/// Stores each key's parts, laid end to end. An empty or oversized value stops the whole batch.
pub(super) async fn put(
    call: Call,
    keys: Keys,
    values: Arc<Vec<Vec<Part>>>,
    how: PutSettings,
) -> PerKey<i64> {
    let (staging, keys) = (&call.connection.staging, keys.to_vec());
    check_count(keys.len(), [values.len()])?;
    how.check(keys.len())?;
    let len_of = |parts: &Vec<Part>| parts.iter().map(|part| part.bytes().len()).sum();
    let lens: Vec<usize> = values.iter().map(len_of).collect();
    for (key, &len) in keys.iter().zip(&lens) {
        match (key.len(), len) {
            (0, _) => return Err(Error::InvalidKey),
            (_, 0) => return Err(Error::EmptyValue),
            _ => staging.check(len)?,
        }
    }

    let mut results = Vec::with_capacity(keys.len());
    while results.len() < keys.len() {
        let first = results.len();
        let mut staged = staging.take(lens[first..].iter().copied()).await?;
        for (buffers, parts) in staged.iter_mut().zip(&values[first..]) {
            copy_in(buffers, parts)?;
        }
        let wave = first..first + staged.len();
        let options = how.options(&call, wave.clone());
        for outcome in call.client().batch_put(&keys[wave], staged, &options).await {
            results.push(outcome.result.map(|_| 0));
        }
        if let Some(error) = results[first..].iter().find_map(master_failure) {
            results.resize(keys.len(), Err(error));
        }
    }
    Ok(results)
}

pub(super) async fn get(call: Call, keys: Keys) -> PerKey<Vec<u8>> {
    struct Wanted {
        at: usize,
        len: usize,
        regrowths: u8,
    }
    let staging = &call.connection.staging;
    let len = FIRST_GUESS_BYTES.min(staging.share() / keys.len().max(1));
    let guess = |at| Wanted {
        at,
        len,
        regrowths: 0,
    };
    let mut open: VecDeque<_> = (0..keys.len()).map(guess).collect();
    let mut results = vec![Err(Error::NotFound); keys.len()];
    while !open.is_empty() {
        let targets = staging.take(open.iter().map(|it| it.len)).await?;
        let wave: Vec<_> = open.drain(..targets.len()).collect();
        let names: Vec<_> = wave.iter().map(|it| keys.get(it.at)).collect();
        let outcomes = call.client().batch_get(&names, targets).await;
        let failure = outcomes.iter().find_map(|it| master_failure(&it.result));

        for (mut wanted, outcome) in wave.into_iter().zip(outcomes) {
            match outcome.result {
                Ok(found) => results[wanted.at] = copy_out(&outcome.buffers, found.len),
                Err(Error::TargetTooSmall { needed, .. }) if wanted.regrowths < MAX_REGROWTHS => {
                    (wanted.len, wanted.regrowths) = (needed as usize, wanted.regrowths + 1);
                    match staging.check(wanted.len) {
                        Ok(()) => open.push_back(wanted),
                        Err(error) => results[wanted.at] = Err(error),
                    }
                }
                Err(error) => results[wanted.at] = Err(error),
            }
        }
        if let Some(error) = failure {
            (open.drain(..)).for_each(|it| results[it.at] = Err(error.clone()));
        }
    }
    Ok(results)
}

/// An error that each later wave would only wait a whole timeout for.
fn master_failure<T>(result: &Result<T>) -> Option<Error> {
    let is_masters =
        |it: &&_| matches!(it, Error::MasterUnreachable { .. } | Error::TimedOut { .. });
    result.as_ref().err().filter(is_masters).cloned()
}

/// Fills `buffers` from `parts`, which together are as long.
fn copy_in(buffers: &mut Buffers, parts: &[Part]) -> Result<()> {
    let (mut at, mut offset) = (0, 0);
    for mut rest in parts.iter().map(Part::bytes) {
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
