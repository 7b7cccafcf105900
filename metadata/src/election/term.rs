//! A master's time as the leader.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout_at},
};

use super::{Election, log::LeaderLog};
use crate::{Condition, Lease, Result, Version, store::Incarnation};

const RENEWALS_PER_LEASE: u32 = 8;
/// A leader gives up this part of its lease, in case the store's clock runs faster than its own.
const DRIFT_DIVISOR: u32 = 100;
const COMPACTION_PERIOD: Duration = Duration::from_secs(1);

/// A master's time as the leader. It lasts while [`renewed`](Self::renewed) is being awaited.
#[derive(Debug)]
pub struct Term {
    election: Election,
    leader_info: Vec<u8>,
    lease: Lease,
    renewal: Mutex<Renewal>,
    log: tokio::sync::Mutex<LeaderLog>,
    inherited: Vec<u8>,
    compaction: JoinSet<()>,
}

/// What the last renewal found.
#[derive(Clone, Debug)]
struct Renewal {
    until: Instant,
    version: Version,
    incarnation: Incarnation,
    /// Whether the leader's key has been found gone since, so that another master may have led.
    has_gap: bool,
}

impl Term {
    /// How long a term outlasts its lease, so that it rides out an election of etcd's own. Its
    /// master must act on nothing meanwhile. If a renewal then succeeds, no other has led.
    pub const GRACE: Duration = Duration::from_secs(4);

    /// No other master leads before this moment, unless this one resigns.
    pub fn until(&self) -> Instant {
        self.renewal.lock().until
    }

    /// The log as the earlier leaders left it: the last write, and every append since. It is
    /// `None` if it is empty, or if the store may have lost a part of it.
    pub fn inherited(&self) -> Option<&[u8]> {
        (!self.inherited.is_empty()).then_some(&self.inherited)
    }

    /// Renews the lease once that is due, and returns its new end, or `None` if the term is over.
    pub async fn renewed(&self) -> Option<Instant> {
        let period = self.election.lease / RENEWALS_PER_LEASE;
        let attempts = async {
            sleep(period).await;
            loop {
                match self.renew().await {
                    Ok(renewal) => return renewal,
                    Err(error) => tracing::warn!(%error, "cannot renew the leader lease"),
                }
                sleep(period / 2).await;
            }
        };
        let renewal = timeout_at((self.until() + Self::GRACE).into(), attempts).await;
        *self.renewal.lock() = renewal.ok()??;
        Some(self.until())
    }

    /// Replaces the log, all at once, with up to 16 MiB. Returns `false`, and changes nothing,
    /// if another master has taken over, or the store has lost a change of this term.
    ///
    /// A call that fails or is dropped may still take effect, but the next call that succeeds takes
    /// its place. So repeat it, unless the next is a write.
    pub async fn write(&self, log: &[u8]) -> Result<bool> {
        self.log.lock().await.write(log).await
    }

    /// Adds up to 4 MiB to the log, which may grow to 256 MiB. A small append takes one round
    /// trip. It ends as a [`write`](Self::write) does, so repeating it adds the bytes only once.
    pub async fn append(&self, bytes: &[u8]) -> Result<bool> {
        self.log.lock().await.append(bytes).await
    }

    /// Lets another master lead at once, so this one must have stopped serving.
    pub async fn resign(self) {
        self.election.vacate(&self.leader_info).await;
    }

    /// Takes the leader's key if it is free, on a store that was just seen as `incarnation`.
    pub(super) async fn begin(
        election: &Election,
        leader_info: &[u8],
        incarnation: Incarnation,
    ) -> Result<Option<Self>> {
        let Election { store, keys, .. } = election;
        let (lease, sent) = (Lease::new(election.lease), Instant::now());
        let taken = store.put(
            &keys.leader,
            leader_info,
            lease,
            Condition::absent(&keys.leader),
        );
        let Some(version) = taken.await? else {
            return Ok(None);
        };
        let mut term = Self {
            election: election.clone(),
            leader_info: leader_info.to_vec(),
            lease,
            renewal: Mutex::new(Renewal {
                until: end_of_lease(sent, election.lease),
                version,
                incarnation,
                has_gap: false,
            }),
            log: LeaderLog::new(store.clone(), keys.clone(), leader_info.to_vec()).into(),
            inherited: Vec::new(),
            compaction: JoinSet::new(),
        };
        let renewals = async { while term.renewed().await.is_some() {} };
        let inherited = tokio::select! {
            biased;
            inherited = term.inherit() => inherited?,
            () = renewals => None,
        };
        let Some(inherited) = inherited else {
            return Ok(None);
        };
        term.inherited = inherited;
        let store = store.clone();
        term.compaction.spawn(async move {
            loop {
                sleep(COMPACTION_PERIOD).await;
                if let Err(error) = store.compact().await {
                    tracing::debug!(%error, "cannot compact the election's store");
                }
            }
        });
        Ok(Some(term))
    }

    /// Outwaits any leader that the store has forgotten, and reads the log. Returns `None` if
    /// the term is over.
    async fn inherit(&self) -> Result<Option<Vec<u8>>> {
        let Election { store, keys, .. } = &self.election;
        // Held throughout, so that no renewal vouches for a log that has not been judged.
        let mut log = self.log.lock().await;
        let incarnation = self.renewal.lock().incarnation.clone();
        let settled = store.get(&keys.settled).await?;
        let settled = settled.as_deref().map(Incarnation::decode);
        if settled.as_ref().is_none_or(|it| it.id != incarnation.id) {
            tracing::info!("the election's store is new, flushed or restarted: waiting one lease");
            sleep(self.election.lease).await;
        }
        let is_whole = settled.is_some_and(|settled| incarnation.remembers(&settled));
        let inherited = log.load(is_whole).await?;
        if store.incarnation(&keys.leader).await?.id != incarnation.id {
            return Ok(None);
        }
        if inherited.is_none() {
            tracing::warn!(
                "the election's store may have lost writes: the leaders' log is dropped"
            );
            if !log.write(&[]).await? {
                return Ok(None);
            }
        }
        let is_held = log.set(&keys.settled, &incarnation.encode()).await?;
        Ok(is_held.then(|| inherited.unwrap_or_default()))
    }

    async fn renew(&self) -> Result<Option<Renewal>> {
        let Election { store, keys, .. } = &self.election;
        let (version, sent) = (self.renewal.lock().version, Instant::now());
        let incarnation = store.incarnation(&keys.leader).await?;
        let is_held = store.keep_alive(&keys.leader, version, self.lease).await?;
        if !is_held && !self.retake(&incarnation).await? {
            return Ok(None);
        }
        let last = self.renewal.lock().clone();
        // Every leader changes the log's head before it serves. So this commit proves that none
        // came between, and that the store has every change of this term.
        let settled = incarnation.encode();
        if last.has_gap || settled != last.incarnation.encode() {
            let mut log = self.log.lock().await;
            if !log.set(&keys.settled, &settled).await? {
                return Ok(None);
            }
        }
        Ok(Some(Renewal {
            until: end_of_lease(sent, self.election.lease),
            version: last.version,
            incarnation,
            has_gap: false,
        }))
    }

    /// Takes the leader's key back, if it is free on a store that has lost nothing.
    async fn retake(&self, incarnation: &Incarnation) -> Result<bool> {
        let Election { store, keys, .. } = &self.election;
        if !incarnation.remembers(&self.renewal.lock().incarnation) {
            return Ok(false);
        }
        // Noted first: if this renewal fails from here on, the next may find the key held.
        self.renewal.lock().has_gap = true;
        let vacant = Condition::absent(&keys.leader);
        let retaken = store.put(&keys.leader, &self.leader_info, self.lease, vacant);
        let Some(version) = retaken.await? else {
            return Ok(false);
        };
        self.renewal.lock().version = version;
        Ok(true)
    }
}

/// The store starts to count no earlier than the request was `sent`.
fn end_of_lease(sent: Instant, lease: Duration) -> Instant {
    sent + (lease - lease / DRIFT_DIVISOR)
}
