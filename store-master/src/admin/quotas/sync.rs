//! Keeps a master's quotas the same as the stored policy, which alone is the truth.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::sleep};
use tracing::{info, warn};

use super::{
    connector::{Connector, Stored},
    format,
    policy::QuotaPolicy,
};
use crate::{
    Master, Quotas, Tenant,
    admin::{error::Error, reply::ApiError},
};

const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// How often a change starts over because another writer came first.
const MAX_ATTEMPTS: usize = 8;

#[derive(Debug)]
pub(in crate::admin) struct QuotaSync {
    pub(super) master: Arc<Master>,
    connector: Connector,
    /// What the master's quotas came from. Held from a read of the connector until that is applied,
    /// so that an older policy never replaces a newer one.
    applied: Mutex<Stored>,
}

impl QuotaSync {
    /// Applies `policy`, whatever quotas `master` was started with.
    pub(in crate::admin) fn new(master: Arc<Master>, policy: QuotaPolicy) -> Result<Self, Error> {
        let quotas = policy.quotas().clone();
        info!(tenants = quotas.len(), "quotas from {}", policy.connector);
        let sync = Self {
            master,
            connector: policy.connector,
            applied: Mutex::new(policy.stored),
        };
        sync.set(quotas).map(|()| sync)
    }

    /// Has the master follow the policy, also while it stands by.
    pub(in crate::admin) async fn follow(self: Arc<Self>) -> Infallible {
        loop {
            let Err(error) = self.apply_next_change().await else {
                continue;
            };
            warn!("the quotas stay as they are: {error}");
            sleep(RETRY_PAUSE).await;
            while self.refresh().await.is_err() {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Applies what is stored now.
    pub(super) async fn refresh(&self) -> Result<(), Error> {
        self.catch_up(&mut *self.applied.lock().await).await
    }

    /// Saves `tenant`'s new quota, or that it has none, and then applies that.
    pub(super) async fn change(
        self: Arc<Self>,
        tenant: Tenant,
        quota: Option<u64>,
    ) -> Result<(), ApiError> {
        // A caller that hangs up must not free the lock while a write is under way.
        let change = tokio::spawn(async move { self.save(tenant, quota).await });
        change.await.map_err(not_saved)?
    }

    async fn save(&self, tenant: Tenant, quota: Option<u64>) -> Result<(), ApiError> {
        let (mut applied, place) = (self.applied.lock().await, &self.connector);
        for _ in 0..MAX_ATTEMPTS {
            self.catch_up(&mut applied).await.map_err(not_saved)?;
            let mut quotas = self.master.quotas().unwrap_or_default();
            let former = match quota {
                Some(bytes) => quotas.insert(tenant.clone(), bytes),
                None => quotas.remove(&tenant),
            };
            if former == quota {
                return Ok(());
            }
            let text = format::render(&quotas).into_bytes();
            // Nothing is saved that the next start would refuse.
            format::parse(&text)
                .map_err(|it| ApiError::Invalid(format!("the policy would be refused: {it}")))?;
            let saved = place.replace(&applied, &text).await;
            if saved.map_err(|it| not_saved(format!("cannot write {place}: {it}")))? {
                return self.apply(Some(text), &mut applied).map_err(not_saved);
            }
        }
        Err(not_saved(format!("others keep changing {place}")))
    }

    async fn apply_next_change(&self) -> Result<(), Error> {
        let seen = self.applied.lock().await.clone();
        self.connector.wait_for_change(&seen).await?;
        self.refresh().await
    }

    async fn catch_up(&self, applied: &mut Stored) -> Result<(), Error> {
        let stored = self.connector.read(applied).await?;
        self.apply(stored, applied)
    }

    fn apply(&self, stored: Stored, applied: &mut Stored) -> Result<(), Error> {
        if stored != *applied {
            let quotas = self.connector.parse(&stored)?;
            let tenants = quotas.len();
            self.set(quotas)?;
            *applied = stored;
            info!(tenants, "the quotas have changed");
        }
        Ok(())
    }

    fn set(&self, quotas: Quotas) -> Result<(), Error> {
        // A policy that parses is within the master's limits.
        (self.master.set_quotas(quotas)).map_err(|_| Error::MasterWithoutQuotas)
    }
}

fn not_saved(cause: impl ToString) -> ApiError {
    ApiError::NotSaved(cause.to_string())
}
