//! Holding a name: its records, their heartbeat and their removal.
//!
//! The address record is the title to a name. It is only ever replaced by compare-and-swap, and
//! every other write is conditional on it, so a node that has lost its name can change nothing.

use std::{
    fmt, future,
    mem::{self, discriminant},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, task::AbortHandle, time::sleep};
use transport_core::{PeerAddress, SegmentDescriptor};

use crate::{
    Condition, Config, Error, Lease, Result, Version,
    records::{Name, Records},
};

/// How often a compare-and-swap is tried. Each failure means that a rival's succeeded.
const MAX_SWAPS: usize = 16;

/// A name held in a [`Directory`](crate::Directory), and the heartbeat that keeps its records there.
///
/// If another node takes the name over, this claim leaves that node's records alone, and gets the
/// name back once they are gone.
///
/// Dropping it stops the heartbeat, and withdraws in the background if its runtime still runs.
pub struct Claim {
    state: Arc<ClaimState>,
    heartbeat: AbortHandle,
    runtime: Handle,
}

impl Claim {
    pub(crate) async fn acquire<F: Future<Output = bool>>(
        records: Arc<Records>,
        config: &Config,
        name: Name<'_>,
        address: PeerAddress,
        holder_answers: impl FnMut(PeerAddress) -> F,
    ) -> Result<Self> {
        let state = Arc::new(ClaimState {
            name: name.as_str().to_owned(),
            address_key: records.address_key(name),
            descriptor_key: records.descriptor_key(name),
            address_value: records.encode(&address)?,
            address,
            records,
            lease: Lease::new(config.lease_ttl),
            latest: Mutex::default(),
            written: tokio::sync::Mutex::default(),
        });
        let version = state.write_address(holder_answers).await?;
        state.written.lock().await.address = Some(version);
        let runtime = Handle::current();
        let heartbeat = runtime.spawn(state.clone().beat(config.heartbeat));
        Ok(Self {
            state,
            heartbeat: heartbeat.abort_handle(),
            runtime,
        })
    }

    /// The name that is held.
    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// Makes `descriptor`, which must bear this claim's name, the one that peers find.
    ///
    /// The call itself, not the first poll, makes it the latest: call under the lock that orders
    /// your changes, and await outside it. The future succeeds once this descriptor or a later one
    /// is in the store. If the store is down, or the future is dropped, the heartbeat writes it.
    pub fn publish(
        &self,
        descriptor: &SegmentDescriptor,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let state = self.state.clone();
        let serial = state.remember(descriptor);
        async move { state.publish(serial?).await }
    }

    /// Stops the heartbeat and deletes this node's records, unless they are another's by now.
    ///
    /// Only the first call does anything. If it fails or is dropped, records may stay as they do
    /// after a crash.
    pub async fn withdraw(&self) -> Result<()> {
        self.state.withdraw(&self.heartbeat).await
    }

    /// Stops the heartbeat and leaves the records, for a node that goes on at the same address.
    pub async fn abandon(&self) {
        self.state.written.lock().await.withdrawn = true;
        self.heartbeat.abort();
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (state, heartbeat) = (self.state.clone(), self.heartbeat.clone());
        self.runtime.spawn(async move {
            if let Err(error) = state.withdraw(&heartbeat).await {
                tracing::warn!(name = ?state.name, %error, "cannot remove the segment's records");
            }
        });
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim")
            .field("name", &self.state.name)
            .field("address", &self.state.address)
            .finish_non_exhaustive()
    }
}

/// What a claim shares with its heartbeat.
struct ClaimState {
    records: Arc<Records>,
    name: String,
    address: PeerAddress,
    address_key: String,
    address_value: Vec<u8>,
    descriptor_key: String,
    lease: Lease,
    latest: Mutex<Option<Publication>>,
    /// Locked for the whole of a write, so that writes reach the store in order.
    written: tokio::sync::Mutex<Written>,
}

/// An encoded descriptor, numbered in the order of publication.
#[derive(Clone)]
struct Publication {
    serial: u64,
    value: Arc<Vec<u8>>,
}

#[derive(Default)]
struct Written {
    address: Option<Version>,
    /// The serial of the publication that was last tried, and how that went.
    descriptor: Option<(u64, Result<Version>)>,
    withdrawn: bool,
}

impl ClaimState {
    fn remember(&self, descriptor: &SegmentDescriptor) -> Result<u64> {
        if Name::new(descriptor.name())?.as_str() != self.name {
            return Err(Error::invalid_argument(format!(
                "a descriptor named {:?} cannot be published as {:?}",
                descriptor.name(),
                self.name
            )));
        }
        let mut latest = self.latest.lock();
        let value = Arc::new(self.records.encode(descriptor)?);
        let serial = latest
            .as_ref()
            .map_or(0, |publication| publication.serial + 1);
        *latest = Some(Publication { serial, value });
        Ok(serial)
    }

    async fn publish(&self, serial: u64) -> Result<()> {
        let mut written = self.written.lock().await;
        if written.withdrawn {
            let name = self.name.clone();
            return Err(Error::Withdrawn { name });
        }
        match &written.descriptor {
            // Those who queued behind a write share the next one, and so its timeout.
            Some((tried, outcome)) if *tried >= serial => outcome.clone().map(drop),
            _ => self.write_latest(&mut written).await,
        }
    }

    async fn withdraw(&self, heartbeat: &AbortHandle) -> Result<()> {
        // A beat that was cut off in mid-write could restore a record after its deletion.
        let mut written = self.written.lock().await;
        heartbeat.abort();
        if !mem::replace(&mut written.withdrawn, true) {
            for key in [&self.descriptor_key, &self.address_key] {
                self.records.store.delete(key, self.while_ours()).await?;
            }
        }
        Ok(())
    }

    async fn beat(self: Arc<Self>, period: Duration) {
        let mut trouble = None;
        loop {
            sleep(period).await;
            let error = self.renew().await.err();
            let kind = error.as_ref().map(discriminant);
            if mem::replace(&mut trouble, kind) == kind {
                continue;
            }
            let name = &self.name;
            match error {
                Some(error) => {
                    tracing::warn!(?name, %error, "cannot renew the segment's records; retrying");
                }
                None => tracing::info!(?name, "the segment's records are in place again"),
            }
        }
    }

    async fn renew(&self) -> Result<()> {
        let mut written = self.written.lock().await;
        if written.withdrawn {
            return Ok(());
        }
        if !self.keep_alive(&self.address_key, written.address).await? {
            self.restore_address(&mut written).await?;
        }
        let latest = self
            .latest
            .lock()
            .as_ref()
            .map(|publication| publication.serial);
        let version = match written.descriptor {
            Some((serial, Ok(version))) if Some(serial) == latest => Some(version),
            _ => None,
        };
        if !self.keep_alive(&self.descriptor_key, version).await? {
            self.write_latest(&mut written).await?;
        }
        Ok(())
    }

    async fn keep_alive(&self, key: &str, version: Option<Version>) -> Result<bool> {
        let store = &self.records.store;
        match version {
            Some(version) => store.keep_alive(key, version, self.lease).await,
            None => Ok(false),
        }
    }

    async fn write_latest(&self, written: &mut Written) -> Result<()> {
        let Some(Publication { serial, value }) = self.latest.lock().clone() else {
            return Ok(());
        };
        let outcome = self.write_descriptor(&value, written).await;
        written.descriptor = Some((serial, outcome.clone()));
        outcome.map(drop)
    }

    async fn write_descriptor(&self, value: &[u8], written: &mut Written) -> Result<Version> {
        let (store, key) = (&self.records.store, &self.descriptor_key);
        for _ in 0..MAX_SWAPS {
            match store.put(key, value, self.lease, self.while_ours()).await? {
                Some(version) => return Ok(version),
                None => self.restore_address(written).await?,
            }
        }
        Err(self.contended())
    }

    /// Writes the address record again, unless another node's is there.
    async fn restore_address(&self, written: &mut Written) -> Result<()> {
        written.address = Some(self.write_address(|_| future::ready(true)).await?);
        Ok(())
    }

    async fn write_address<F: Future<Output = bool>>(
        &self,
        mut holder_answers: impl FnMut(PeerAddress) -> F,
    ) -> Result<Version> {
        let (store, key) = (&self.records.store, &self.address_key);
        for _ in 0..MAX_SWAPS {
            let found = store.get(key).await?;
            if let Some(value) = &found {
                let holder: PeerAddress = self.records.decode(key, value)?;
                if holder != self.address && holder_answers(holder.clone()).await {
                    let name = self.name.clone();
                    return Err(Error::NameTaken { name, holder });
                }
            }
            let unchanged = Condition::unchanged(key, found.as_deref());
            // An earlier holder's descriptor would send peers to memory that is not ours.
            let has_published = self.latest.lock().is_some();
            if !has_published && !store.delete(&self.descriptor_key, unchanged).await? {
                continue;
            }
            let swap = store.put(key, &self.address_value, self.lease, unchanged);
            if let Some(version) = swap.await? {
                return Ok(version);
            }
        }
        Err(self.contended())
    }

    fn while_ours(&self) -> Condition<'_> {
        Condition::equals(&self.address_key, &self.address_value)
    }

    fn contended(&self) -> Error {
        let reason = format!("other nodes keep changing the key {:?}", self.address_key);
        Error::unavailable(&self.records.store_name, reason)
    }
}
