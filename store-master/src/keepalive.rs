//! Tells clients that a master which is behind with their pings is still there.
//!
//! A ping queues behind its connection's calls and behind all other work on the index. So this has
//! a thread of its own, and stops only if the whole process does.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;
use store_protocol::{FromMaster, Ping, Readiness, Reply, Sender};

use crate::core::SessionId;

const PERIOD: Duration = Duration::from_millis(100);

/// A master that is this far behind is as good as frozen, or else its client is.
const LONGEST_BACKLOG: Duration = Duration::from_secs(30);

pub(crate) struct Keepalive(Arc<Pingers>);

type Pingers = Mutex<HashMap<SessionId, Pinger>>;

struct Pinger {
    sender: Sender<FromMaster>,
    pinged_at: Instant,
    interval: Duration,
}

impl Keepalive {
    /// Its thread ends soon after it is dropped.
    pub(crate) fn start() -> Self {
        let pingers = Arc::default();
        let theirs = Arc::downgrade(&pingers);
        let thread = thread::Builder::new().name("kvferry-pongs".into());
        if let Err(error) = thread.spawn(move || beat(&theirs)) {
            tracing::warn!(%error, "cannot start a thread, so clients may take load for an outage");
        }
        Self(pingers)
    }

    pub(crate) fn hear(&self, session: SessionId, sender: &Sender<FromMaster>, ping: Ping) {
        let pinger = Pinger {
            sender: sender.clone(),
            pinged_at: Instant::now(),
            interval: Duration::from_micros(ping.interval_micros),
        };
        self.0.lock().insert(session, pinger);
    }

    pub(crate) fn forget(&self, session: SessionId) {
        self.0.lock().remove(&session);
    }

    pub(crate) fn forget_all(&self) {
        self.0.lock().clear();
    }
}

fn beat(pingers: &Weak<Pingers>) {
    let busy = FromMaster::new(0, Reply::Pong(Readiness::Busy.into()));
    while let Some(overdue) = pingers.upgrade().as_deref().map(overdue) {
        for sender in overdue {
            sender.send(&busy).expect("a pong fits a frame");
        }
        thread::sleep(PERIOD);
    }
}

fn overdue(pingers: &Pingers) -> Vec<Sender<FromMaster>> {
    let (pingers, now) = (pingers.lock(), Instant::now());
    let is_overdue = |it: &&Pinger| {
        let backlog = (now - it.pinged_at).saturating_sub(it.interval);
        (PERIOD..LONGEST_BACKLOG).contains(&backlog)
    };
    let overdue = pingers.values().filter(is_overdue);
    overdue.map(|it| it.sender.clone()).collect()
}
