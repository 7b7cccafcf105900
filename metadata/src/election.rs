//! Choosing one of several masters to lead.
//!
//! The leader is whoever holds a key with a lease. Three more keys never expire:
//!
//! - `record` holds what the leader leaves to its successors.
//! - `stamp` changes with every write, so that one that timed out cannot land after a later one.
//! - `settled` holds the store's incarnation. If it does not, the store has lost its memory, and
//!   with it perhaps a lease that an earlier leader still believes in.

use std::{
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout_at};

use crate::{
    Condition, Error, Lease, MasterAddress, Result, Version,
    master_address::{RETRY_PAUSE, Seat, is_host_and_port},
    store::Arbiter,
};

const LEASES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);
const RENEWALS_PER_LEASE: u32 = 8;
/// A leader gives up this part of its lease, in case the store's clock runs faster than its own.
const DRIFT_DIVISOR: u32 = 100;

/// One master's part in an election.
#[derive(Clone, Debug)]
pub struct Election {
    store: Arc<dyn Arbiter>,
    keys: Keys,
    address: String,
    lease: Duration,
}

#[derive(Clone, Debug)]
struct Keys {
    leader: String,
    record: String,
    stamp: String,
    settled: String,
}

impl Election {
    /// Enters the master that others reach at `address` (`host:port`). Every candidate must use the
    /// same `lease`, from 100 ms to an hour.
    ///
    /// It fails if the store turns this master down, but not if the store is merely unavailable.
    pub async fn enter(at: &MasterAddress, address: &str, lease: Duration) -> Result<Self> {
        let venue = at.venue().ok_or_else(|| {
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
        let store = venue.location.open_arbiter(lease / 2)?;
        match store.incarnation().await {
            Ok(_) | Err(Error::Unavailable { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(Self {
            store,
            keys: Keys {
                leader: venue.leader_key(),
                record: venue.key("roster"),
                stamp: venue.key("stamp"),
                settled: venue.key("settled"),
            },
            address: address.to_owned(),
            lease,
        })
    }

    /// Waits until this master leads and no other believes that it does. It waits out failures of
    /// the store. If it is dropped just as it wins, the others wait for one lease.
    pub async fn campaign(&self) -> Term {
        let mut has_warned = false;
        loop {
            match self.stand().await {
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

    async fn stand(&self) -> Result<Option<Term>> {
        let key = &self.keys.leader;
        let mut holder = self.store.get(key).await?;
        while holder.is_some() {
            holder = self.store.next_value(key, holder.as_deref()).await?;
        }
        let seat = Seat {
            address: self.address.clone(),
            term: fastrand::u64(..),
        };
        let seat = serde_json::to_vec(&seat).expect("a string and a number are valid JSON");
        let term = self.take(&seat).await;
        if !matches!(term, Ok(Some(_))) {
            // The seat may be ours all the same, if only the answer was lost.
            self.vacate(&seat).await;
        }
        term
    }

    async fn take(&self, seat: &[u8]) -> Result<Option<Term>> {
        let (key, lease, sent) = (&self.keys.leader, Lease::new(self.lease), Instant::now());
        let taken = self.store.put(key, seat, lease, Condition::absent(key));
        let Some(version) = taken.await? else {
            return Ok(None);
        };
        let mut term = Term {
            election: self.clone(),
            seat: seat.to_vec(),
            lease,
            version,
            until: Mutex::new(self.end_of_lease(sent)),
            inherited: None,
        };
        if !term.settle().await? {
            return Ok(None);
        }
        term.inherited = self.store.get(&self.keys.record).await?;
        Ok(Some(term))
    }

    async fn vacate(&self, seat: &[u8]) {
        let key = &self.keys.leader;
        if let Err(error) = self.store.delete(key, Condition::equals(key, seat)).await {
            tracing::debug!(%error, "the leader's key is left to expire");
        }
    }

    /// The store starts to count no earlier than the request was `sent`.
    fn end_of_lease(&self, sent: Instant) -> Instant {
        sent + (self.lease - self.lease / DRIFT_DIVISOR)
    }
}

/// A master's time as the leader. It lasts while [`renewed`](Self::renewed) is being awaited.
#[derive(Debug)]
pub struct Term {
    election: Election,
    seat: Vec<u8>,
    lease: Lease,
    version: Version,
    until: Mutex<Instant>,
    inherited: Option<Vec<u8>>,
}

impl Term {
    /// No other master leads before this moment, unless this one resigns.
    pub fn until(&self) -> Instant {
        *self.until.lock()
    }

    /// The record as the earlier leaders left it.
    pub fn inherited(&self) -> Option<&[u8]> {
        self.inherited.as_deref()
    }

    /// Renews the lease once that is due, and returns its new end, or `None` if the term is over.
    pub async fn renewed(&self) -> Option<Instant> {
        let Election { store, keys, .. } = &self.election;
        let renewal = async {
            sleep(self.election.lease / RENEWALS_PER_LEASE).await;
            loop {
                let sent = Instant::now();
                let renewal = store.keep_alive(&keys.leader, self.version, self.lease);
                match renewal.await {
                    Ok(is_held) => return is_held.then_some(sent),
                    Err(error) => tracing::warn!(%error, "cannot renew the leader lease"),
                }
                sleep(self.election.lease / RENEWALS_PER_LEASE / 2).await;
            }
        };
        let sent = timeout_at(self.until().into(), renewal).await.ok()??;
        *self.until.lock() = self.election.end_of_lease(sent);
        Some(self.until())
    }

    /// Replaces the record. Returns `false`, and changes nothing, if the store no longer has this
    /// master as the leader. A write that fails may still happen, but not after a later one.
    pub async fn write(&self, record: &[u8]) -> Result<bool> {
        self.write_key(&self.election.keys.record, record).await
    }

    /// Lets another master lead at once, so this one must have stopped serving.
    pub async fn resign(self) {
        self.election.vacate(&self.seat).await;
    }

    /// Outwaits any leader that the store has forgotten. Returns whether the term has lasted.
    async fn settle(&self) -> Result<bool> {
        let Election { store, keys, .. } = &self.election;
        let safe_at = Instant::now() + self.election.lease;
        let incarnation = store.incarnation().await?.into_bytes();
        if store.get(&keys.settled).await?.as_ref() == Some(&incarnation) {
            return Ok(true);
        }
        tracing::info!("the election's store is new, flushed or restarted: waiting one lease");
        while Instant::now() < safe_at {
            if self.renewed().await.is_none() {
                return Ok(false);
            }
        }
        self.write_key(&keys.settled, &incarnation).await
    }

    async fn write_key(&self, key: &str, value: &[u8]) -> Result<bool> {
        let Election { store, keys, .. } = &self.election;
        loop {
            let old_stamp = store.get(&keys.stamp).await?;
            let new_stamp = fastrand::u64(..).to_string();
            let when = [
                Condition::equals(&keys.leader, &self.seat),
                Condition::unchanged(&keys.stamp, old_stamp.as_deref()),
            ];
            let writes = [(key, value), (&keys.stamp, new_stamp.as_bytes())];
            if store.commit(&when, &writes).await? {
                return Ok(true);
            }
            if store.get(&keys.leader).await?.as_ref() != Some(&self.seat) {
                return Ok(false);
            }
        }
    }
}
