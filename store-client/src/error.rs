use std::time::Duration;

use store_protocol::limits::{
    MAX_FRAME_BYTES, MAX_GROUP_MEMBERS, MAX_KEY_BYTES, MAX_PREFERRED, MAX_REPLICAS,
};
use store_protocol::{Reason, Refusal, Status};

/// The keys from which a read session takes no further ones.
pub(crate) const MAX_SESSION_KEYS: usize = 1 << 20;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a key failed. An error of a whole batch is given for each of its keys.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The key has no value, or its put has not finished.
    #[error("the key has no value")]
    NotFound,

    /// A lease keeps the object from an unforced remove.
    #[error("the object is leased; wait for the lease to end, or force the remove")]
    Leased,

    /// No donor can make room for the value.
    #[error(
        "no donor has room: there is none, all are too small, their objects are leased or pinned, \
         or the master's settings keep them"
    )]
    NoSpace,

    /// The master has quotas, and the value does not fit the tenant's.
    #[error(
        "the tenant has no quota, or the value does not fit it beside leased and pinned objects; \
         set or raise the quota at the master"
    )]
    OverQuota,

    /// The master holds as many objects as it may.
    #[error("the master's index is full; remove objects, or raise its limit")]
    IndexFull,

    /// The key is empty or too long.
    #[error("a key has 1 to {MAX_KEY_BYTES} bytes")]
    InvalidKey,

    /// The buffers of a put hold no bytes.
    #[error("a value cannot be empty")]
    EmptyValue,

    /// The replica count is out of range.
    #[error("a put makes 1 to {MAX_REPLICAS} copies")]
    InvalidReplicas,

    /// A soft pin is too long.
    #[error("a soft pin lasts at most 24 h")]
    InvalidPin,

    /// A put prefers too many segments.
    #[error("a put prefers at most {MAX_PREFERRED} segments")]
    TooManyPreferred,

    /// A put has more group ids than keys, or fewer, or one that is too long.
    #[error("a put with groups needs one id for each key, of at most {MAX_KEY_BYTES} bytes")]
    InvalidGroups,

    /// The key's group has as many members as it may.
    #[error("a group has at most {MAX_GROUP_MEMBERS} objects")]
    GroupFull,

    /// A pattern is not a regular expression, or is past its limits.
    #[error("cannot use the pattern: {reason}")]
    InvalidPattern {
        /// What is wrong with it.
        reason: String,
    },

    /// No session has the key: none was begun with it, it has ended, or it found no value.
    #[error("the key is in no session; start one for it first")]
    NotInSession,

    /// [`PutSessions`](crate::PutSessions) has a session for the key.
    #[error("the key is in a put session already")]
    InSession,

    /// A [`ReadSession`](crate::ReadSession) takes no further keys.
    #[error("{MAX_SESSION_KEYS} keys are in a read session; end it for some")]
    SessionFull,

    /// A value does not fit a [`Staging`](crate::Staging).
    #[error(
        "the value has {len} bytes and the staging memory's local_buffer_size is {capacity}; \
         raise that, or use a call that takes your own memory"
    )]
    TooLongToStage {
        /// The value's length.
        len: usize,
        /// The most that fits.
        capacity: usize,
    },

    /// A put session was to begin for a key that has a value.
    #[error("the key has a value already")]
    Exists,

    /// A put session is past [`put_session_bytes`](crate::Config::put_session_bytes), or its
    /// memory cannot be had.
    #[error("no memory for another put session: {0}; end or revoke some")]
    NoSessionMemory(String),

    /// A range ends past the end of the object, or a session's read asks for no bytes.
    #[error("no range may end past the object's {object_len} bytes, and a read takes at least one")]
    InvalidRange {
        /// The object's length.
        object_len: u64,
    },

    /// The value that a read session began with was replaced, removed or lost.
    #[error("the value that the read session began with is gone; begin another")]
    VersionGone,

    /// The buffers of a get are shorter than the object.
    #[error("the object has {needed} bytes and its buffers only {given}")]
    TargetTooSmall {
        /// The object's length.
        needed: u64,
        /// The length of the buffers together.
        given: usize,
    },

    /// A copy or a move names segments that it cannot use.
    #[error("cannot copy or move the object: {reason}")]
    InvalidSegment {
        /// What is wrong with them.
        reason: String,
    },

    /// The task is another tenant's or an earlier master's, or finished too many tasks ago.
    #[error("the master knows no such task")]
    NoSuchTask,

    /// The master has as many pending tasks as it may.
    #[error("too many tasks are pending; try again later, or raise the master's limit")]
    TooManyTasks,

    /// A batch has more keys than buffers, or fewer.
    #[error("the batch has {keys} keys but buffers for {buffers}")]
    BatchMismatch {
        /// How many keys were given.
        keys: usize,
        /// How many objects' buffers were given.
        buffers: usize,
    },

    /// A call to the master is too long, even with its batch cut into parts.
    #[error("a call to the master has at most {MAX_FRAME_BYTES} bytes")]
    BatchTooLarge,

    /// The master's address cannot be understood, or needs a feature that this build lacks.
    #[error(transparent)]
    InvalidAddress(transfer_engine::metadata::Error),

    /// The master is dead, frozen, cut off or rebuilding its index, and the call waits no longer.
    #[error("cannot reach the master at {address}: {reason}")]
    MasterUnreachable {
        /// The master's address as it was given, less any password.
        address: String,
        /// Which of these it is, as far as the client can tell.
        reason: String,
    },

    /// The master did not answer. A put or a remove may have taken effect all the same.
    #[error("no answer within {after:?}: the master is stalled, or waits for room or for a donor")]
    TimedOut {
        /// The deadline.
        after: Duration,
    },

    /// The master could not make a remove or a replacement safe against donors that it is cut off from.
    #[error(
        "the master is cut off from donors that may hold the old value, so the change may or may \
         not last; try again"
    )]
    Unconfirmed,

    /// The master turned the call down, or its answer made no sense.
    #[error("the master did not carry out the call: {reason}")]
    Refused {
        /// What it said.
        reason: String,
    },

    /// The bytes could not be moved to or from any donor that was tried.
    #[error(transparent)]
    Transfer(#[from] transport_core::Error),

    /// The call was too slow for its guard or reservation, time after time. It may be tried again.
    #[error("the transfer outlived its hold on the donor's memory; try again")]
    Lapsed,

    /// The runtime that the client was connected on has shut down, and took the buffers along.
    #[error("the client's runtime has shut down")]
    Closed,
}

impl Error {
    /// The error for a status that the call has no other use for.
    pub(crate) fn from_status(status: Status) -> Self {
        match status {
            Status::NotFound => Self::NotFound,
            Status::NoSpace => Self::NoSpace,
            Status::OverQuota => Self::OverQuota,
            Status::Leased => Self::Leased,
            Status::InvalidKey => Self::InvalidKey,
            Status::EmptyValue => Self::EmptyValue,
            Status::IndexFull => Self::IndexFull,
            Status::GroupFull => Self::GroupFull,
            Status::Unknown
            | Status::Done
            | Status::Exists
            | Status::Again
            | Status::Loading
            | Status::Declined => Self::Refused {
                reason: format!("the status {status:?} does not fit the call"),
            },
        }
    }

    pub(crate) fn from_refusal(refusal: &Refusal) -> Self {
        match refusal.reason() {
            Reason::Revoked => Self::Lapsed,
            Reason::Unconfirmed => Self::Unconfirmed,
            Reason::NoSuchKey => Self::NotFound,
            Reason::InvalidSegment => Self::InvalidSegment {
                reason: refusal.detail.clone(),
            },
            Reason::NoSuchTask => Self::NoSuchTask,
            Reason::TooManyTasks => Self::TooManyTasks,
            _ => Self::Refused {
                reason: refusal.to_string(),
            },
        }
    }

    pub(crate) fn unexpected_reply() -> Self {
        Self::Refused {
            reason: "its answer does not fit the call".into(),
        }
    }
}
