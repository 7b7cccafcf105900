//! Where a command finds the cluster secret.

use std::path::PathBuf;

use anyhow::{Context, Result};
use te_net::auth::Secret;
use tokio::process::Command;

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct SecretFlag {
    /// A file that holds the cluster secret [default: the variable KVFERRY_SECRET, or none]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
}

impl SecretFlag {
    pub(crate) fn read(&self) -> Result<Option<Secret>> {
        Ok(match &self.secret_file {
            Some(path) => {
                Some(Secret::from_file(path).with_context(|| path.display().to_string())?)
            }
            None => Secret::from_env()?,
        })
    }

    /// A child inherits the variables by itself.
    pub(crate) fn pass_on(&self, child: &mut Command) {
        if let Some(path) = &self.secret_file {
            child.arg("--secret_file").arg(path);
        }
    }
}
