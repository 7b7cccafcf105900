//! A store's health, and the metrics port of one that asks for that.

use store_client::Client;
use te_metrics::Exporter;
use transfer_engine::Engine;

use super::{HEALTH_PATIENCE, codes::INVALID_PARAMS, connection::Refusal};

pub(super) async fn has_master(client: Client) -> bool {
    let usage = tokio::time::timeout(HEALTH_PATIENCE, client.usage()).await;
    usage.is_ok_and(|usage| usage.is_ok())
}

/// Serves on the engine's host. The ranks of a server share their settings, so one that finds
/// `port` taken uses any other, which Prometheus learns from the master.
pub(super) async fn serve(engine: &Engine, port: u16) -> Result<Exporter, Refusal> {
    let ip = engine.local_addr().ip();
    let serve = |port| te_metrics::serve_with((ip, port), engine.admission().clone());
    let exporter = serve(port).or_else(|error| {
        tracing::warn!(%error, "client_http_port cannot be had, so the metrics get another");
        serve(0)
    });
    exporter.map_err(|cause| (INVALID_PARAMS, format!("cannot serve metrics: {cause}")))
}
