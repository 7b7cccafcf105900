//! What a node tells the processes that attach to it.

use std::fmt;

use store_protocol::Tenant;
use transfer_engine::{Engine, Peer, PeerAddress};

/// Starts the note, whose three lines are the tenant, the home and the master.
const TENANT: &str = "tenant ";

/// Where a node sends the clients that know only the node.
#[derive(Clone)]
#[non_exhaustive]
pub struct AttachInfo {
    /// The master's address as the node gave it, so it may hold a password.
    pub master: String,
    /// For [`Config::tenant`](crate::Config::tenant).
    pub tenant: Tenant,
    /// For [`Config::home`](crate::Config::home): the address that the node advertises, whichever
    /// it was asked at.
    pub home: PeerAddress,
}

impl AttachInfo {
    /// Has `engine` tell those who [fetch](Self::fetch) it.
    pub fn publish(engine: &Engine, master: &str, tenant: &Tenant) {
        engine.set_note(format!("{TENANT}{tenant}\n{}\n{master}", engine.address()));
    }

    /// What `node` has published, if anything.
    pub async fn fetch(node: &Peer) -> transfer_engine::Result<Option<Self>> {
        Ok(node.note().await?.and_then(|note| Self::parse(&note)))
    }

    fn parse(note: &str) -> Option<Self> {
        let mut lines = note.strip_prefix(TENANT)?.splitn(3, '\n');
        Some(Self {
            tenant: lines.next()?.parse().ok()?,
            home: lines.next()?.parse().ok()?,
            master: lines.next()?.to_owned(),
        })
    }
}

/// Leaves out the master's address, for its password.
impl fmt::Debug for AttachInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AttachInfo")
            .field("tenant", &self.tenant)
            .field("home", &self.home)
            .finish_non_exhaustive()
    }
}
