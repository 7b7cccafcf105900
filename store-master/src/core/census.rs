//! What clients and donors say of themselves: their queue pairs, and where their metrics are.

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashMap;
use store_protocol::Heartbeat;
use store_protocol::limits::MAX_NAME_BYTES;
use transport_core::PeerAddress;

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
    pub(super) fn hear(&mut self, session: SessionId, mut heartbeat: Heartbeat, now: Duration) {
        if heartbeat.name.len() > MAX_NAME_BYTES {
            return;
        }
        let is_address =
            |text: &str| text.len() <= MAX_NAME_BYTES && text.parse::<PeerAddress>().is_ok();
        heartbeat.metrics_address.take_if(|text| !is_address(text));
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
    /// Engines that share a name add up.
    pub(super) fn take_news(&mut self) -> Option<BTreeMap<String, u64>> {
        if !std::mem::take(&mut self.has_changed) {
            return None;
        }
        let mut by_name = BTreeMap::new();
        for heartbeat in self.engines() {
            *by_name.entry(heartbeat.name.clone()).or_default() += u64::from(heartbeat.queue_pairs);
        }
        Some(by_name)
    }

    /// The latest heartbeat of each engine, however many connections it has.
    pub(super) fn engines(&self) -> impl Iterator<Item = &Heartbeat> {
        let mut reports: Vec<_> = self.reports.iter().collect();
        reports.sort_unstable_by_key(|&(session, report)| (report.heard_at, session));
        let heartbeats = reports.into_iter().map(|(_, report)| &report.heartbeat);
        let latest: BTreeMap<_, _> = heartbeats.map(|it| (it.incarnation, it)).collect();
        latest.into_values()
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

    #[test]
    fn a_metrics_address_that_is_no_address_is_dropped() {
        let mut census = Census::default();
        let long = format!("{}:1", "x".repeat(MAX_NAME_BYTES));
        for (address, turn) in ["[::1]:9100", "host:1/path", &long].into_iter().zip(0..) {
            let heartbeat = Heartbeat::new(turn, "a", 0).with_metrics_at(Some(address.into()));
            census.hear(SessionId(turn), heartbeat, Duration::ZERO);
        }
        let kept = census.engines().map(|it| it.metrics_address.as_deref());
        assert_eq!(kept.collect::<Vec<_>>(), [Some("[::1]:9100"), None, None]);
    }
}
