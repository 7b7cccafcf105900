//! What the long-running commands share: metrics, saying that they are ready, and being stopped.

use std::{
    fmt, io,
    net::{IpAddr, TcpListener},
};

use anyhow::{Context, Result};
use te_metrics::Exporter;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::info;
use transfer_engine::EngineConfig;

use crate::{
    child::{CHILD_VARIABLE, READY, parent_gone},
    detach,
};

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct MetricsFlags {
    /// Serve Prometheus metrics at /metrics on this port
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// The IP address for the metrics [default: the one listened on]
    #[arg(long, value_name = "IP", requires = "metrics_port")]
    metrics_host: Option<IpAddr>,
}

impl MetricsFlags {
    /// Serves beside an engine, on the socket of an `earlier` process if that has the address. The
    /// port stays open for as long as the result is kept.
    pub(crate) async fn serve(
        &self,
        earlier: Option<TcpListener>,
        engine: &EngineConfig,
    ) -> Result<Option<Exporter>> {
        let (default_host, admission) = (engine.listen.host(), engine.admission());
        let Some(port) = self.metrics_port else {
            return Ok(None);
        };
        let address = match self.metrics_host {
            Some(ip) => (ip, port).into(),
            None => (tokio::net::lookup_host((default_host, port)).await?.next())
                .with_context(|| format!("{default_host} has no address"))?,
        };
        let exporter = match earlier.filter(|it| it.local_addr().is_ok_and(|it| it == address)) {
            Some(listener) => te_metrics::serve_on(listener, admission)?,
            None => te_metrics::serve_with(address, admission)?,
        };
        info!("metrics at http://{}/metrics", exporter.local_addr());
        Ok(Some(exporter))
    }
}

/// The signals that ask a command to stop. None is missed while this is kept.
pub(crate) struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
}

impl StopSignals {
    pub(crate) fn listen() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    pub(crate) async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}

/// Says where the command serves, and returns when it should stop, with any further signals.
pub(crate) async fn serve_until_stopped(address: impl fmt::Display) -> Result<StopSignals> {
    let mut signals = StopSignals::listen()?;
    let is_child = std::env::var_os(CHILD_VARIABLE).is_some();
    match is_child {
        true => println!("{READY}{address}"),
        false => eprintln!("{READY}{address}"),
    }
    detach::tell_starter(format_args!("{READY}{address}"));
    tokio::select! {
        () = signals.next() => {}
        () = parent_gone(), if is_child => {}
    }
    Ok(signals)
}
