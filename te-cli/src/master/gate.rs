//! Asks the callers of the admin port's private routes for the cluster secret.

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    http::{StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use te_auth::{
    Secret,
    http::{ADVICE, Gate},
};

pub(super) fn guard(routes: Router, secret: Option<Secret>) -> Router {
    match secret.map(Gate::new) {
        Some(gate) => routes.route_layer(from_fn_with_state(Arc::new(gate), admit)),
        None => routes,
    }
}

async fn admit(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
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
