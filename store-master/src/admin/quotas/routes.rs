//! `/api/v1/tenant_quotas`.

use std::{sync::Arc, time::Duration};

use axum::{
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::Uri,
    routing::{MethodRouter, get},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{format::MAX_QUOTA, sync::QuotaSync};
use crate::{
    Master, Tenant, TenantReport,
    admin::reply::{self, ApiError, Json},
};

const MAX_BODY_BYTES: usize = 4 << 10;
/// How long a GET waits for the stored policy, before it tells of the one in force.
const REFRESH_WAIT: Duration = Duration::from_millis(500);

type MaybeSync = State<Option<Arc<QuotaSync>>>;
type Answer = Result<Json, ApiError>;

pub(in crate::admin) fn routes(sync: Option<Arc<QuotaSync>>) -> MethodRouter<Arc<Master>> {
    let methods = get(show).put(set).delete(unset).with_state(sync);
    methods.layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

async fn show(State(sync): MaybeSync, uri: Uri) -> Answer {
    let sync = sync.ok_or(ApiError::NoQuotas)?;
    // A master that has just taken over may not have heard of its predecessor's last change.
    let _ = timeout(REFRESH_WAIT, sync.refresh()).await;
    Ok(reply::success(match named(&uri)? {
        Some(tenant) => describe(&account(&sync, &tenant).ok_or(ApiError::NotFound)?),
        None => accounts(&sync).map(|it| describe(&it)).collect(),
    }))
}

/// The body is JSON whatever its type is said to be, as it is for `curl -d`.
async fn set(State(sync): MaybeSync, uri: Uri, body: Bytes) -> Answer {
    #[derive(Deserialize)]
    struct Request {
        requested_quota_bytes: u64,
    }

    let sync = sync.ok_or(ApiError::NoQuotas)?;
    let tenant = named(&uri)?.ok_or_else(nameless)?;
    let request = serde_json::from_slice::<Request>(&body);
    let request = request.map_err(|error| ApiError::Invalid(format!("invalid body: {error}")))?;
    let quota = request.requested_quota_bytes;
    if !(1..=MAX_QUOTA).contains(&quota) {
        let reason = format!("requested_quota_bytes must be from 1 to {MAX_QUOTA}");
        return Err(ApiError::Invalid(reason));
    }
    sync.clone().change(tenant.clone(), Some(quota)).await?;
    Ok(reply::success(
        account(&sync, &tenant).as_ref().map(describe),
    ))
}

async fn unset(State(sync): MaybeSync, uri: Uri) -> Answer {
    let sync = sync.ok_or(ApiError::NoQuotas)?;
    let tenant = named(&uri)?.ok_or_else(nameless)?;
    let account = account(&sync, &tenant).filter(|it| it.requested_quota_bytes.is_some());
    if account.as_ref().is_some_and(|it| it.keys > 0) {
        return Err(ApiError::TenantNotEmpty);
    }
    sync.change(tenant, None).await?;
    Ok(reply::success(account.as_ref().map(describe)))
}

/// An empty name is refused here, as in Mooncake: it is more likely a variable that was not set.
fn named(uri: &Uri) -> Result<Option<Tenant>, ApiError> {
    match reply::tenant_id(uri)?.as_deref() {
        None => Ok(None),
        Some("") => Err(nameless()),
        Some(name) => Ok(Some(name.parse()?)),
    }
}

fn nameless() -> ApiError {
    ApiError::Invalid("missing tenant_id: name a tenant with ?tenant_id=".to_owned())
}

/// The tenants that have a quota or an object.
fn accounts(sync: &QuotaSync) -> impl Iterator<Item = TenantReport> {
    let tenants = sync.master.report().unwrap_or_default().tenants;
    (tenants.into_iter()).filter(|it| it.requested_quota_bytes.is_some() || it.keys > 0)
}

fn account(sync: &QuotaSync, tenant: &Tenant) -> Option<TenantReport> {
    accounts(sync).find(|it| it.name == tenant.name())
}

fn describe(account: &TenantReport) -> Value {
    let requested = account.requested_quota_bytes;
    json!({
        "tenant_id": account.name,
        "requested_quota_bytes": requested.unwrap_or(0),
        "effective_quota_bytes": account.effective_quota_bytes,
        "charged_bytes": account.charged_bytes,
        "admission_closed": requested.is_none(),
        "over_quota": account.charged_bytes > account.effective_quota_bytes,
        "has_explicit_policy": requested.is_some(),
    })
}
