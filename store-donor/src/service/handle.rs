//! What others see of a donor's task, and can ask of it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::core::Core;
use crate::leaving::{Departure, JoinState, LeaveDeadline};

#[derive(Clone, Debug)]
pub(crate) struct ServiceHandle {
    pub(crate) core: Arc<Mutex<Core>>,
    pub(crate) state: watch::Receiver<JoinState>,
    pub(crate) deadline: LeaveDeadline,
    pub(crate) disk_use: watch::Sender<DiskUse>,
}

/// How far the withdrawal of a donor's disk has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DiskUse {
    Lent,
    Withdrawing,
    Withdrawn,
}

impl ServiceHandle {
    pub(crate) fn is_joined(&self) -> bool {
        *self.state.borrow() == JoinState::Joined
    }

    pub(crate) fn has_left(&self) -> bool {
        matches!(*self.state.borrow(), JoinState::Gone(_))
    }

    /// `None` if the task ends first.
    pub(crate) async fn wait_for(&self, test: impl FnMut(&JoinState) -> bool) -> Option<JoinState> {
        Some(self.state.clone().wait_for(test).await.ok()?.clone())
    }

    pub(crate) async fn departure(&self) -> Departure {
        match self.wait_for(|it| matches!(it, JoinState::Gone(_))).await {
            Some(JoinState::Gone(departure)) => departure,
            _ => Departure::default(),
        }
    }
}
