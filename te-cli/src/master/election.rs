//! The flags that say how one master follows another, in our spelling and in Mooncake's.

use std::{env, time::Duration};

use anyhow::{Context, Result, bail};
use store_master::{Config, MasterAddress};
use tracing::warn;

use crate::{
    gflags::{self, given},
    mooncake::CLUSTER_VARIABLE,
    units,
};

/// An empty value counts as none, as it does in Mooncake's files.
#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case", mut_args = gflags::boolean)]
pub(super) struct ElectionFlags {
    /// Stand for election at this etcd:// or redis:// URL, and serve only while leading
    // Text, since clap would quote a password along with a value that it refuses.
    #[arg(long, value_name = "URL")]
    election: Option<String>,
    /// The cluster's name, unless that URL has one [default: mooncake_cluster]
    #[arg(long, value_name = "NAME", env = CLUSTER_VARIABLE)]
    cluster_id: Option<String>,
    /// The HOST or HOST:PORT to publish when elected [default: the one listened on]
    #[arg(long, value_name = "ADDRESS")]
    advertised_address: Option<String>,
    /// How long a leader lasts without renewing, in seconds or with a unit [default: 2s]
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    leader_lease: Option<Duration>,
    /// With no election, record here which donors the next master may believe [default:
    /// $XDG_STATE_HOME/kvferry/master-PORT.roster]
    #[arg(long, value_name = "FILE")]
    roster_file: Option<String>,
    /// Mooncake's --election: stand at --ha_backend_connstring, or else at --etcd_endpoints
    #[arg(long)]
    enable_ha: bool,
    /// With --enable_ha: etcd or redis [default: etcd]
    #[arg(long, value_name = "TYPE")]
    ha_backend_type: Option<String>,
    /// With --enable_ha: where that store is
    #[arg(long, value_name = "ADDRESS")]
    ha_backend_connstring: Option<String>,
    /// With --enable_ha: etcd's members, separated by semicolons or commas
    #[arg(long, value_name = "ADDRESSES")]
    etcd_endpoints: Option<String>,
}

impl ElectionFlags {
    pub(super) fn configure(&self, config: &mut Config, is_cluster_used: bool) -> Result<()> {
        for name in ["MC_ETCD_CA_FILE", "MC_ETCD_TLS_CA_CERT"] {
            if env::var_os(name).is_some_and(|it| !it.is_empty()) {
                bail!(
                    "{name} cannot be honoured: unset it, and add ?cacert=FILE to https:// members"
                );
            }
        }
        config.election = self.election()?;
        config.advertised_address = given(&self.advertised_address).map(Into::into);
        config.leader_lease = self.leader_lease.unwrap_or(config.leader_lease);
        config.roster_file = given(&self.roster_file).map(Into::into);
        if config.election.is_none() {
            self.warn_of_idle_flags(is_cluster_used);
        }
        Ok(())
    }

    /// The name of the cluster, which the election's URL may have given.
    pub(super) fn cluster<'a>(&'a self, config: &'a Config) -> &'a str {
        let elected = config.election.as_ref().and_then(MasterAddress::cluster);
        (elected.or(given(&self.cluster_id))).unwrap_or(MasterAddress::DEFAULT_CLUSTER)
    }

    fn election(&self) -> Result<Option<MasterAddress>> {
        let (flag, url) = match given(&self.election) {
            Some(url) => ("--election", url.to_owned()),
            None if self.enable_ha => ("--enable_ha", self.mooncake_url()?),
            None => return Ok(None),
        };
        let address: MasterAddress = url.parse().context(flag)?;
        Ok(Some(match given(&self.cluster_id) {
            Some(name) => address.or_cluster(name).context("--cluster_id")?,
            None => address,
        }))
    }

    fn mooncake_url(&self) -> Result<String> {
        let backend = given(&self.ha_backend_type).unwrap_or("etcd");
        let store = given(&self.ha_backend_connstring);
        match backend.to_ascii_lowercase().as_str() {
            "etcd" => {
                let members = (store.or(given(&self.etcd_endpoints)))
                    .context("--enable_ha needs --etcd_endpoints or --ha_backend_connstring")?;
                Ok(format!("etcd://{members}"))
            }
            "redis" => {
                let store =
                    store.context("--ha_backend_type=redis needs --ha_backend_connstring")?;
                Ok(match store.contains("://") {
                    true => store.to_owned(),
                    false => format!("redis://{store}"),
                })
            }
            _ => bail!("--ha_backend_type is {backend:?}, but must be etcd or redis"),
        }
    }

    fn warn_of_idle_flags(&self, is_cluster_used: bool) {
        let cluster = given(&self.cluster_id).filter(|_| !is_cluster_used);
        let texts = [
            ("advertised_address", given(&self.advertised_address), ""),
            ("cluster_id", cluster, MasterAddress::DEFAULT_CLUSTER),
            ("ha_backend_type", given(&self.ha_backend_type), "etcd"),
            (
                "ha_backend_connstring",
                given(&self.ha_backend_connstring),
                "",
            ),
            ("etcd_endpoints", given(&self.etcd_endpoints), ""),
        ];
        let texts = texts.map(|(flag, value, default)| (value? != default).then_some(flag));
        let lease = self.leader_lease.map(|_| "leader_lease");
        for flag in texts.into_iter().chain([lease]).flatten() {
            warn!("--{flag} has no effect without --election or --enable_ha");
        }
    }
}

#[cfg(all(test, feature = "etcd"))]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn url(flags: &str) -> Result<String> {
        let command = ElectionFlags::augment_args(Command::new("master").no_binary_name(true));
        ElectionFlags::from_arg_matches(
            &command.try_get_matches_from(flags.split(' ').chain(["--enable_ha"]))?,
        )?
        .election()
        .map(|address| address.unwrap().to_string())
    }

    #[test]
    fn mooncakes_flags_become_a_url() {
        for (flags, expected) in [
            ("--etcd_endpoints=a:1;http://b:2", "etcd://a:1,b:2"),
            (
                "--etcd_endpoints=a:1 --ha_backend_connstring=",
                "etcd://a:1",
            ),
            (
                "--etcd_endpoints=a:1 --ha_backend_connstring=etcd://c:3",
                "etcd://c:3",
            ),
            (
                "--ha_backend_type=Redis --ha_backend_connstring=a:1 --cluster_id=blue",
                "redis://a:1?cluster=blue",
            ),
        ] {
            assert_eq!(url(flags).unwrap(), expected);
        }
        for flags in [
            "--etcd_endpoints=",
            "--ha_backend_type=k8s",
            "--ha_backend_type=redis",
        ] {
            assert!(url(flags).is_err());
        }
    }
}
