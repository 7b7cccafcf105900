//! The admin routes that say which master leads.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    http::StatusCode,
    middleware::Next,
    response::{IntoResponse, Response},
    routing::get,
};
use serde_json::json;
use tokio::time::timeout;

use super::reply::Json;
use crate::Master;

/// How long `/leader` waits for the election's store.
const LEADER_TIMEOUT: Duration = Duration::from_millis(500);
const STORE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn routes() -> Router<Arc<Master>> {
    Router::new()
        .route("/health", get(health))
        .route("/role", get(role))
        .route("/ha_status", get(status))
        .route("/leader", get(leader))
}

/// Keeps a missing index from passing for an empty one, even if the term ends during the request.
pub(super) async fn require_leader(
    State(master): State<Arc<Master>>,
    request: Request,
    next: Next,
) -> Response {
    if master.is_leader() {
        let response = next.run(request).await;
        if master.is_leader() {
            return response;
        }
    }
    let advice = "This master is a standby. /leader names the one to ask.\n";
    (StatusCode::SERVICE_UNAVAILABLE, advice).into_response()
}

async fn health(State(master): State<Arc<Master>>) -> Json {
    let leads = master.is_leader();
    let (role, state) = role_and_state(leads);
    Json(json!({
        "status": "ok",
        "role": role,
        "ha_state": state,
        "service_ready": leads,
        "leader_address": master.advertised_address().filter(|_| leads),
        "view_version": null,
    }))
}

async fn role(State(master): State<Arc<Master>>) -> &'static str {
    role_and_state(master.is_leader()).0
}

async fn status(State(master): State<Arc<Master>>) -> &'static str {
    role_and_state(master.is_leader()).1
}

async fn leader(State(master): State<Arc<Master>>) -> Json {
    let address = match master.election.clone() {
        Some(election) if !master.is_leader() => {
            // It goes on after the answer, or it would never give up on a frozen member of etcd.
            let asking =
                tokio::spawn(
                    async move { timeout(STORE_TIMEOUT, election.resolve()).await.ok()?.ok() },
                );
            let named = timeout(LEADER_TIMEOUT, asking).await;
            named.ok().and_then(Result::ok).flatten()
        }
        _ => master.advertised_address().map(str::to_owned),
    };
    Json(json!({"present": address.is_some(), "leader_address": address, "view_version": null}))
}

fn role_and_state(leads: bool) -> (&'static str, &'static str) {
    match leads {
        true => ("leader", "serving"),
        false => ("standby", "standby"),
    }
}
