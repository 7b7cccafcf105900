//! The two kinds of frame.

use crate::{
    Ack, CallRef, ClearReplicas, Exists, Fetched, Heartbeat, Hello, Join, Joined, Leave, Left,
    Located, Lookup, Orders, Ping, Pong, PutEnd, PutStart, Remove, Report, ReportQuery, StartTask,
    Statuses, Sweep, Swept, Synced, TaskQuery, TaskReport, Usage, UsageQuery, Welcome,
    WithdrawDisk,
};

/// A frame from a client or a donor.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct ToMaster {
    /// Names the call on this connection; zero if it expects no answer.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// `None` only in a malformed frame.
    #[prost(
        oneof = "Call",
        tags = "2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 24, 28, 29, 30, 31, 32, 33"
    )]
    pub call: Option<Call>,
}

impl ToMaster {
    /// A call that is answered under `id`.
    pub fn new(id: u64, call: Call) -> Self {
        Self {
            id,
            call: Some(call),
        }
    }

    /// A call that is not answered.
    pub fn one_way(call: Call) -> Self {
        Self::new(0, call)
    }
}

/// What a [`ToMaster`] asks.
#[derive(Clone, PartialEq, Eq, prost::Oneof)]
#[allow(missing_docs, reason = "a variant's payload describes it")]
pub enum Call {
    #[prost(message, tag = "2")]
    Hello(Hello),
    #[prost(message, tag = "3")]
    Exists(Exists),
    #[prost(message, tag = "4")]
    Lookup(Lookup),
    #[prost(message, tag = "5")]
    PutStart(PutStart),
    #[prost(message, tag = "6")]
    PutEnd(PutEnd),
    /// Ends a [prepared](crate::Prepare) put all of whose bytes have landed, while its writer seals
    /// it. Answered like a [`PutEnd`], but with no wait for a commit: the put is safe only once its
    /// seals have landed too. The reservation keeps those until [`Sealed`](Self::Sealed) or a release.
    #[prost(message, tag = "32")]
    Publish(CallRef),
    /// Says that all seals of a published put have landed, and ends its reservation.
    #[prost(message, tag = "33")]
    Sealed(CallRef),
    /// Keeps a guard or a reservation from running out.
    #[prost(message, tag = "7")]
    Renew(CallRef),
    /// Ends a guard, or revokes a put, answered yet or not.
    #[prost(message, tag = "8")]
    Release(CallRef),
    #[prost(message, tag = "9")]
    Remove(Remove),
    #[prost(message, tag = "10")]
    Usage(UsageQuery),
    #[prost(message, tag = "11")]
    Join(Join),
    #[prost(message, tag = "12")]
    Ack(Ack),
    #[prost(message, tag = "13")]
    Leave(Leave),
    #[prost(message, tag = "14")]
    Heartbeat(Heartbeat),
    /// Leases nothing, and leaves the order of eviction as it is.
    #[prost(message, tag = "15")]
    Probe(Exists),
    /// Stops at the first key that has no value, and gives statuses only for those before it.
    #[prost(message, tag = "16")]
    LeadingHits(Exists),
    /// Takes no guard, so the placements in its answer must not be read.
    #[prost(message, tag = "17")]
    Stat(Lookup),
    #[prost(message, tag = "18")]
    Sweep(Sweep),
    #[prost(message, tag = "19")]
    Fetched(Fetched),
    #[prost(message, tag = "20")]
    Report(ReportQuery),
    /// Waits, for a moment at most, while every key is still [`Loading`](crate::Status::Loading).
    #[prost(message, tag = "21")]
    AwaitLookup(Lookup),
    #[prost(message, tag = "24")]
    Ping(Ping),
    #[prost(message, tag = "22")]
    Synced(Synced),
    #[prost(message, tag = "28")]
    ClearReplicas(ClearReplicas),
    #[prost(message, tag = "29")]
    StartTask(StartTask),
    #[prost(message, tag = "30")]
    QueryTask(TaskQuery),
    #[prost(message, tag = "31")]
    WithdrawDisk(WithdrawDisk),
}

/// A frame from the master.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct FromMaster {
    /// The call that it answers; zero for [`Orders`].
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// `None` only in a malformed frame.
    #[prost(oneof = "Reply", tags = "2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 15")]
    pub reply: Option<Reply>,
}

impl FromMaster {
    /// The answer to call `id`.
    pub fn new(id: u64, reply: Reply) -> Self {
        Self {
            id,
            reply: Some(reply),
        }
    }
}

/// What a [`FromMaster`] says.
#[derive(Clone, PartialEq, Eq, prost::Oneof)]
#[allow(missing_docs, reason = "a variant's payload describes it")]
pub enum Reply {
    #[prost(message, tag = "2")]
    Welcome(Welcome),
    #[prost(message, tag = "3")]
    Refusal(Refusal),
    #[prost(message, tag = "4")]
    Statuses(Statuses),
    #[prost(message, tag = "5")]
    Located(Located),
    #[prost(message, tag = "6")]
    Usage(Usage),
    #[prost(message, tag = "7")]
    Joined(Joined),
    #[prost(message, boxed, tag = "8")]
    Orders(Box<Orders>),
    #[prost(message, tag = "9")]
    Left(Left),
    #[prost(message, tag = "10")]
    Swept(Swept),
    #[prost(message, boxed, tag = "11")]
    Report(Box<Report>),
    #[prost(message, tag = "12")]
    Pong(Pong),
    #[prost(message, tag = "15")]
    Task(TaskReport),
}

impl Reply {
    /// Refuses a whole call.
    pub fn refusal(reason: Reason, detail: impl Into<String>) -> Self {
        Self::Refusal(Refusal::new(reason, detail))
    }
}

/// Why the master did not carry out a call.
#[derive(Clone, PartialEq, Eq, prost::Message, thiserror::Error)]
#[error("{detail} ({:?})", self.reason())]
pub struct Refusal {
    /// For programs.
    #[prost(enumeration = "Reason", tag = "1")]
    pub reason: i32,
    /// For people.
    #[prost(string, tag = "2")]
    pub detail: String,
}

impl Refusal {
    /// A refusal for `reason`.
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            detail: detail.into(),
        }
    }
}

/// The kinds of [`Refusal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Reason {
    /// None of those below: the detail says what.
    Other = 0,
    /// The two ends share no protocol version.
    Incompatible = 1,
    /// The call is unknown, or contradicts itself or the calls before it.
    Malformed = 3,
    /// The call, or its answer, is past a limit.
    OverLimit = 4,
    /// The put's reservation ran out before it ended.
    Revoked = 5,
    /// The master is a standby, or has stopped being the leader. Try again, or try another.
    NotLeader = 6,
    /// The caller is not let in: it lacks the cluster secret, or is not trusted without one.
    Denied = 7,
    /// A remove or a replacement could not be made safe against donors that the master is cut off
    /// from, so it may or may not last. Try again.
    Unconfirmed = 8,
    /// The key of a task has no value.
    NoSuchKey = 33,
    /// A task names segments that it cannot use.
    InvalidSegment = 34,
    /// The caller's tenant has no such task, or it finished long ago.
    NoSuchTask = 35,
    /// As many tasks are pending as may be.
    TooManyTasks = 36,
}
