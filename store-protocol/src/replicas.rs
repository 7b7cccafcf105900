//! The calls by which a client decides where an object's copies lie.

use crate::{Id, Keys};

/// Drops the copies that objects with no lease have in one segment's memory. Answered with
/// [`Statuses`](crate::Statuses) once their donors have forgotten them.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct ClearReplicas {
    /// The keys.
    #[prost(message, required, tag = "1")]
    pub keys: Keys,
    /// The segment's name or address.
    #[prost(string, tag = "2")]
    pub segment: String,
}

/// Has an object copied or moved in the background. Answered at once, with a [`TaskReport`].
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct StartTask {
    /// The object's key.
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    /// The segments that are to have a copy in memory.
    #[prost(string, repeated, tag = "2")]
    pub targets: Vec<String>,
    /// For a move, which has one target, the segment that is then to have no copy.
    #[prost(string, optional, tag = "3")]
    pub source: Option<String>,
}

/// Asks for the [`TaskReport`] of a task of the caller's tenant.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct TaskQuery {
    /// The task's [`TaskReport::id`].
    #[prost(message, required, tag = "1")]
    pub id: Id,
}

/// How far a copy or a move has come.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct TaskReport {
    /// Names the task, to this master alone.
    #[prost(message, required, tag = "1")]
    pub id: Id,
    /// Whether it is a move.
    #[prost(bool, tag = "2")]
    pub is_move: bool,
    /// Its state.
    #[prost(enumeration = "TaskState", tag = "3")]
    pub state: i32,
    /// Why it has failed, if it has.
    #[prost(string, tag = "4")]
    pub failure: String,
    /// When it was made, in Unix time by the master's clock.
    #[prost(uint64, tag = "5")]
    pub created_micros: u64,
    /// When it reached its state.
    #[prost(uint64, tag = "6")]
    pub updated_micros: u64,
}

/// The states of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum TaskState {
    /// It waits for its turn.
    Pending = 0,
    /// It has begun.
    Processing = 1,
    /// It has been given up.
    Failed = 2,
    /// It is done.
    Succeeded = 3,
}
