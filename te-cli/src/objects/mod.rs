//! `kvferry put`, `get`, `ls` and `rm`.

mod destination;
pub(crate) mod get;
mod key;
pub(crate) mod ls;
pub(crate) mod put;
pub(crate) mod rm;

use std::{path::Path, time::Duration};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use store_client::{Client, Config, Error, Tenant};
use transfer_engine::Engine;

use crate::{ephemeral_engine::EphemeralEngineFlags, exit::Exit, units};

const BYTES_BAR: &str = "{bar:40} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

#[derive(Debug, clap::Args)]
struct StoreFlags {
    /// The store's master: HOST:PORT, or the etcd:// or redis:// URL where masters are elected
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:50051")]
    master: String,
    /// Whose keys to use
    #[arg(long, value_name = "NAME", default_value_t)]
    tenant: Tenant,
    /// How long to wait for the master, or for room in the store
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::seconds)]
    timeout: Duration,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EphemeralEngineFlags,
}

impl StoreFlags {
    /// Connects for the length of `work`, and leaves no record behind.
    async fn with_client<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let (engine, _metrics) = self.engine.prepare().await?;
        let engine = Engine::start(engine).await?;
        let mut config = Config::default();
        config.timeout = self.timeout;
        config.tenant = self.tenant.clone();
        let result = match Client::connect(engine.clone(), &self.master, config).await {
            Ok(client) => work(&client).await,
            Err(error) => Err(error.into()),
        };
        engine.shutdown().await;
        result
    }
}

/// Gives `error` the exit status that suits it.
fn classify(error: Error) -> anyhow::Error {
    match error {
        Error::NotFound => Exit::Absent.because(error),
        Error::InvalidPattern { .. } | Error::InvalidReplicas => Exit::Usage.because(error),
        error => error.into(),
    }
}

/// Whether `path` stands for standard input or output.
fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Drawn on standard error if that is a terminal, and wiped when dropped.
fn progress(template: &str, len: Option<u64>) -> Result<ProgressBar> {
    let bar = len.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(ProgressStyle::with_template(template)?);
    bar.enable_steady_tick(Duration::from_millis(100));
    Ok(bar.with_finish(ProgressFinish::AndClear))
}
