//! The numbers by which Mooncake's interfaces report errors.

use transfer_engine::TransferError;

use super::config::OpenError;
use crate::Error;

const INTERNAL_ERROR: i64 = -1;
const NO_AVAILABLE_HANDLE: i64 = -200;
const INVALID_PARAMS: i64 = -600;
const OBJECT_NOT_FOUND: i64 = -704;
const OBJECT_ALREADY_EXISTS: i64 = -705;
const OBJECT_HAS_LEASE: i64 = -706;
const LEASE_EXPIRED: i64 = -707;
const TRANSFER_FAIL: i64 = -800;
const RPC_FAIL: i64 = -900;
const RPC_TIMEOUT: i64 = -901;
const TASK_NOT_FOUND: i64 = -1400;
const TASK_PENDING_LIMIT_EXCEEDED: i64 = -1401;
const TENANT_QUOTA_EXCEEDED: i64 = -1700;

/// The code for a failed call or key.
pub fn of_call(error: &Error) -> i64 {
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
        | Error::InSession
        | Error::SessionFull
        | Error::TooLongToStage { .. }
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
        Error::Closed => INTERNAL_ERROR,
    }
}

/// The code for a failure to start an engine or to register memory.
pub fn of_engine(error: &transfer_engine::Error) -> i64 {
    match error {
        transfer_engine::Error::Transfer(error) if is_callers_fault(error) => INVALID_PARAMS,
        transfer_engine::Error::NoMaster { .. } => RPC_FAIL,
        _ => INTERNAL_ERROR,
    }
}

/// The code for a store that did not open.
pub fn of_open(error: &OpenError) -> i64 {
    use store_donor::Error::{Disk, Memory};
    match error {
        OpenError::Setting(_) | OpenError::Donor(Disk { .. }) => INVALID_PARAMS,
        OpenError::Engine(error) | OpenError::Donor(Memory(error)) => of_engine(error),
        OpenError::Client(error) => of_call(error),
        OpenError::Node(_) | OpenError::Donor(_) => RPC_FAIL,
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
