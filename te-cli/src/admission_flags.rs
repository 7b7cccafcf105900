//! The flags that say who may enter a command's ports.

use std::path::PathBuf;

use anyhow::{Context, Result};
use te_net::{Admission, TrustedNetworks, auth::Secret};
use tokio::process::Command;

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct AdmissionFlags {
    /// A file that holds the cluster secret [default: the variable KVFERRY_SECRET, or none]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Who may call from other hosts if there is no secret, such as 10.1.0.0/16,10.2.0.7; `default`
    /// is the private ranges and this host's own subnets
    #[arg(long, value_name = "NETWORKS", default_value_t)]
    trusted_networks: TrustedNetworks,
}

impl AdmissionFlags {
    pub(crate) fn read(&self) -> Result<Admission> {
        let secret = match &self.secret_file {
            Some(path) => {
                Some(Secret::from_file(path).with_context(|| path.display().to_string())?)
            }
            None => Secret::from_env()?,
        };
        Ok(Admission::new(&secret, &self.trusted_networks))
    }

    /// A child inherits the secret's variables by itself.
    pub(crate) fn pass_on(&self, child: &mut Command) {
        child.arg(format!("--trusted_networks={}", self.trusted_networks));
        if let Some(path) = &self.secret_file {
            child.arg("--secret_file").arg(path);
        }
    }
}
