//! Asks the callers of private routes for the cluster secret, and keeps other
//! sites' pages from acting through an operator's browser.

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    http::{StatusCode, header},
    middleware::{Next, from_fn, from_fn_with_state},
    response::{IntoResponse, Response},
};
use te_net::auth::{
    Secret,
    digest::{ADVICE, Verifier},
};

pub(crate) fn guard(routes: Router, secret: Option<Secret>) -> Router {
    let routes = routes.route_layer(from_fn(refuse_changes_from_pages));
    match secret.map(Verifier::new) {
        Some(gate) => routes.route_layer(from_fn_with_state(Arc::new(gate), admit)),
        None => routes,
    }
}

/// A browser answers challenges by itself once it has the secret. It also names the page behind
/// each POST, and the status page makes none.
async fn refuse_changes_from_pages(request: Request, next: Next) -> Response {
    match !request.method().is_safe() && request.headers().contains_key(header::ORIGIN) {
        true => (
            StatusCode::FORBIDDEN,
            "A web page may not change the store.\n",
        )
            .into_response(),
        false => next.run(request).await,
    }
}

async fn admit(State(gate): State<Arc<Verifier>>, request: Request, next: Next) -> Response {
    let answer = request.headers().get(header::AUTHORIZATION);
    let answer = answer.and_then(|value| value.to_str().ok());
    match gate.check(
        request.method().as_str(),
        &request.uri().to_string(),
        answer,
    ) {
        Ok(()) => next.run(request).await,
        Err(challenge) => {
            let headers = [(header::WWW_AUTHENTICATE, challenge.header)];
            (StatusCode::UNAUTHORIZED, headers, ADVICE).into_response()
        }
    }
}
