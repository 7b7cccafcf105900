//! The JSON of Mooncake's admin routes, whose callers tell failures apart by their codes.

use axum::{
    extract::Query,
    http::{StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use te_net::text::printable_json;

use crate::{InvalidTenant, UnfinishedRemoval};

pub(super) const NOT_FOUND: &str = "OBJECT_NOT_FOUND";

/// JSON that is safe to print, whatever keys and names it holds.
pub(super) struct Json(pub(super) Value);

#[derive(Debug)]
pub(super) enum ApiError {
    Invalid(String),
    NotFound,
    NoQuotas,
    TenantNotEmpty,
    NotSaved(String),
    Unfinished(UnfinishedRemoval),
}

pub(super) fn success(data: impl Serialize) -> Json {
    Json(json!({"success": true, "data": data}))
}

/// The value of `?tenant_id=`, if `uri` has one.
pub(super) fn tenant_id(uri: &Uri) -> Result<Option<String>, ApiError> {
    #[derive(Deserialize)]
    struct Params {
        tenant_id: Option<String>,
    }

    match Query::<Params>::try_from_uri(uri) {
        Ok(Query(params)) => Ok(params.tenant_id),
        Err(error) => Err(ApiError::Invalid(error.body_text())),
    }
}

impl IntoResponse for Json {
    fn into_response(self) -> Response {
        let body = printable_json(&self.0.to_string());
        ([(CONTENT_TYPE, "application/json")], body).into_response()
    }
}

impl From<InvalidTenant> for ApiError {
    fn from(error: InvalidTenant) -> Self {
        Self::Invalid(format!("invalid tenant_id: {error}"))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, code, message) = match self {
            Self::Invalid(reason) => (StatusCode::BAD_REQUEST, -600, reason),
            Self::NotFound => (StatusCode::NOT_FOUND, -704, NOT_FOUND.into()),
            Self::NoQuotas => (
                StatusCode::CONFLICT,
                -1011,
                "UNAVAILABLE_IN_CURRENT_MODE".into(),
            ),
            Self::TenantNotEmpty => (StatusCode::CONFLICT, -1702, "TENANT_NOT_EMPTY".into()),
            Self::Unfinished(cause) => (StatusCode::SERVICE_UNAVAILABLE, -901, cause.to_string()),
            Self::NotSaved(cause) => (
                StatusCode::INTERNAL_SERVER_ERROR,
                -1503,
                format!("PERSISTENT_FAIL: {cause}"),
            ),
        };
        let body = json!({"success": false, "error_code": code, "error_message": message});
        (status, Json(body)).into_response()
    }
}
