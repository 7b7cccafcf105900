//! Mooncake's return codes, and the log of their causes.

use std::mem;

use pyo3::prelude::*;
use store_client::{Error, Result};
use tracing::Level;
use transfer_engine::TransferError;

use super::arguments::Keys;
use crate::logging;

const INTERNAL_ERROR: i64 = -1;
const NO_AVAILABLE_HANDLE: i64 = -200;
pub(super) const INVALID_PARAMS: i64 = -600;
const OBJECT_NOT_FOUND: i64 = -704;
const OBJECT_ALREADY_EXISTS: i64 = -705;
const OBJECT_HAS_LEASE: i64 = -706;
const LEASE_EXPIRED: i64 = -707;
const TRANSFER_FAIL: i64 = -800;
pub(super) const RPC_FAIL: i64 = -900;
const RPC_TIMEOUT: i64 = -901;
const TASK_NOT_FOUND: i64 = -1400;
const TASK_PENDING_LIMIT_EXCEEDED: i64 = -1401;
const TENANT_QUOTA_EXCEEDED: i64 = -1700;

/// How much of a key a log record shows.
const LOGGED_KEY_BYTES: usize = 200;

/// A result for each key, or the one error of them all.
pub(super) type PerKey<T> = Result<Vec<Result<T>>>;

/// The caller's mistake.
pub(super) fn invalid(reason: impl Into<String>) -> Error {
    TransferError::Invalid(reason.into()).into()
}

pub(super) fn code(error: &Error) -> i64 {
    match error {
        Error::NotFound => OBJECT_NOT_FOUND,
        Error::Exists => OBJECT_ALREADY_EXISTS,
        Error::Leased => OBJECT_HAS_LEASE,
        Error::NoSpace | Error::IndexFull | Error::NoSessionMemory(_) => NO_AVAILABLE_HANDLE,
        Error::OverQuota => TENANT_QUOTA_EXCEEDED,
        Error::NoSuchTask => TASK_NOT_FOUND,
        Error::TooManyTasks => TASK_PENDING_LIMIT_EXCEEDED,
        Error::InvalidAddress(_)
        | Error::InvalidSegment { .. }
        | Error::InvalidKey
        | Error::EmptyValue
        | Error::InvalidReplicas
        | Error::InvalidPin
        | Error::TooManyPreferred
        | Error::InvalidGroups
        | Error::GroupFull
        | Error::InvalidPattern { .. }
        | Error::NotInSession
        | Error::InvalidRange { .. }
        | Error::TargetTooSmall { .. }
        | Error::BatchMismatch { .. }
        | Error::BatchTooLarge => INVALID_PARAMS,
        Error::MasterUnreachable { .. } | Error::Refused { .. } => RPC_FAIL,
        // After either, the change may have been made.
        Error::TimedOut { .. } | Error::Unconfirmed => RPC_TIMEOUT,
        Error::Lapsed | Error::VersionGone => LEASE_EXPIRED,
        Error::Transfer(error) if is_callers_fault(error) => INVALID_PARAMS,
        Error::Transfer(_) => TRANSFER_FAIL,
        _ => INTERNAL_ERROR,
    }
}

/// The code for a failure to start an engine or to register memory.
pub(super) fn engine_code(error: &transfer_engine::Error) -> i64 {
    match error {
        transfer_engine::Error::Transfer(error) if is_callers_fault(error) => INVALID_PARAMS,
        transfer_engine::Error::NoMaster { .. } => RPC_FAIL,
        _ => INTERNAL_ERROR,
    }
}

fn is_callers_fault(error: &TransferError) -> bool {
    matches!(
        error,
        TransferError::Invalid(_)
            | TransferError::NotRegistered { .. }
            | TransferError::OutOfBounds { .. }
            | TransferError::Overlap { .. }
    )
}

/// The number that a call gives, or its error's code.
pub(super) fn number(py: Python<'_>, call: &str, result: Result<i64>) -> PyResult<i64> {
    result.or_else(|error| logging::failed(py, call, code(&error), error))
}

/// The number that a call gives for each key, or its error's code.
pub(super) fn numbers(
    py: Python<'_>,
    call: &str,
    keys: &Keys,
    results: PerKey<i64>,
) -> PyResult<Vec<i64>> {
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
            let code = logging::failed(py, call, code(&error), error)?;
            return Ok((0..keys.len()).map(|_| show(Err(code))).collect());
        }
    };
    let mut kinds = Vec::new();
    let shown = results.into_iter().enumerate();
    let shown =
        shown.map(|(at, result)| show(result.map_err(|error| tally(&mut kinds, at, error))));
    let shown = shown.collect();
    for kind in kinds {
        kind.log(py, call, keys)?;
    }
    Ok(shown)
}

/// The keys of a batch that failed in one way.
struct Kind {
    first: usize,
    error: Error,
    count: usize,
}

fn tally(kinds: &mut Vec<Kind>, at: usize, error: Error) -> i64 {
    let class = |error: &Error| match error {
        Error::Transfer(inner) => (mem::discriminant(error), Some(mem::discriminant(inner))),
        _ => (mem::discriminant(error), None),
    };
    let code = code(&error);
    match (kinds.iter_mut()).find(|kind| class(&kind.error) == class(&error)) {
        Some(kind) => kind.count += 1,
        None => kinds.push(Kind {
            first: at,
            error,
            count: 1,
        }),
    }
    code
}

impl Kind {
    fn log(&self, py: Python<'_>, call: &str, keys: &Keys) -> PyResult<()> {
        let level = match self.error {
            Error::NotFound | Error::Exists => Level::DEBUG,
            _ => Level::ERROR,
        };
        let key = keys.get(self.first);
        let message = format_args!(
            "{call} fails with {} for {} of {} keys, first {:?}: {}",
            code(&self.error),
            self.count,
            keys.len(),
            String::from_utf8_lossy(&key[..key.len().min(LOGGED_KEY_BYTES)]),
            self.error
        );
        logging::log(py, level, message)
    }
}
