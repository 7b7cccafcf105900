//! From results to Mooncake's return codes, and the log of their causes.

use std::mem;

use pyo3::prelude::*;
use store_client::{Error, Result, embedded::codes::of_call};
use tracing::Level;

use super::arguments::Keys;
use crate::logging;

/// How much of a key a log record shows.
const LOGGED_KEY_BYTES: usize = 200;

/// A result for each key, or the one error of them all.
pub(super) type PerKey<T> = Result<Vec<Result<T>>>;

/// A length, a count or a zero for each key, or else its code.
pub(super) type Numbers = PyResult<Vec<i64>>;

pub(super) fn each<T, U>(results: Vec<Result<T>>, show: impl Fn(T) -> U) -> PerKey<U> {
    Ok(results.into_iter().map(|it| it.map(&show)).collect())
}

/// The number that a call gives, or its error's code.
pub(super) fn number(py: Python<'_>, call: &str, result: Result<i64>) -> PyResult<i64> {
    result.or_else(|error| logging::failed(py, call, of_call(&error), error))
}

/// The number that a call gives for each key, or its error's code.
pub(super) fn numbers(py: Python<'_>, call: &str, keys: &Keys, results: PerKey<i64>) -> Numbers {
    convert(py, call, keys, results, |it| it.unwrap_or_else(|code| code))
}

/// Shows each key's value or code as `show` says. Each kind of failure is logged once for the batch.
pub(super) fn convert<T, U>(
    py: Python<'_>,
    call: &str,
    keys: &Keys,
    results: PerKey<T>,
    mut show: impl FnMut(Result<T, i64>) -> U,
) -> PyResult<Vec<U>> {
    let results = match results {
        Ok(results) => results,
        Err(error) => {
            let code = logging::failed(py, call, of_call(&error), error)?;
            return Ok((0..keys.len()).map(|_| show(Err(code))).collect());
        }
    };
    let class = |error: &Error| match error {
        Error::Transfer(inner) => (mem::discriminant(error), Some(mem::discriminant(inner))),
        _ => (mem::discriminant(error), None),
    };
    // For each kind: its first error, where that is, and how many keys have one like it.
    let mut kinds: Vec<(Error, usize, usize)> = Vec::new();
    let mut note = |at, error| {
        let code = of_call(&error);
        match kinds.iter_mut().find(|it| class(&it.0) == class(&error)) {
            Some((.., count)) => *count += 1,
            None => kinds.push((error, at, 1)),
        }
        code
    };
    let results = results.into_iter().enumerate();
    let shown = Vec::from_iter(results.map(|(at, it)| show(it.map_err(|error| note(at, error)))));
    for (error, first, count) in kinds {
        let level = match error {
            Error::NotFound | Error::Exists => Level::DEBUG,
            _ => Level::ERROR,
        };
        let (code, all, key) = (of_call(&error), keys.len(), keys.get(first));
        let key = String::from_utf8_lossy(&key[..key.len().min(LOGGED_KEY_BYTES)]);
        let message = format_args!(
            "{call} fails with {code} for {count} of {all} keys, first {key:?}: {error}"
        );
        logging::log(py, level, message)?;
    }
    Ok(shown)
}
