use std::path::PathBuf;

use metadata::Register;

use super::connector::{Connector, Stored};
use crate::{Quotas, admin::error::Error};

/// Tenants' quotas as Mooncake stores them: YAML, in a file or in etcd.
///
/// Start the master with [its quotas](Self::quotas), and give it to the admin port. The master then
/// follows what is stored, and `/api/v1/tenant_quotas` saves changes there.
#[derive(Clone, Debug)]
pub struct QuotaPolicy {
    pub(super) connector: Connector,
    pub(super) stored: Stored,
    quotas: Quotas,
}

impl QuotaPolicy {
    /// Reads the file at `path`, which must exist.
    pub async fn from_file(path: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::read(Connector::File(path.into())).await
    }

    /// Reads the key of `cluster` from etcd's `members`, which commas separate. With no such key,
    /// no tenant has a quota yet. Needs the cargo feature `etcd`.
    pub async fn from_etcd(members: &str, cluster: &str) -> Result<Self, Error> {
        let cluster = cluster.trim().trim_end_matches('/');
        let key = format!("mooncake-store/{cluster}/tenant_quota_policy");
        let location = format!("etcd://{}", members.trim()).parse();
        let register = location.and_then(|location| Register::open(location, key));
        let register = register.map_err(|cause| Error::Policy {
            // The members may come with a password.
            place: "etcd".to_owned(),
            cause: cause.into(),
        })?;
        Self::read(Connector::Etcd(register)).await
    }

    /// The quotas that it held when it was read, for [`Config::quotas`](crate::Config::quotas).
    pub fn quotas(&self) -> &Quotas {
        &self.quotas
    }

    async fn read(connector: Connector) -> Result<Self, Error> {
        let stored = connector.read(&None).await?;
        Ok(Self {
            quotas: connector.parse(&stored)?,
            connector,
            stored,
        })
    }
}
