use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use transport_core::{Fence, LinkToken, provider::FencedTokens};

use crate::greeting::ConnectionId;

/// The connections that greeted, and so can be fenced.
#[derive(Debug, Default)]
pub(crate) struct Roster(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    members: HashMap<ConnectionId, Member>,
    fenced: FencedTokens,
    next_id: ConnectionId,
}

#[derive(Clone, Debug)]
struct Member {
    token: Option<LinkToken>,
    told_to_leave: CancellationToken,
    has_left: CancellationToken,
}

impl Roster {
    /// Enters a connection, unless its token is fenced.
    pub(super) fn admit(self: &Arc<Self>, token: Option<LinkToken>) -> Option<Seat> {
        let mut state = self.0.lock();
        if state.fenced.contains(token) {
            return None;
        }
        let member = Member {
            token,
            told_to_leave: CancellationToken::new(),
            has_left: CancellationToken::new(),
        };
        let id = state.next_id;
        state.next_id += 1;
        state.members.insert(id, member.clone());
        Some(Seat {
            roster: self.clone(),
            id,
            member,
        })
    }

    pub(crate) async fn fence(&self, fence: Fence) {
        let members = {
            let mut state = self.0.lock();
            state.fenced.add(fence);
            let is_fenced = |member: &&Member| state.fenced.contains(member.token);
            state.members.values().filter(is_fenced).cloned().collect()
        };
        expel(members).await;
    }

    pub(super) async fn fence_connection(&self, id: ConnectionId) {
        let member = self.0.lock().members.get(&id).cloned();
        expel(member.into_iter().collect()).await;
    }
}

async fn expel(members: Vec<Member>) {
    for member in &members {
        member.told_to_leave.cancel();
    }
    for member in &members {
        member.has_left.cancelled().await;
    }
}

/// A connection's place on the roster, which it leaves when this is dropped.
#[derive(Debug)]
pub(super) struct Seat {
    roster: Arc<Roster>,
    id: ConnectionId,
    member: Member,
}

impl Seat {
    pub(super) fn id(&self) -> ConnectionId {
        self.id
    }

    pub(super) async fn until_fenced<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.member.told_to_leave.run_until_cancelled(work).await
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.roster.0.lock().members.remove(&self.id);
        self.member.has_left.cancel();
    }
}
