//! Choosing one of several masters to lead.
//!
//! The leader is whoever holds a key with a lease. Beside it lie the [`log`] that it leaves to
//! later leaders, and `settled`, which holds the store's incarnation. If it does not, the store
//! may have lost writes: part of the log, or a lease that an earlier leader still believes in.

pub(crate) mod log;
mod term;

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use tokio::time::sleep;

pub use self::term::Term;
use crate::{
    Condition, Error, MasterAddress, Result,
    master_address::{LeaderInfo, RETRY_PAUSE, is_host_and_port},
    store::CoordinationStore,
};

const LEASES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);

/// One master's part in an election.
#[derive(Clone, Debug)]
pub struct Election {
    store: Arc<dyn CoordinationStore>,
    keys: Keys,
    address: String,
    lease: Duration,
}

#[derive(Clone, Debug)]
struct Keys {
    leader: String,
    log: String,
    head: String,
    settled: String,
}

impl Election {
    /// Enters the master that others reach at `address` (`host:port`). Every candidate must use the
    /// same `lease`, from 100 ms to an hour.
    ///
    /// It fails if the store turns this master down, but not if the store is merely unavailable.
    pub async fn enter(at: &MasterAddress, address: &str, lease: Duration) -> Result<Self> {
        let election = at.election().ok_or_else(|| {
            Error::invalid_argument(format!("an election needs etcd:// or redis://, not {at}"))
        })?;
        if !is_host_and_port(address) {
            return Err(Error::invalid_argument(format!(
                "the advertised address {address:?} is not HOST:PORT"
            )));
        }
        if !LEASES.contains(&lease) {
            return Err(Error::invalid_argument(format!(
                "the leader lease is {lease:?}, but must be from 100 ms to an hour"
            )));
        }
        // A renewal that gets no answer leaves time for another.
        let store = election.location.open_for_coordination(lease / 2)?;
        match store.incarnation(&election.leader_key()).await {
            Ok(_) | Err(Error::Unavailable { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(Self {
            store,
            keys: Keys {
                leader: election.leader_key(),
                log: election.key("roster"),
                head: election.key("stamp"),
                settled: election.key("settled"),
            },
            address: address.to_owned(),
            lease,
        })
    }

    /// Waits until this master leads and no other believes that it does. It waits out failures of
    /// the store. If it is dropped just as it wins, the others wait for one lease.
    pub async fn campaign(&self) -> Term {
        let (mut has_warned, mut raft_term) = (false, None);
        loop {
            match self.try_to_lead(&mut raft_term).await {
                Ok(Some(term)) => return term,
                Ok(None) => has_warned = false,
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(%error, "cannot take part in the election; still trying");
                    }
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// `raft_term` is the store's as of the last vacancy, or of the campaign's start.
    async fn try_to_lead(&self, raft_term: &mut Option<u64>) -> Result<Option<Term>> {
        let key = &self.keys.leader;
        raft_term.get_or_insert(self.store.incarnation(key).await?.raft_term);
        let mut holder = self.store.get(key).await?;
        while holder.is_some() {
            holder = self.store.next_value(key, holder.as_deref()).await?;
        }
        let incarnation = self.store.incarnation(key).await?;
        if raft_term.replace(incarnation.raft_term) != Some(incarnation.raft_term) {
            // A leader of etcd that wakes up deposed may revoke leases that the next one has
            // renewed (etcd-io/etcd#15247). A master that lives takes its key back in this time.
            sleep(self.lease / 2).await;
        }
        let leader_info = LeaderInfo {
            address: self.address.clone(),
            term: fastrand::u64(..),
        };
        let leader_info =
            serde_json::to_vec(&leader_info).expect("a string and a number are valid JSON");
        let term = Term::begin(self, &leader_info, incarnation).await;
        if !matches!(term, Ok(Some(_))) {
            // The key may be ours all the same, if only the answer was lost.
            self.vacate(&leader_info).await;
        }
        term
    }

    async fn vacate(&self, leader_info: &[u8]) {
        let key = &self.keys.leader;
        if let Err(error) = self
            .store
            .delete(key, Condition::equals(key, leader_info))
            .await
        {
            tracing::debug!(%error, "the leader's key is left to expire");
        }
    }
}
