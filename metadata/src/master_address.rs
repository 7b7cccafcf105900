//! Finding the master that leads.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use transport_core::PeerAddress;

use crate::{Error, Location, Result, store::CoordinationStore};

const MAX_CLUSTER_BYTES: usize = 255;
const FORMS: &str = "use HOST:PORT, etcd://HOST:PORT,… or redis://HOST:PORT";

/// The limit on one request to the store.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(2);
/// How long [`MasterAddress::resolve`] waits for an election to end.
const VACANCY_WAIT: Duration = Duration::from_secs(1);
/// The pause before a store that failed is asked again.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Where a store's master is: at a fixed address, or wherever the winner of an election is.
///
/// | String | Meaning |
/// |---|---|
/// | `HOST:PORT` | That master |
/// | `etcd://…`, `redis://…` or `rediss://…`, as in a [`Location`] | The leader elected there |
/// | The same with `?cluster=NAME`, or `&cluster=NAME` after its files | The leader of one of the clusters that share the store |
///
/// Clones share a connection, which is made on first use. `Display` and `Debug` hide the password.
#[derive(Clone)]
pub struct MasterAddress(Kind);

#[derive(Clone)]
enum Kind {
    Fixed(String),
    Elected(ElectionAddress),
}

/// Where one cluster's election is held.
#[derive(Clone)]
pub(crate) struct ElectionAddress {
    pub(crate) location: Location,
    cluster: Option<String>,
    store: Arc<dyn CoordinationStore>,
}

/// The value of the leader's key.
#[derive(Deserialize, Serialize)]
pub(crate) struct LeaderInfo {
    pub(crate) address: String,
    /// Tells the terms of one address apart.
    pub(crate) term: u64,
}

impl MasterAddress {
    /// The cluster of an election that names none, as with Mooncake's `--cluster_id`.
    pub const DEFAULT_CLUSTER: &str = "mooncake_cluster";

    /// Whether this names an election, and not one master.
    pub fn is_elected(&self) -> bool {
        self.election().is_some()
    }

    /// The store in which the election is held, if this names one.
    pub fn election_store(&self) -> Option<&Location> {
        self.election().map(|election| &election.location)
    }

    /// The cluster whose election this names.
    pub fn cluster(&self) -> Option<&str> {
        self.election().map(ElectionAddress::cluster)
    }

    /// Names the cluster, unless the address has named one itself. A fixed address has no use for it.
    pub fn or_cluster(mut self, name: &str) -> Result<Self> {
        if let Kind::Elected(election) = &mut self.0
            && election.cluster.is_none()
        {
            election.cluster = Some(parse_cluster(name)?);
        }
        Ok(self)
    }

    /// The `host:port` of the master. If none leads, it waits a second for one before it fails
    /// with [`Error::NoLeader`]. A leader that has died is named until its lease ends.
    pub async fn resolve(&self) -> Result<String> {
        let election = match &self.0 {
            Kind::Fixed(address) => return Ok(address.clone()),
            Kind::Elected(election) => election,
        };
        let key = election.leader_key();
        let mut value = election.store.get(&key).await?;
        if value.is_none() {
            let filled = timeout(VACANCY_WAIT, election.store.next_value(&key, None));
            value = filled.await.unwrap_or(Ok(None))?;
        }
        election.leader_in(&value.ok_or_else(|| Error::NoLeader {
            store: election.location.to_string(),
            cluster: election.cluster().to_owned(),
        })?)
    }

    /// Returns once a master at another address than `address` leads, which for a fixed address is
    /// never. It waits out vacancies and outages of the store.
    pub async fn superseded(&self, address: &str) {
        let Some(election) = self.election() else {
            return std::future::pending().await;
        };
        let key = election.leader_key();
        let mut seen = None;
        loop {
            match election.store.next_value(&key, seen.as_deref()).await {
                Ok(value) => seen = value,
                Err(error) => {
                    tracing::debug!(%error, "cannot follow the election");
                    sleep(RETRY_PAUSE).await;
                }
            }
            let leader = seen
                .as_deref()
                .and_then(|value| election.leader_in(value).ok());
            if leader.is_some_and(|leader| leader != address) {
                return;
            }
        }
    }

    pub(crate) fn election(&self) -> Option<&ElectionAddress> {
        match &self.0 {
            Kind::Fixed(_) => None,
            Kind::Elected(election) => Some(election),
        }
    }
}

impl ElectionAddress {
    /// Under `mooncake/`, so that one redis ACL covers discovery and elections.
    pub(crate) fn key(&self, leaf: &str) -> String {
        format!("mooncake/masters/{}/{leaf}", self.cluster())
    }

    pub(crate) fn leader_key(&self) -> String {
        self.key("leader")
    }

    fn cluster(&self) -> &str {
        self.cluster
            .as_deref()
            .unwrap_or(MasterAddress::DEFAULT_CLUSTER)
    }

    fn leader_in(&self, value: &[u8]) -> Result<String> {
        let leader: LeaderInfo =
            serde_json::from_slice(value).map_err(|error| Error::Malformed {
                key: self.leader_key(),
                store: self.location.to_string(),
                reason: error.to_string(),
            })?;
        Ok(leader.address)
    }
}

/// Errors quote no part of the string that could be a misplaced password.
impl FromStr for MasterAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let Some((scheme, _)) = text.split_once("://") else {
            return match is_host_and_port(text) {
                true => Ok(Self(Kind::Fixed(text.to_owned()))),
                false => Err(invalid(format!("it is not HOST:PORT; {FORMS}"))),
            };
        };
        match scheme.to_ascii_lowercase().as_str() {
            "etcd" | "redis" | "rediss" => {}
            "https" => return Err(invalid("for etcd over TLS write etcd://https://HOST:PORT")),
            _ => return Err(invalid(format!("its scheme is not supported; {FORMS}"))),
        }
        let (store, cluster) = split_cluster(text);
        let cluster = cluster.map(parse_cluster).transpose()?;
        let location: Location = store.parse().map_err(|error| match error {
            Error::InvalidLocation { reason } => invalid(reason),
            error => error,
        })?;
        Ok(Self(Kind::Elected(ElectionAddress {
            store: location.open_for_coordination(TIMEOUT)?,
            location,
            cluster,
        })))
    }
}

impl fmt::Display for MasterAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Fixed(address) => f.write_str(address),
            Kind::Elected(election) => match &election.cluster {
                Some(cluster) => write!(f, "{}?cluster={cluster}", election.location),
                None => election.location.fmt(f),
            },
        }
    }
}

impl fmt::Debug for MasterAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MasterAddress({self})")
    }
}

pub(crate) fn is_host_and_port(text: &str) -> bool {
    text.parse::<PeerAddress>().is_ok()
}

/// The address without its parameter `cluster`, and the value of that.
fn split_cluster(text: &str) -> (String, Option<&str>) {
    let (store, query) = text.split_once('?').unwrap_or((text, ""));
    let mut others: Vec<_> = query.split('&').collect();
    let Some(index) = others.iter().position(|it| it.starts_with("cluster=")) else {
        return (text.to_owned(), None);
    };
    let cluster = others.remove(index).strip_prefix("cluster=");
    match others.is_empty() {
        true => (store.to_owned(), cluster),
        false => (format!("{store}?{}", others.join("&")), cluster),
    }
}

fn parse_cluster(name: &str) -> Result<String> {
    let name = name.trim().trim_end_matches('/');
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.:/".contains(letter);
    if (1..=MAX_CLUSTER_BYTES).contains(&name.len()) && name.chars().all(is_plain) {
        return Ok(name.to_owned());
    }
    Err(invalid(format!(
        "a cluster's name has 1 to {MAX_CLUSTER_BYTES} letters, digits or any of - _ . : /"
    )))
}

fn invalid(reason: impl Into<String>) -> Error {
    Error::InvalidMasterAddress {
        reason: reason.into(),
    }
}
