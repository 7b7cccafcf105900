//! The admin port's routes. Most are Mooncake's, which dashboards and SGLang's `check_server` ask.

use std::sync::Arc;

use axum::{
    Router,
    extract::{FromRequestParts, Query, Request, State},
    http::{StatusCode, request::Parts},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use te_net::{http::Authorizer, text::escaped};

use super::{
    discovery, page,
    quotas::{self, QuotaSync},
    reply::{self, ApiError, Json, NOT_FOUND},
    role,
};
use crate::{Master, Stat, Tenant};

const MAX_LISTED_KEYS: usize = 1_000_000;

type Store = State<Arc<Master>>;
type TextError = (StatusCode, String);

pub(super) fn router(master: Arc<Master>, quotas: Option<Arc<QuotaSync>>) -> Router {
    let routes = open_routes(&master).merge(private_routes(&master, quotas));
    routes.with_state(master)
}

/// What Prometheus, health checks and SGLang ask. None tells of a key or changes anything.
fn open_routes(master: &Arc<Master>) -> Router<Arc<Master>> {
    Router::new()
        .route("/get_all_segments", get(segment_names))
        .route_layer(from_fn_with_state(master.clone(), role::require_leader))
        .route("/metrics", get(metrics))
        .route("/metrics/summary", get(summary))
        .route("/kv_events/status", get(event_status))
        .route("/service_discovery", get(discovery::targets))
        .merge(role::routes())
}

fn private_routes(master: &Arc<Master>, quotas: Option<Arc<QuotaSync>>) -> Router<Arc<Master>> {
    let authorizer = Arc::new(Authorizer::new(&master.admission));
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
        .route_layer(from_fn_with_state(authorizer, authorize))
}

async fn authorize(authorizer: State<Arc<Authorizer>>, request: Request, next: Next) -> Response {
    match authorizer.refusal(&request) {
        Some(refusal) => refusal.into_response(),
        None => next.run(request).await,
    }
}

async fn metrics() -> Result<String, TextError> {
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

async fn event_status(State(master): Store) -> Json {
    let counts = master.kv_event_counts();
    Json(json!({
        "enabled": master.kv_events_address().is_some(),
        "subscribers": counts.subscribers,
        "published_batches": counts.published_batches,
        "published_events": counts.published_events,
        "dropped_events": counts.dropped_events,
        "skipped_unparsed_keys": counts.skipped_events,
    }))
}

async fn segment_names(State(master): Store) -> String {
    lines(master.segments().iter().map(|segment| &segment.name))
}

async fn segment_details(State(master): Store) -> Json {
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
    Query(params): Query<OneSegment>,
) -> Result<String, TextError> {
    let mut segments = master.segments().into_iter();
    let found = segments.find(|segment| segment.name == params.segment);
    let segment = found.ok_or((StatusCode::NOT_FOUND, "There is no such segment.\n".into()))?;
    let (name, used, capacity) = (escaped(segment.name), segment.used, segment.capacity);
    Ok(format!(
        "{name}\nUsed(bytes): {used}\nCapacity(bytes) : {capacity}\n"
    ))
}

/// The tenant that `?tenant_id=` names, or else the default one.
struct TenantParam(Tenant);

impl<S: Sync> FromRequestParts<S> for TenantParam {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let name = reply::tenant_id(&request.uri)?;
        Ok(Self(name.unwrap_or_default().parse()?))
    }
}

async fn all_keys(
    State(master): Store,
    TenantParam(tenant): TenantParam,
) -> Result<String, TextError> {
    let list = move || match master.tenant(tenant).keys(MAX_LISTED_KEYS + 1) {
        keys if keys.len() <= MAX_LISTED_KEYS => Ok(lines(keys)),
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
    TenantParam(tenant): TenantParam,
    Query(params): Query<OneKey>,
) -> Result<Json, ApiError> {
    let stat = master
        .tenant(tenant)
        .stat(params.key)
        .ok_or(ApiError::NotFound)?;
    Ok(reply::success(copies(&stat)))
}

#[derive(Deserialize)]
struct ManyKeys {
    keys: String,
}

async fn query_keys(
    State(master): Store,
    TenantParam(tenant): TenantParam,
    Query(params): Query<ManyKeys>,
) -> Json {
    let keys = master.tenant(tenant);
    let describe = |key: &str| {
        let values = keys.stat(key).as_ref().map(copies);
        let error = values.is_none().then_some(NOT_FOUND);
        (
            key.to_owned(),
            json!({"ok": values.is_some(), "error": error, "values": values}),
        )
    };
    reply::success(params.keys.split(',').map(describe).collect::<Map<_, _>>())
}

#[derive(Deserialize)]
struct Removal {
    #[serde(default)]
    force: bool,
}

async fn remove_all(
    State(master): Store,
    TenantParam(tenant): TenantParam,
    Query(params): Query<Removal>,
) -> Result<Json, ApiError> {
    let removed = master.tenant(tenant).remove_all(params.force).await;
    let removed = removed.map_err(ApiError::Unfinished)?;
    Ok(Json(json!({"success": true, "removed_count": removed})))
}

fn copies(stat: &Stat) -> Value {
    let copy = |segment| json!({"size_": stat.len, "transport_endpoint_": segment});
    stat.segments.iter().map(copy).collect()
}

/// One name to a line, even if it holds a line break.
fn lines(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    names.into_iter().map(|name| escaped(name) + "\n").collect()
}

fn internal(error: impl ToString) -> TextError {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
