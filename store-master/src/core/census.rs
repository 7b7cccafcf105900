//! The queue pairs that clients and donors say they hold.

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashMap;
use store_protocol::Heartbeat;
use store_protocol::limits::MAX_NAME_BYTES;

use super::SessionId;

/// The latest heartbeat of each connection.
#[derive(Default)]
pub(super) struct Census {
    reports: HashMap<SessionId, Report>,
    has_changed: bool,
}

struct Report {
    heartbeat: Heartbeat,
    heard_at: Duration,
}

impl Census {
    pub(super) fn hear(&mut self, session: SessionId, heartbeat: Heartbeat, now: Duration) {
        if heartbeat.name.len() > MAX_NAME_BYTES {
            return;
        }
        let report = Report {
            heartbeat,
            heard_at: now,
        };
        self.reports.insert(session, report);
        self.has_changed = true;
    }

    pub(super) fn forget(&mut self, session: SessionId) {
        self.has_changed |= self.reports.remove(&session).is_some();
    }

    pub(super) fn forget_older_than(&mut self, oldest: Duration) {
        let before = self.reports.len();
        self.reports.retain(|_, report| report.heard_at >= oldest);
        self.has_changed |= self.reports.len() != before;
    }

    /// The queue pairs under each name, unless nothing has happened since the last call.
    ///
    /// An engine counts once, however many connections it has. Engines that share a name add up.
    pub(super) fn take_news(&mut self) -> Option<BTreeMap<String, u64>> {
        if !std::mem::take(&mut self.has_changed) {
            return None;
        }
        let mut reports: Vec<_> = self.reports.iter().collect();
        reports.sort_unstable_by_key(|&(session, report)| (report.heard_at, session));
        let heartbeats = reports.into_iter().map(|(_, report)| &report.heartbeat);
        let latest: HashMap<_, _> = heartbeats.map(|it| (it.incarnation, it)).collect();
        let mut by_name = BTreeMap::new();
        for heartbeat in latest.into_values() {
            *by_name.entry(heartbeat.name.clone()).or_default() += u64::from(heartbeat.queue_pairs);
        }
        Some(by_name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_counts_once_until_its_last_connection_is_closed_or_silent() {
        let mut census = Census::default();
        let long = "x".repeat(MAX_NAME_BYTES + 1);
        let heard = [
            (1, "a", 3),
            (1, "a", 4),
            (2, "b", 10),
            (3, "b", 20),
            (4, &long, 1),
        ];
        for ((incarnation, name, queue_pairs), turn) in heard.into_iter().zip(0..) {
            let heartbeat = Heartbeat::new(incarnation, name, queue_pairs);
            census.hear(SessionId(turn), heartbeat, Duration::from_secs(turn));
        }
        let counts = |a, b| Some([("a".to_owned(), a), ("b".to_owned(), b)].into());
        assert_eq!(census.take_news(), counts(4, 30));
        assert_eq!(census.take_news(), None);

        census.forget(SessionId(1));
        assert_eq!(census.take_news(), counts(3, 30));
        census.forget_older_than(Duration::from_secs(3));
        assert_eq!(census.take_news(), Some([("b".to_owned(), 20)].into()));
    }
}
