//! The admin port's routes. Most are Mooncake's, which dashboards and SGLang's `check_server` ask.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Json, Router,
    extract::{FromRequestParts, Query, State},
    http::{StatusCode, request::Parts},
    middleware::from_fn_with_state,
    routing::{get, post},
};
use bytesize::ByteSize;
use hyper_util::service::TowerToHyperService;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use store_master::{Master, MasterAddress, Secret, Stat, Tenant};
use te_net::{Listener, http};

use super::{
    discovery, events, page,
    quotas::{self, Keeper},
    reply::{self, Failure, NOT_FOUND},
    role,
};
use crate::http::gate;

const MAX_LISTED_KEYS: usize = 1_000_000;

type Store = State<Arc<Master>>;
type Refusal = (StatusCode, String);

pub(super) async fn serve(
    listener: Listener,
    on_loopback: Option<Listener>,
    master: Arc<Master>,
    quotas: Option<Arc<Keeper>>,
    election: Option<MasterAddress>,
    secret: Option<Secret>,
) -> Infallible {
    let private = gate::guard(private_routes(&master, quotas), secret);
    let routes = open_routes(&master, election).merge(private);
    let routes = TowerToHyperService::new(routes);
    let again = on_loopback
        .as_ref()
        .map(|it| http::serve(it, routes.clone()));
    tokio::select! {
        never = http::serve(&listener, routes) => never,
        Some(never) = async { Some(again?.await) } => never,
    }
}

/// What Prometheus, health checks and SGLang ask. None tells of a key or changes anything.
fn open_routes(master: &Arc<Master>, election: Option<MasterAddress>) -> Router {
    Router::new()
        .route("/get_all_segments", get(segment_names))
        .route_layer(from_fn_with_state(master.clone(), role::require_leader))
        .route("/metrics", get(metrics))
        .route("/metrics/summary", get(summary))
        .route("/kv_events/status", get(events::status))
        .route("/service_discovery", get(discovery::targets))
        .with_state(master.clone())
        .merge(role::routes(master.clone(), election))
}

fn private_routes(master: &Arc<Master>, quotas: Option<Arc<Keeper>>) -> Router {
    Router::new()
        .route("/get_segments_detail", get(segment_details))
        .route("/query_segment", get(query_segment))
        .route("/get_all_keys", get(all_keys))
        .route("/query_key", get(query_key))
        .route("/batch_query_keys", get(query_keys))
        .route("/api/v1/remove_all", post(remove_all))
        .route("/api/v1/tenant_quotas", quotas::routes(quotas))
        .route_layer(from_fn_with_state(master.clone(), role::require_leader))
        .route("/", get(page::show))
        .with_state(master.clone())
}

async fn metrics() -> Result<String, Refusal> {
    te_metrics::render().map_err(internal)
}

async fn summary(State(master): Store) -> String {
    if !master.is_leader() {
        return "standby\n".to_owned();
    }
    let segments = master.segments();
    let used = ByteSize(segments.iter().map(|segment| segment.used).sum());
    let capacity = ByteSize(segments.iter().map(|segment| segment.capacity).sum());
    format!(
        "{used} of {capacity} used, in {} segments\n",
        segments.len()
    )
}

async fn segment_names(State(master): Store) -> String {
    lines(
        master
            .segments()
            .iter()
            .map(|segment| segment.name.as_bytes()),
    )
}

async fn segment_details(State(master): Store) -> Json<Value> {
    let segments = master.segments();
    let details = segments.iter().map(|segment| {
        json!({
            "segment_name": segment.name,
            "size_bytes": segment.capacity,
            "size_human": ByteSize(segment.capacity).to_string(),
            "status": "OK",
            "allocator_used_bytes": segment.used,
            "allocator_capacity_bytes": segment.capacity,
            "allocator_usage_percent": 100.0 * segment.used as f64 / segment.capacity as f64,
        })
    });
    Json(json!({"total_segments": segments.len(), "segments": details.collect::<Value>()}))
}

#[derive(Deserialize)]
struct OneSegment {
    segment: String,
}

async fn query_segment(
    State(master): Store,
    Query(asked): Query<OneSegment>,
) -> Result<String, Refusal> {
    let found = master
        .segments()
        .into_iter()
        .find(|segment| segment.name == asked.segment);
    let segment = found.ok_or((
        StatusCode::NOT_FOUND,
        "There is no such segment.\n".to_owned(),
    ))?;
    let (name, used, capacity) = (
        lines([segment.name.as_bytes()]),
        segment.used,
        segment.capacity,
    );
    Ok(format!(
        "{name}Used(bytes): {used}\nCapacity(bytes) : {capacity}\n"
    ))
}

/// The tenant that `?tenant_id=` names, or else the default one.
struct Whose(Tenant);

impl<S: Sync> FromRequestParts<S> for Whose {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Failure> {
        let name = reply::tenant_id(&request.uri)?;
        Ok(Self(name.unwrap_or_default().parse()?))
    }
}

async fn all_keys(State(master): Store, Whose(tenant): Whose) -> Result<String, Refusal> {
    let list = move || match master.tenant(tenant).keys(MAX_LISTED_KEYS + 1) {
        keys if keys.len() <= MAX_LISTED_KEYS => Ok(lines(keys.iter().map(Vec::as_slice))),
        _ => Err((
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("There are more than {MAX_LISTED_KEYS} keys.\n"),
        )),
    };
    tokio::task::spawn_blocking(list).await.map_err(internal)?
}

#[derive(Deserialize)]
struct OneKey {
    key: String,
}

async fn query_key(
    State(master): Store,
    Whose(tenant): Whose,
    Query(asked): Query<OneKey>,
) -> Result<Json<Value>, Failure> {
    let stat = master
        .tenant(tenant)
        .stat(asked.key)
        .ok_or(Failure::NotFound)?;
    Ok(reply::success(copies(&stat)))
}

#[derive(Deserialize)]
struct ManyKeys {
    keys: String,
}

async fn query_keys(
    State(master): Store,
    Whose(tenant): Whose,
    Query(asked): Query<ManyKeys>,
) -> Json<Value> {
    let keys = master.tenant(tenant);
    let describe = |key: &str| {
        let values = keys.stat(key).as_ref().map(copies);
        let error = values.is_none().then_some(NOT_FOUND);
        (
            key.to_owned(),
            json!({"ok": values.is_some(), "error": error, "values": values}),
        )
    };
    reply::success(asked.keys.split(',').map(describe).collect::<Map<_, _>>())
}

#[derive(Deserialize)]
struct Removal {
    #[serde(default)]
    force: bool,
}

async fn remove_all(
    State(master): Store,
    Whose(tenant): Whose,
    Query(asked): Query<Removal>,
) -> Result<Json<Value>, Failure> {
    let removed = master.tenant(tenant).remove_all(asked.force).await;
    let removed = removed.map_err(Failure::Unfinished)?;
    Ok(Json(json!({"success": true, "removed_count": removed})))
}

fn copies(stat: &Stat) -> Value {
    let copy = |segment| json!({"size_": stat.len, "transport_endpoint_": segment});
    stat.segments.iter().map(copy).collect()
}

/// One name to a line, even if it holds a line break.
fn lines<'a>(names: impl IntoIterator<Item = &'a [u8]>) -> String {
    let line = |name| {
        String::from_utf8_lossy(name)
            .replace('\n', "\\n")
            .replace('\r', "\\r")
            + "\n"
    };
    names.into_iter().map(line).collect()
}

fn internal(error: impl ToString) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
