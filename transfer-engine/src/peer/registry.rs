//! The peers that are open, so that opening one again shares its connections.

use std::{
    sync::{Arc, Weak, atomic::Ordering},
    time::{Duration, Instant},
};

use dashmap::DashMap;

use super::{
    Peer,
    regions::RemoteRegions,
    state::{PeerState, Shared},
};
use crate::{Error, Result, resolver::PeerKey};

/// A kept peer that has not been named for this long is closed when another is opened. Names come
/// and go with restarts, and nobody says when one has gone.
const MAX_IDLE: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub(crate) struct PeerRegistry {
    pub(crate) shared: Arc<Shared>,
    by_name: DashMap<String, Entry>,
    by_address: DashMap<String, Entry>,
}

#[derive(Debug, Default)]
struct Entry {
    peer: Weak<PeerState>,
    /// A handle on behalf of callers that hold only the name, and when they last used it.
    kept: Option<(Peer, Instant)>,
}

impl PeerRegistry {
    pub(crate) fn new(shared: Shared) -> Self {
        Self {
            shared: Arc::new(shared),
            by_name: DashMap::new(),
            by_address: DashMap::new(),
        }
    }

    pub(crate) async fn open(&self, key: PeerKey) -> Result<Peer> {
        let (shared, asked) = (&self.shared, Instant::now());
        let resolved = shared.while_running(shared.resolver.resolve(&key)).await?;
        let regions = Arc::new(RemoteRegions::new(resolved.descriptor, asked));

        let (entries, text) = match &key {
            PeerKey::Name(name) => (&self.by_name, name.clone()),
            PeerKey::Address(address) => (&self.by_address, address.to_string()),
        };
        entries.retain(|other, entry| {
            (entry.kept).take_if(|(_, used)| used.elapsed() >= MAX_IDLE && *other != text);
            entry.kept.is_some() || entry.peer.strong_count() > 0
        });
        let mut entry = entries.entry(text).or_default();
        let address = resolved.client.address();
        if let Some(known) = entry.peer.upgrade()
            && known.observe(address, regions.clone()).is_ok()
        {
            return Ok(Peer(known));
        }
        let peer = PeerState::new(shared.clone(), key, resolved.client, regions, None)?;
        entry.peer = Arc::downgrade(&peer);
        Ok(Peer(peer))
    }

    /// The handle that is kept for `name`, unless it has failed.
    pub(crate) fn kept(&self, name: &str) -> Option<Peer> {
        let mut entry = self.by_name.get_mut(name)?;
        let (peer, used) = entry.kept.as_mut()?;
        *used = Instant::now();
        (!peer.0.has_failed.load(Ordering::Relaxed)).then(|| peer.clone())
    }

    pub(crate) async fn open_and_keep(&self, name: &str) -> Result<Peer> {
        let opened = self.open(PeerKey::Name(name.to_owned())).await;
        let earlier = self.by_name.get(name).and_then(|entry| entry.kept.clone());
        let peer = match (opened, earlier) {
            // An outage of the metadata store must not part nodes that have met.
            (Ok(peer), _) | (Err(Error::Metadata(_)), Some((peer, _))) => peer,
            (Err(error), Some((peer, _))) => return Err(peer.failed(error)),
            (Err(error), None) => return Err(error),
        };
        peer.0.has_failed.store(false, Ordering::Relaxed);
        let mut entry = self.by_name.entry(name.to_owned()).or_default();
        entry.kept = Some((peer.clone(), Instant::now()));
        Ok(peer)
    }
}
