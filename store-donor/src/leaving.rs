//! Whether a donor is in its store, when it is to leave, and how that went.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::watch;
use tokio::time::{Duration, Instant, sleep, timeout, timeout_at};

/// How a donor left its store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Departure {
    /// The objects whose only copy it took along. `None` if no master answered, unless it saved
    /// what it could to its disk by itself.
    pub lost_objects: Option<u64>,
}

/// Where a donor stands with the master, and why if it has not joined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum JoinState {
    Trying(String),
    Refused(String),
    /// A master has taken its offer, and has yet to accept its copies.
    Joining,
    Joined,
    Gone(Departure),
}

/// The time by which a donor is to have left, once there is one. It only ever comes closer.
#[derive(Clone, Debug, Default)]
pub(crate) struct LeaveDeadline {
    at: watch::Sender<Option<Instant>>,
    lingers: Arc<AtomicBool>,
}

impl LeaveDeadline {
    pub(crate) fn set(&self, within: Duration) {
        self.advance(within, false);
    }

    /// The same for a donor that is not to leave any sooner.
    pub(crate) fn linger(&self, grace: Duration) {
        self.advance(grace, true);
    }

    pub(crate) fn lingers(&self) -> bool {
        self.lingers.load(Ordering::Relaxed)
    }

    fn advance(&self, within: Duration, lingers: bool) {
        let at = Instant::now() + within;
        self.at.send_if_modified(|current| {
            let is_closer = current.is_none_or(|current| at < current);
            if is_closer {
                *current = Some(at);
                self.lingers.store(lingers, Ordering::Relaxed);
            }
            is_closer
        });
    }

    /// Waits for a deadline other than `known`.
    pub(crate) async fn changed_from(&self, known: Option<Instant>) -> Instant {
        let mut deadlines = self.at.subscribe();
        let changed = deadlines.wait_for(|&it| it != known).await;
        let at = changed.ok().and_then(|it| *it);
        at.expect("this holds the sender, and a deadline is never taken back")
    }

    pub(crate) fn is_set(&self) -> bool {
        self.at.borrow().is_some()
    }

    pub(crate) fn has_time_left(&self) -> bool {
        self.at.borrow().is_some_and(|it| Instant::now() < it)
    }

    /// Waits until the donor is to leave, and has had no master for `limit`. A master that is
    /// examining it by then has half of the time that is left to admit it.
    pub(crate) async fn outage_exceeds(
        &self,
        mut state: watch::Receiver<JoinState>,
        limit: Option<Duration>,
    ) {
        let Some(limit) = limit else {
            return std::future::pending().await;
        };
        let is_out = |it: &JoinState| *it != JoinState::Joined;
        while state.wait_for(is_out).await.is_ok() {
            let mut examination = state.clone();
            let is_due = async {
                tokio::join!(sleep(limit), self.changed_from(None));
                let time_left = self.changed_from(None).await - Instant::now();
                let verdict = examination.wait_for(|it| *it != JoinState::Joining);
                let _ = timeout(time_left / 2, verdict).await;
            };
            tokio::select! {
                biased;
                _ = state.wait_for(|it| *it == JoinState::Joined) => {}
                () = is_due => return,
            }
        }
    }

    /// Waits until the deadline is `grace` in the past.
    pub(crate) async fn overdue_by(&self, grace: Duration) {
        let mut at = self.changed_from(None).await;
        while let Ok(closer) = timeout_at(at + grace, self.changed_from(Some(at))).await {
            at = closer;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use super::*;

    const LIMIT: Duration = Duration::from_millis(1);
    const MOMENT: Duration = Duration::from_millis(50);

    #[tokio::test]
    async fn a_leaver_waits_for_a_master_that_is_examining_it() {
        let deadline = LeaveDeadline::default();
        let state = watch::Sender::new(JoinState::Joining);
        deadline.set(Duration::from_secs(3600));
        let mut outage = pin!(deadline.outage_exceeds(state.subscribe(), Some(LIMIT)));
        assert!(timeout(MOMENT, &mut outage).await.is_err());
        state.send_replace(JoinState::Joined);
        assert!(timeout(MOMENT, &mut outage).await.is_err());
        state.send_replace(JoinState::Trying(String::new()));
        assert!(timeout(200 * MOMENT, outage).await.is_ok());
    }

    #[tokio::test]
    async fn an_examination_that_does_not_end_is_given_up() {
        let deadline = LeaveDeadline::default();
        let state = watch::Sender::new(JoinState::Joining);
        deadline.set(4 * MOMENT);
        tokio::select! {
            biased;
            () = deadline.outage_exceeds(state.subscribe(), Some(LIMIT)) => {}
            () = deadline.overdue_by(200 * MOMENT) => panic!("it kept waiting"),
        }
    }
}
