//! Deciding where an object's copies lie: clearing, copying and moving them.

use std::time::{Duration, SystemTime};

use store_protocol::{Call, ClearReplicas, Id, Reply, StartTask, TaskQuery, TaskReport, TaskState};

use crate::core::replies::done;
use crate::{Client, Error, Result};

/// Names a [`Task`] to the master that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId(pub u64, pub u64);

/// A copy or a move, as far as it has come.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Task {
    /// Whether it is a move.
    pub is_move: bool,
    /// Its stage.
    pub status: TaskStatus,
    /// When it was made, by the master's clock.
    pub created_at: SystemTime,
    /// When it reached its stage.
    pub updated_at: SystemTime,
}

/// The stages of a [`Task`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TaskStatus {
    /// It waits for its turn.
    Pending,
    /// It has begun.
    Processing,
    /// Each target has had its copy, and the source of a move has none.
    Succeeded,
    /// It was given up, for this reason. The copies that it made stay, and so does a move's source.
    Failed(String),
}

impl Client {
    /// Drops the copy that each object has in the memory of `segment`, unless it is leased. One
    /// that has none there is [`Error::NotFound`].
    ///
    /// The object then wants only the copies that it has left. With its last, it is removed.
    pub async fn batch_clear_replicas(
        &self,
        keys: &[impl AsRef<[u8]>],
        segment: &str,
    ) -> Vec<Result<()>> {
        let call = |keys| {
            let segment = segment.into();
            Call::ClearReplicas(ClearReplicas { keys, segment })
        };
        let keys = keys.iter().collect();
        self.0.master.per_status(keys, call, done).await
    }

    /// Starts to give each of the segments `targets` a copy of an object, evicting there as needed.
    pub async fn start_copy(
        &self,
        key: impl AsRef<[u8]>,
        targets: impl IntoIterator<Item: Into<String>>,
    ) -> Result<TaskId> {
        let targets = targets.into_iter().map(Into::into).collect();
        self.start_task(key.as_ref(), targets, None).await
    }

    /// Starts to move an object from the segment `source` to `target`. It stays readable meanwhile.
    pub async fn start_move(
        &self,
        key: impl AsRef<[u8]>,
        source: &str,
        target: &str,
    ) -> Result<TaskId> {
        self.start_task(key.as_ref(), vec![target.into()], Some(source.into()))
            .await
    }

    /// Asks how far a task of this tenant has come.
    pub async fn task(&self, TaskId(epoch, serial): TaskId) -> Result<Task> {
        let id = Id { epoch, serial };
        let report = self.task_report(Call::QueryTask(TaskQuery { id })).await?;
        let time = |micros| SystemTime::UNIX_EPOCH + Duration::from_micros(micros);
        Ok(Task {
            is_move: report.is_move,
            created_at: time(report.created_micros),
            updated_at: time(report.updated_micros),
            status: match report.state() {
                TaskState::Pending => TaskStatus::Pending,
                TaskState::Processing => TaskStatus::Processing,
                TaskState::Succeeded => TaskStatus::Succeeded,
                TaskState::Failed => TaskStatus::Failed(report.failure),
            },
        })
    }

    async fn start_task(
        &self,
        key: &[u8],
        targets: Vec<String>,
        source: Option<String>,
    ) -> Result<TaskId> {
        let key = key.into();
        let start = StartTask {
            key,
            targets,
            source,
        };
        let id = self.task_report(Call::StartTask(start)).await?.id;
        Ok(TaskId(id.epoch, id.serial))
    }

    async fn task_report(&self, call: Call) -> Result<TaskReport> {
        match self.0.master.call(call).await?.0 {
            Reply::Task(report) => Ok(report),
            _ => Err(Error::unexpected_reply()),
        }
    }
}
