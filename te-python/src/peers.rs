//! Handles to peers, kept by name for callers that know nothing else.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use transfer_engine::{Engine, Error, Peer, Result};

/// A peer that has not been named for this long is closed when another is opened. Names come and
/// go with restarts, and nobody says when one has gone.
const MAX_IDLE: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub(crate) struct Peers {
    engine: Engine,
    known: Mutex<HashMap<String, Known>>,
}

#[derive(Debug)]
struct Known {
    peer: Peer,
    used: Instant,
    /// A call has failed, so the name may belong to a new life of the peer.
    is_doubted: bool,
}

impl Peers {
    pub(crate) fn new(engine: Engine) -> Self {
        Self {
            engine,
            known: Mutex::default(),
        }
    }

    /// The peer called `name`, which is asked only if it is new or in doubt.
    pub(crate) async fn get(&self, name: &str) -> Result<Peer> {
        if let Some(known) = self.known.lock().get_mut(name)
            && !known.is_doubted
        {
            known.used = Instant::now();
            return Ok(known.peer.clone());
        }
        self.open(name).await
    }

    /// Asks the peer that now has `name`.
    pub(crate) async fn open(&self, name: &str) -> Result<Peer> {
        let opened = self.engine.open(name).await;
        let mut known = self.known.lock();
        let peer = match (opened, known.get(name)) {
            (Ok(peer), _) => peer,
            // An outage of the metadata store must not part nodes that have met.
            (Err(Error::Metadata(_)), Some(old)) => old.peer.clone(),
            (Err(error), _) => return Err(error),
        };
        known.retain(|_, known| known.used.elapsed() < MAX_IDLE);
        let entry = Known {
            peer: peer.clone(),
            used: Instant::now(),
            is_doubted: false,
        };
        known.insert(name.to_owned(), entry);
        Ok(peer)
    }

    /// Notes that a call to `name` has failed, so that the next one looks for the peer again.
    ///
    /// The failed call is not repeated: its addresses may be those of an earlier life.
    pub(crate) fn doubt(&self, name: &str) {
        if let Some(known) = self.known.lock().get_mut(name) {
            known.is_doubted = true;
        }
    }
}
