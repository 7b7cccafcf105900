//! When a donor is to leave its store, and how that went.

use tokio::sync::watch;
use tokio::time::{Duration, Instant, timeout_at};

/// How a donor left its store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Departure {
    /// The objects whose only copy it took along. `None` if no master answered.
    pub lost_objects: Option<u64>,
}

/// The time by which a donor is to have left, once there is one. It only ever comes closer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Notice(watch::Sender<Option<Instant>>);

impl Notice {
    pub(crate) fn give(&self, within: Duration) {
        let deadline = Instant::now() + within;
        self.0.send_if_modified(|current| {
            let is_closer = current.is_none_or(|current| deadline < current);
            if is_closer {
                *current = Some(deadline);
            }
            is_closer
        });
    }

    /// Waits for a deadline other than `known`.
    pub(crate) async fn changed_from(&self, known: Option<Instant>) -> Instant {
        let mut notices = self.0.subscribe();
        let changed = notices.wait_for(|&it| it != known).await;
        let deadline = changed.ok().and_then(|it| *it);
        deadline.expect("this holds the sender, and a notice is never taken back")
    }

    /// Waits until the deadline is `grace` in the past.
    pub(crate) async fn overdue_by(&self, grace: Duration) {
        let mut deadline = self.changed_from(None).await;
        while let Ok(closer) = timeout_at(deadline + grace, self.changed_from(Some(deadline))).await
        {
            deadline = closer;
        }
    }
}
