//! Claiming names and looking them up.

use std::{fmt, sync::Arc};

use serde::de::DeserializeOwned;
use tokio::time::timeout;
use transport_core::{PeerAddress, SegmentDescriptor};

use crate::{
    Claim, Config, Error, Location, Result,
    cache::Cache,
    records::{Name, Records},
};

/// The segments of one cluster, by name. Clones share their connection and their cache.
///
/// What it returns is a hint: a node may have died or restarted since it wrote its records. Ask
/// for a fresh answer when a cached one turns out to be wrong. Lookups can be dropped at any time.
#[derive(Clone)]
pub struct Directory {
    config: Arc<Config>,
    records: Arc<Records>,
    addresses: Arc<Cache<Arc<PeerAddress>>>,
    descriptors: Arc<Cache<Arc<SegmentDescriptor>>>,
}

impl Directory {
    /// Connects, and checks that the store answers. After that it reconnects by itself.
    ///
    /// Fails with [`Error::NoStore`] if `location` [is peer to peer](Location::is_peer_to_peer).
    pub async fn connect(location: &Location, config: Config) -> Result<Self> {
        config.validate()?;
        let records = Records::open(location, &config)?;
        records.probe().await?;
        Ok(Self {
            records: Arc::new(records),
            addresses: Arc::new(Cache::new(config.cache_capacity)),
            descriptors: Arc::new(Cache::new(config.cache_capacity)),
            config: Arc::new(config),
        })
    }

    /// Takes `name` for the node that listens at `address`, and starts its heartbeat.
    ///
    /// If the name's record has another address, `holder_answers` is asked about it, and must
    /// limit its own wait. On `true` the claim fails with [`Error::NameTaken`] and changes nothing;
    /// on `false` the name is taken over. A record with `address` itself is from this node's
    /// earlier incarnation. Be listening before you claim, so that a rival finds you alive.
    ///
    /// Dropping this future may leave a record with no heartbeat, as a crash would.
    pub async fn claim<F>(
        &self,
        name: &str,
        address: PeerAddress,
        holder_answers: impl FnMut(PeerAddress) -> F,
    ) -> Result<Claim>
    where
        F: Future<Output = bool>,
    {
        let (records, name) = (self.records.clone(), Name::new(name)?);
        Claim::acquire(records, &self.config, name, address, holder_answers).await
    }

    /// Where the node that holds `name` listens. Only the first call for a name asks the store.
    pub async fn locate(&self, name: &str) -> Result<PeerAddress> {
        Ok((*self.address_lookup(name)?.cached().await?).clone())
    }

    /// Asks the store where the node that holds `name` listens. Gives the last known answer if the
    /// store fails, has lost the record, or takes longer than [`Config::refresh_timeout`].
    pub async fn locate_fresh(&self, name: &str) -> Result<PeerAddress> {
        Ok((*self.address_lookup(name)?.fresh(&self.config).await?).clone())
    }

    /// The descriptor published under `name`. Only the first call for a name asks the store.
    pub async fn descriptor(&self, name: &str) -> Result<Arc<SegmentDescriptor>> {
        self.descriptor_lookup(name)?.cached().await
    }

    /// Asks the store for the descriptor published under `name`. Gives the last known one if the
    /// store fails, has lost the record, or takes longer than [`Config::refresh_timeout`].
    pub async fn descriptor_fresh(&self, name: &str) -> Result<Arc<SegmentDescriptor>> {
        self.descriptor_lookup(name)?.fresh(&self.config).await
    }

    fn address_lookup(&self, name: &str) -> Result<Lookup<PeerAddress>> {
        let key = self.records.address_key(Name::new(name)?);
        Ok(self.lookup(name, key, &self.addresses))
    }

    fn descriptor_lookup(&self, name: &str) -> Result<Lookup<SegmentDescriptor>> {
        let key = self.records.descriptor_key(Name::new(name)?);
        Ok(self.lookup(name, key, &self.descriptors))
    }

    fn lookup<T>(&self, name: &str, key: String, cache: &Arc<Cache<Arc<T>>>) -> Lookup<T> {
        Lookup {
            name: name.to_owned(),
            key,
            records: self.records.clone(),
            cache: cache.clone(),
        }
    }
}

impl fmt::Debug for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Directory")
            .field("store", &self.records.store_name)
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}

/// One question about one key, whose record is a `T`.
struct Lookup<T> {
    name: String,
    key: String,
    records: Arc<Records>,
    cache: Arc<Cache<Arc<T>>>,
}

impl<T: DeserializeOwned + Send + Sync + 'static> Lookup<T> {
    async fn cached(self) -> Result<Arc<T>> {
        match self.cache.get(&self.key) {
            Some(known) => Ok(known),
            None => self.fetch().await,
        }
    }

    async fn fresh(self, config: &Config) -> Result<Arc<T>> {
        let Some(known) = self.cache.get(&self.key) else {
            return self.fetch().await;
        };
        // In a task, so that a slow store's answer still reaches the cache for the next caller.
        match timeout(config.refresh_timeout, tokio::spawn(self.fetch())).await {
            Ok(Ok(answer @ (Ok(_) | Err(Error::Malformed { .. })))) => answer,
            Ok(Ok(Err(error))) => {
                tracing::debug!(%error, "using the last known record");
                Ok(known)
            }
            Ok(Err(_)) | Err(_) => Ok(known),
        }
    }

    async fn fetch(self) -> Result<Arc<T>> {
        let serial = self.cache.next_serial();
        let Some(value) = self.records.store.get(&self.key).await? else {
            return Err(Error::NotFound {
                name: self.name,
                key: self.key,
                store: self.records.store_name.clone(),
            });
        };
        let answer = Arc::new(self.records.decode::<T>(&self.key, &value)?);
        self.cache.insert(self.key, answer.clone(), serial);
        Ok(answer)
    }
}
