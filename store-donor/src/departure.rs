//! When a donor is to leave its store, and how that went.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::watch;
use tokio::time::{Duration, Instant, sleep, timeout, timeout_at};

use crate::service::Standing;

/// Enough for a standby to take over from a master that has died, under default settings.
pub const FAILOVER_TIME: Duration = Duration::from_secs(3);

/// How a donor left its store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Departure {
    /// The objects whose only copy it took along. `None` if no master answered, unless it saved
    /// what it could to its disk by itself.
    pub lost_objects: Option<u64>,
}

/// The time by which a donor is to have left, once there is one. It only ever comes closer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Notice {
    deadline: watch::Sender<Option<Instant>>,
    lingers: Arc<AtomicBool>,
}

impl Notice {
    pub(crate) fn give(&self, within: Duration) {
        self.set(within, false);
    }

    /// The same for a donor that is not to leave any sooner.
    pub(crate) fn linger(&self, grace: Duration) {
        self.set(grace, true);
    }

    pub(crate) fn lingers(&self) -> bool {
        self.lingers.load(Ordering::Relaxed)
    }

    fn set(&self, within: Duration, lingers: bool) {
        let deadline = Instant::now() + within;
        self.deadline.send_if_modified(|current| {
            let is_closer = current.is_none_or(|current| deadline < current);
            if is_closer {
                *current = Some(deadline);
                self.lingers.store(lingers, Ordering::Relaxed);
            }
            is_closer
        });
    }

    /// Waits for a deadline other than `known`.
    pub(crate) async fn changed_from(&self, known: Option<Instant>) -> Instant {
        let mut notices = self.deadline.subscribe();
        let changed = notices.wait_for(|&it| it != known).await;
        let deadline = changed.ok().and_then(|it| *it);
        deadline.expect("this holds the sender, and a notice is never taken back")
    }

    pub(crate) fn is_given(&self) -> bool {
        self.deadline.borrow().is_some()
    }

    pub(crate) fn has_time_left(&self) -> bool {
        self.deadline.borrow().is_some_and(|it| Instant::now() < it)
    }

    /// Waits until the donor is to leave, and has had no master for the length of its `patience`.
    /// A master that is examining it by then has half of the time that is left to admit it.
    pub(crate) async fn forsaken(
        &self,
        mut standing: watch::Receiver<Standing>,
        patience: Option<Duration>,
    ) {
        let Some(patience) = patience else {
            return std::future::pending().await;
        };
        while standing
            .wait_for(|it| *it != Standing::Joined)
            .await
            .is_ok()
        {
            let mut examination = standing.clone();
            let is_due = async {
                tokio::join!(sleep(patience), self.changed_from(None));
                let time_left = self.changed_from(None).await - Instant::now();
                let verdict = examination.wait_for(|it| *it != Standing::Joining);
                let _ = timeout(time_left / 2, verdict).await;
            };
            tokio::select! {
                biased;
                _ = standing.wait_for(|it| *it == Standing::Joined) => {}
                () = is_due => return,
            }
        }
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

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use super::*;

    const PATIENCE: Duration = Duration::from_millis(1);
    const MOMENT: Duration = Duration::from_millis(50);

    #[tokio::test]
    async fn a_leaver_waits_for_a_master_that_is_examining_it() {
        let (notice, standing) = (Notice::default(), watch::Sender::new(Standing::Joining));
        notice.give(Duration::from_secs(3600));
        let mut forsaken = pin!(notice.forsaken(standing.subscribe(), Some(PATIENCE)));
        assert!(timeout(MOMENT, &mut forsaken).await.is_err());
        standing.send_replace(Standing::Joined);
        assert!(timeout(MOMENT, &mut forsaken).await.is_err());
        standing.send_replace(Standing::Trying(String::new()));
        assert!(timeout(200 * MOMENT, forsaken).await.is_ok());
    }

    #[tokio::test]
    async fn an_examination_that_does_not_end_is_given_up() {
        let (notice, standing) = (Notice::default(), watch::Sender::new(Standing::Joining));
        notice.give(4 * MOMENT);
        tokio::select! {
            biased;
            () = notice.forsaken(standing.subscribe(), Some(PATIENCE)) => {}
            () = notice.overdue_by(200 * MOMENT) => panic!("it kept waiting"),
        }
    }
}
