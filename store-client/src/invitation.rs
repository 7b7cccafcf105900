//! What a node tells the processes that attach to it.

use std::fmt;

use store_protocol::Tenant;
use transfer_engine::{Engine, Peer, PeerAddress};

/// Starts a note of three lines. Release 0.1 takes a whole note for the master's address, so it
/// fails on such a one instead of joining the wrong tenant.
const TENANT: &str = "tenant ";

/// Where a node sends the clients that know only the node.
#[derive(Clone)]
#[non_exhaustive]
pub struct Invitation {
    /// The master's address as the node gave it, so it may hold a password.
    pub master: String,
    /// For [`Config::tenant`](crate::Config::tenant).
    pub tenant: Tenant,
    /// For [`Config::home`](crate::Config::home): the address that the node advertises, whichever
    /// it was asked at.
    pub home: PeerAddress,
}

impl Invitation {
    /// Has `engine` tell those who [ask](Self::ask).
    pub fn post(engine: &Engine, master: &str, tenant: &Tenant) {
        let home = engine.address().to_string();
        engine.set_note(match tenant.is_default() && home == engine.name() {
            true => master.to_owned(),
            false => format!("{TENANT}{tenant}\n{home}\n{master}"),
        });
    }

    /// What `node` has posted, if that is an invitation.
    pub async fn ask(node: &Peer) -> transfer_engine::Result<Option<Self>> {
        Ok(node.note().await?.and_then(|note| Self::read(&note, node)))
    }

    fn read(note: &str, node: &Peer) -> Option<Self> {
        let Some(lines) = note.strip_prefix(TENANT) else {
            return Some(Self {
                master: note.to_owned(),
                tenant: Tenant::default(),
                home: (node.name().parse()).unwrap_or_else(|_| node.address().clone()),
            });
        };
        let mut lines = lines.splitn(3, '\n');
        Some(Self {
            tenant: lines.next()?.parse().ok()?,
            home: lines.next()?.parse().ok()?,
            master: lines.next()?.to_owned(),
        })
    }
}

/// Leaves out the master's address, for its password.
impl fmt::Debug for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Invitation")
            .field("tenant", &self.tenant)
            .field("home", &self.home)
            .finish_non_exhaustive()
    }
}
