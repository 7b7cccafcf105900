//! The flags of tenants' quotas.

use anyhow::{Result, bail};
use clap::ValueEnum;
use store_master::admin::QuotaPolicy;

use crate::gflags::{self, given};

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case", mut_args = gflags::boolean)]
pub(super) struct QuotaFlags {
    /// Give each tenant a quota of memory, without which it cannot write
    #[arg(long)]
    enable_multi_tenants: bool,
    /// What keeps the policy of quotas
    #[arg(long, value_name = "TYPE", default_value = "file", ignore_case = true)]
    tenant_quota_connector_type: ConnectorType,
    /// That file's path, or etcd's members
    #[arg(long, value_name = "PLACE")]
    tenant_quota_connector_uri: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum ConnectorType {
    // Mooncake's files may leave it empty.
    #[value(alias = "")]
    File,
    Etcd,
}

impl QuotaFlags {
    pub(super) fn use_cluster_id(&self) -> bool {
        self.tenant_quota_connector_type == ConnectorType::Etcd
    }

    /// The policy, if the master is to have quotas.
    pub(super) async fn load(&self, cluster: &str) -> Result<Option<QuotaPolicy>> {
        let kind = self.tenant_quota_connector_type;
        let place = given(&self.tenant_quota_connector_uri);
        let policy = match (self.enable_multi_tenants, kind, place) {
            (false, ConnectorType::File, None) => return Ok(None),
            (false, ..) => bail!(
                "--tenant_quota_connector_type and --tenant_quota_connector_uri would limit \
                 nothing without --enable_multi_tenants"
            ),
            (true, _, None) => bail!(
                "--enable_multi_tenants needs the quotas' policy in --tenant_quota_connector_uri; \
                 tenants have their own keys without either"
            ),
            (true, ConnectorType::File, Some(path)) => QuotaPolicy::from_file(path).await?,
            (true, ConnectorType::Etcd, Some(members)) => {
                QuotaPolicy::from_etcd(members, cluster).await?
            }
        };
        Ok(Some(policy))
    }
}
