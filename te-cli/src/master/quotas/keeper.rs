//! Keeps a master's quotas the same as the stored policy, which alone is the truth.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use store_master::{Master, Quotas, Tenant};
use tokio::{sync::Mutex, time::sleep};
use tracing::{info, warn};

use super::{
    connector::{Connector, Stored},
    policy,
};
use crate::{master::reply::Failure, settings};

const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// How often a change starts over because another writer came first.
const MAX_ATTEMPTS: usize = 8;

/// The policy at the master's start.
#[derive(Debug)]
pub(in crate::master) struct Loaded {
    pub(in crate::master) quotas: Quotas,
    connector: Connector,
    stored: Stored,
}

#[derive(Debug)]
pub(in crate::master) struct Keeper {
    pub(super) master: Arc<Master>,
    connector: Connector,
    /// What the master's quotas came from. Held from a read of the connector until that is applied,
    /// so that an older policy never replaces a newer one.
    applied: Mutex<Stored>,
}

impl Loaded {
    pub(super) async fn read(connector: Connector) -> Result<Self> {
        let read = async {
            let stored = connector.read(&None).await?;
            anyhow::Ok((parse(&stored)?, stored))
        };
        let (quotas, stored) = read.await.with_context(|| unusable(&connector))?;
        Ok(Self {
            quotas,
            connector,
            stored,
        })
    }
}

impl Keeper {
    /// Until the runtime ends, `master` follows the policy, also while it stands by.
    pub(in crate::master) fn start(master: Arc<Master>, policy: Loaded) -> Arc<Self> {
        info!(
            tenants = policy.quotas.len(),
            "quotas from {}", policy.connector
        );
        let keeper = Arc::new(Self {
            master,
            connector: policy.connector,
            applied: Mutex::new(policy.stored),
        });
        tokio::spawn(follow(keeper.clone()));
        keeper
    }

    /// Applies what is stored now.
    pub(super) async fn refresh(&self) -> Result<()> {
        self.catch_up(&mut *self.applied.lock().await).await
    }

    /// Saves `tenant`'s new quota, or that it has none, and then applies that.
    pub(super) async fn change(
        self: Arc<Self>,
        tenant: Tenant,
        quota: Option<u64>,
    ) -> Result<(), Failure> {
        // A caller that hangs up must not free the lock while a write is under way.
        let change = tokio::spawn(async move { self.save(tenant, quota).await });
        change
            .await
            .map_err(|error| Failure::NotSaved(error.into()))?
    }

    async fn save(&self, tenant: Tenant, quota: Option<u64>) -> Result<(), Failure> {
        let mut applied = self.applied.lock().await;
        for _ in 0..MAX_ATTEMPTS {
            self.catch_up(&mut applied)
                .await
                .map_err(Failure::NotSaved)?;
            let mut quotas = self.master.quotas().unwrap_or_default();
            let former = match quota {
                Some(bytes) => quotas.insert(tenant.clone(), bytes),
                None => quotas.remove(&tenant),
            };
            if former == quota {
                return Ok(());
            }
            let text = policy::render(&quotas);
            // Nothing is saved that the next start would refuse.
            let stored = Some(text.clone().into_bytes());
            parse(&stored).map_err(|error| {
                Failure::Invalid(format!("the policy would be refused: {error:#}"))
            })?;
            let saved = self.connector.replace(&applied, &text).await;
            let saved = saved.with_context(|| format!("cannot write {}", self.connector));
            if saved.map_err(Failure::NotSaved)? {
                return self.apply(stored, &mut applied).map_err(Failure::NotSaved);
            }
        }
        Err(Failure::NotSaved(anyhow!(
            "others keep changing {}",
            self.connector
        )))
    }

    async fn catch_up(&self, applied: &mut Stored) -> Result<()> {
        let stored = self.connector.read(applied).await;
        let outcome = stored.and_then(|stored| self.apply(stored, applied));
        outcome.with_context(|| unusable(&self.connector))
    }

    fn apply(&self, stored: Stored, applied: &mut Stored) -> Result<()> {
        if stored != *applied {
            let quotas = parse(&stored)?;
            let tenants = quotas.len();
            self.master.set_quotas(quotas)?;
            *applied = stored;
            info!(tenants, "the quotas have changed");
        }
        Ok(())
    }

    async fn take_news(&self) -> Result<()> {
        let seen = self.applied.lock().await.clone();
        let news = self.connector.wait_for_news(&seen).await;
        news.with_context(|| unusable(&self.connector))?;
        self.refresh().await
    }
}

async fn follow(keeper: Arc<Keeper>) -> Infallible {
    let mut is_failing = false;
    loop {
        let outcome = match is_failing {
            true => keeper.refresh().await,
            false => keeper.take_news().await,
        };
        if let Err(error) = &outcome {
            if !is_failing {
                warn!("the quotas stay as they are: {error:#}");
            }
            sleep(RETRY_PAUSE).await;
        }
        is_failing = outcome.is_err();
    }
}

fn parse(stored: &Stored) -> Result<Quotas> {
    match stored {
        Some(bytes) => policy::parse(&settings::text_of(&bytes[..])?),
        None => Ok(Quotas::new()),
    }
}

fn unusable(connector: &Connector) -> String {
    format!("cannot use the quotas in {connector}")
}
