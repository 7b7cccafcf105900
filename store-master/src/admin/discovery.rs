//! Prometheus's HTTP service discovery.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode, header::HOST},
};
use serde_json::json;
use transport_core::PeerAddress;

use super::reply::Json;
use crate::Master;

const HTTP_PORT: u16 = 80;

/// This master, and each process of its store that serves metrics. A standby lists itself alone.
pub(super) async fn targets(
    State(master): State<Arc<Master>>,
    headers: HeaderMap,
) -> Result<Json, (StatusCode, &'static str)> {
    // The address that brought Prometheus here works, whatever the port is bound to or behind.
    let host = headers.get(HOST).and_then(|host| host.to_str().ok());
    let own = host.and_then(|host| PeerAddress::with_default_port(host, HTTP_PORT).ok());
    let own = own.ok_or((StatusCode::BAD_REQUEST, "Send a Host header.\n"))?;

    // The engines of one process share an exporter, which must be scraped once.
    let mut lends = BTreeMap::<_, bool>::new();
    for client in master.report().unwrap_or_default().clients {
        if let Some(address) = client.metrics_address {
            *lends.entry(address).or_default() |= client.is_donor;
        }
    }
    let (nodes, clients): (Vec<_>, Vec<_>) = lends.keys().partition(|&address| lends[address]);
    Ok(Json(json!([
        {"labels": {"role": "master"}, "targets": [own.to_string()]},
        {"labels": {"role": "node"}, "targets": nodes},
        {"labels": {"role": "client"}, "targets": clients},
    ])))
}
