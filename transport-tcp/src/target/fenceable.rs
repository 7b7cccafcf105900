use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use transport_core::{Fence, LinkToken, provider::FencedTokens};

use crate::greeting::ConnectionId;

/// The connections that greeted, and so can be fenced.
#[derive(Debug, Default)]
pub(crate) struct FenceableConnections(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    entries: HashMap<ConnectionId, Entry>,
    fenced: FencedTokens,
    next_id: ConnectionId,
}

#[derive(Clone, Debug)]
struct Entry {
    token: Option<LinkToken>,
    must_close: CancellationToken,
    has_closed: CancellationToken,
}

impl FenceableConnections {
    /// Enters a connection, unless its token is fenced.
    pub(super) fn admit(self: &Arc<Self>, token: Option<LinkToken>) -> Option<FenceableConnection> {
        let mut state = self.0.lock();
        if state.fenced.contains(token) {
            return None;
        }
        let entry = Entry {
            token,
            must_close: CancellationToken::new(),
            has_closed: CancellationToken::new(),
        };
        let id = state.next_id;
        state.next_id += 1;
        state.entries.insert(id, entry.clone());
        Some(FenceableConnection {
            connections: self.clone(),
            id,
            entry,
        })
    }

    pub(crate) async fn fence(&self, fence: Fence) {
        let entries = {
            let mut state = self.0.lock();
            state.fenced.add(fence);
            let is_fenced = |entry: &&Entry| state.fenced.contains(entry.token);
            state.entries.values().filter(is_fenced).cloned().collect()
        };
        close(entries).await;
    }

    pub(super) async fn fence_connection(&self, id: ConnectionId) {
        let entry = self.0.lock().entries.get(&id).cloned();
        close(entry.into_iter().collect()).await;
    }
}

async fn close(entries: Vec<Entry>) {
    for entry in &entries {
        entry.must_close.cancel();
    }
    for entry in &entries {
        entry.has_closed.cancelled().await;
    }
}

/// One of them. A fence that names it returns once this is dropped.
#[derive(Debug)]
pub(super) struct FenceableConnection {
    connections: Arc<FenceableConnections>,
    id: ConnectionId,
    entry: Entry,
}

impl FenceableConnection {
    pub(super) fn id(&self) -> ConnectionId {
        self.id
    }

    pub(super) async fn until_fenced<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.entry.must_close.run_until_cancelled(work).await
    }
}

impl Drop for FenceableConnection {
    fn drop(&mut self) {
        self.connections.0.lock().entries.remove(&self.id);
        self.entry.has_closed.cancel();
    }
}
