//! The engine of a command that comes and goes beside a running node, and may share its settings.

use std::time::Duration;

use anyhow::Result;
use clap::Arg;
use te_metrics::Exporter;
use transfer_engine::{EngineConfig, PeerAddress};

use crate::engine_flags::EngineFlags;

#[derive(Debug, clap::Args)]
#[command(mut_args = hide_metrics)]
pub(crate) struct EphemeralEngineFlags {
    #[command(flatten)]
    engine: EngineFlags,
}

impl EphemeralEngineFlags {
    /// The engine's settings, less the name and the ports that the node holds; and the metrics port.
    pub(crate) async fn prepare(&self) -> Result<(EngineConfig, Option<Exporter>)> {
        let mut config = self.engine.config()?;
        config.listen = PeerAddress::new(config.listen.host(), 0);
        (config.name, config.tcp_port) = (None, 0);
        config.start_timeout = Duration::ZERO;
        let metrics = self.engine.metrics.serve(None, &config).await?;
        Ok((config, metrics))
    }
}

/// A hidden flag is not read from variables or the file, where the port is the node's.
fn hide_metrics(flag: Arg) -> Arg {
    match flag.get_id().as_str() {
        "metrics_port" | "metrics_host" => flag.hide(true),
        _ => flag,
    }
}
