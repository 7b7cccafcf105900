//! `/api/v1/tenant_quotas`.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::Uri,
    routing::{MethodRouter, get},
};
use serde::Deserialize;
use serde_json::{Value, json};
use store_master::{Master, Tenant, TenantReport};
use tokio::time::timeout;

use super::{Keeper, policy::MAX_QUOTA};
use crate::master::reply::{self, Failure};

const MAX_BODY_BYTES: usize = 4 << 10;
/// How long a GET waits for the stored policy, before it tells of the one in force.
const REFRESH_WAIT: Duration = Duration::from_millis(500);

type MaybeKeeper = State<Option<Arc<Keeper>>>;
type Answer = Result<Json<Value>, Failure>;

pub(in crate::master) fn routes(keeper: Option<Arc<Keeper>>) -> MethodRouter<Arc<Master>> {
    let methods = get(show).put(set).delete(unset).with_state(keeper);
    methods.layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

async fn show(State(keeper): MaybeKeeper, uri: Uri) -> Answer {
    let keeper = keeper.ok_or(Failure::NoQuotas)?;
    // A master that has just taken over may not have heard of its predecessor's last change.
    let _ = timeout(REFRESH_WAIT, keeper.refresh()).await;
    Ok(reply::success(match named(&uri)? {
        Some(tenant) => describe(&account(&keeper, &tenant).ok_or(Failure::NotFound)?),
        None => accounts(&keeper).map(|it| describe(&it)).collect(),
    }))
}

/// The body is JSON whatever its type is said to be, as it is for `curl -d`.
async fn set(State(keeper): MaybeKeeper, uri: Uri, body: Bytes) -> Answer {
    #[derive(Deserialize)]
    struct Request {
        requested_quota_bytes: u64,
    }

    let keeper = keeper.ok_or(Failure::NoQuotas)?;
    let tenant = named(&uri)?.ok_or_else(nameless)?;
    let request = serde_json::from_slice::<Request>(&body);
    let request = request.map_err(|error| Failure::Invalid(format!("invalid body: {error}")))?;
    let quota = request.requested_quota_bytes;
    if !(1..=MAX_QUOTA).contains(&quota) {
        let reason = format!("requested_quota_bytes must be from 1 to {MAX_QUOTA}");
        return Err(Failure::Invalid(reason));
    }
    keeper.clone().change(tenant.clone(), Some(quota)).await?;
    Ok(reply::success(
        account(&keeper, &tenant).as_ref().map(describe),
    ))
}

async fn unset(State(keeper): MaybeKeeper, uri: Uri) -> Answer {
    let keeper = keeper.ok_or(Failure::NoQuotas)?;
    let tenant = named(&uri)?.ok_or_else(nameless)?;
    let account = account(&keeper, &tenant).filter(|it| it.requested_quota_bytes.is_some());
    if account.as_ref().is_some_and(|it| it.keys > 0) {
        return Err(Failure::TenantNotEmpty);
    }
    keeper.change(tenant, None).await?;
    Ok(reply::success(account.as_ref().map(describe)))
}

/// An empty name is refused here, as in Mooncake: it is more likely a variable that was not set.
fn named(uri: &Uri) -> Result<Option<Tenant>, Failure> {
    match reply::tenant_id(uri)?.as_deref() {
        None => Ok(None),
        Some("") => Err(nameless()),
        Some(name) => Ok(Some(name.parse()?)),
    }
}

fn nameless() -> Failure {
    Failure::Invalid("missing tenant_id: name a tenant with ?tenant_id=".to_owned())
}

/// The tenants that have a quota or an object.
fn accounts(keeper: &Keeper) -> impl Iterator<Item = TenantReport> {
    let tenants = keeper.master.report().unwrap_or_default().tenants;
    (tenants.into_iter()).filter(|it| it.requested_quota_bytes.is_some() || it.keys > 0)
}

fn account(keeper: &Keeper, tenant: &Tenant) -> Option<TenantReport> {
    accounts(keeper).find(|it| it.name == tenant.name())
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
