//! What the master knows of its connections: each client's state, and each engine's heartbeat.

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashMap;
use store_protocol::limits::MAX_NAME_BYTES;
use store_protocol::{Heartbeat, Id};
use transport_core::PeerAddress;

use super::ids::{HostId, SessionId};
use super::objects::TenantId;
use super::prompts::CallHistory;

pub(crate) struct ClientState {
    pub(crate) tenant: TenantId,
    /// The address of the donor that is its own, if there is one, and the host of that.
    pub(crate) home: Box<str>,
    pub(crate) host: Option<HostId>,
    pub(crate) history: CallHistory,
    /// When it last took a step of a sweep that removes.
    pub(crate) swept_at: Id,
}

/// The latest heartbeat of each connection.
#[derive(Default)]
pub(crate) struct Heartbeats {
    by_session: HashMap<SessionId, Latest>,
    has_changed: bool,
}

struct Latest {
    heartbeat: Heartbeat,
    heard_at: Duration,
}

impl Heartbeats {
    pub(crate) fn hear(&mut self, session: SessionId, mut heartbeat: Heartbeat, now: Duration) {
        if heartbeat.name.len() > MAX_NAME_BYTES {
            return;
        }
        let is_address =
            |text: &str| text.len() <= MAX_NAME_BYTES && text.parse::<PeerAddress>().is_ok();
        heartbeat.metrics_address.take_if(|text| !is_address(text));
        let latest = Latest {
            heartbeat,
            heard_at: now,
        };
        self.by_session.insert(session, latest);
        self.has_changed = true;
    }

    pub(crate) fn forget(&mut self, session: SessionId) {
        self.has_changed |= self.by_session.remove(&session).is_some();
    }

    pub(crate) fn forget_older_than(&mut self, oldest: Duration) {
        let before = self.by_session.len();
        self.by_session
            .retain(|_, latest| latest.heard_at >= oldest);
        self.has_changed |= self.by_session.len() != before;
    }

    /// The queue pairs under each name, unless nothing has happened since the last call.
    ///
    /// Engines that share a name add up.
    pub(crate) fn take_news(&mut self) -> Option<BTreeMap<String, u64>> {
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
    pub(crate) fn engines(&self) -> impl Iterator<Item = &Heartbeat> {
        let mut by_session: Vec<_> = self.by_session.iter().collect();
        by_session.sort_unstable_by_key(|&(session, latest)| (latest.heard_at, session));
        let heartbeats = by_session.into_iter().map(|(_, latest)| &latest.heartbeat);
        let latest: BTreeMap<_, _> = heartbeats.map(|it| (it.incarnation, it)).collect();
        latest.into_values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_counts_once_until_its_last_connection_is_closed_or_silent() {
        let mut heartbeats = Heartbeats::default();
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
            heartbeats.hear(SessionId(turn), heartbeat, Duration::from_secs(turn));
        }
        let counts = |a, b| Some([("a".to_owned(), a), ("b".to_owned(), b)].into());
        assert_eq!(heartbeats.take_news(), counts(4, 30));
        assert_eq!(heartbeats.take_news(), None);

        heartbeats.forget(SessionId(1));
        assert_eq!(heartbeats.take_news(), counts(3, 30));
        heartbeats.forget_older_than(Duration::from_secs(3));
        assert_eq!(heartbeats.take_news(), Some([("b".to_owned(), 20)].into()));
    }

    #[test]
    fn a_metrics_address_that_is_no_address_is_dropped() {
        let mut heartbeats = Heartbeats::default();
        let long = format!("{}:1", "x".repeat(MAX_NAME_BYTES));
        for (address, turn) in ["[::1]:9100", "host:1/path", &long].into_iter().zip(0..) {
            let heartbeat = Heartbeat::new(turn, "a", 0).with_metrics_at(Some(address.into()));
            heartbeats.hear(SessionId(turn), heartbeat, Duration::ZERO);
        }
        let kept = heartbeats.engines().map(|it| it.metrics_address.as_deref());
        assert_eq!(kept.collect::<Vec<_>>(), [Some("[::1]:9100"), None, None]);
    }
}
