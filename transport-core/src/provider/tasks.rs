use tokio::runtime::Handle;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::{Error, Result};

/// The tasks of one transport, which end together.
#[derive(Clone, Debug)]
pub struct Tasks {
    runtime: Handle,
    tracker: TaskTracker,
    stop: CancellationToken,
}

impl Tasks {
    /// None yet. They will run on the current runtime.
    #[expect(clippy::new_without_default, reason = "it needs a runtime")]
    pub fn new() -> Self {
        Self {
            runtime: Handle::current(),
            tracker: TaskTracker::new(),
            stop: CancellationToken::new(),
        }
    }

    /// Runs `task` until it ends or is [stopped](Self::stop).
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_on(task, &self.runtime);
    }

    /// The same, on another runtime.
    pub fn spawn_on(&self, task: impl Future<Output = ()> + Send + 'static, runtime: &Handle) {
        // A child, so that tasks do not share one token's lock each time they are polled.
        let task = self.stop.child_token().run_until_cancelled_owned(task);
        self.tracker.spawn_on(task, runtime);
    }

    /// Counts work on the caller's thread as a task, until the result is dropped.
    pub fn enter(&self) -> Result<TaskTrackerToken> {
        // In this order, a stop either waits for the work or keeps it from starting.
        let token = self.tracker.token();
        match self.stop.is_cancelled() {
            true => Err(Error::Closed),
            false => Ok(token),
        }
    }

    /// Cancels the tasks, and any that are spawned later.
    pub fn stop(&self) {
        self.stop.cancel();
        self.tracker.close();
    }

    /// Returns once they have been stopped, and all have ended.
    pub async fn ended(&self) {
        self.tracker.wait().await;
    }
}
