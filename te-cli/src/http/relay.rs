//! An HTTP port whose requests the embedding program answers.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{self, Bytes},
    extract::{Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::any,
};
use hyper_util::service::TowerToHyperService;
use te_net::Listener;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    time::timeout,
};

use super::gate;

/// Others wait their turn before their bodies are read.
const MAX_EXCHANGES: usize = 16;
const MAX_BODY_BYTES: usize = 100 << 20;
const BODY_DEADLINE: Duration = Duration::from_secs(10);

/// A request that was let in. Dropping it answers with status 500.
#[derive(Debug)]
pub struct Exchange {
    /// In capitals.
    pub method: String,
    /// Still percent-encoded.
    pub path: String,
    /// The whole body.
    pub body: Bytes,
    response: oneshot::Sender<Response>,
    turn: OwnedSemaphorePermit,
}

impl Exchange {
    /// Answers the request, unless its client has gone.
    pub fn respond(self, status: u16, content_type: &str, body: Vec<u8>) {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let body = Bytes::from_owner(Answer {
            body,
            _turn: self.turn,
        });
        let response = (status, [(header::CONTENT_TYPE, content_type)], body);
        let _ = self.response.send(response.into_response());
    }
}

/// Keeps its turn until it has been sent, so that slow readers cannot hold more memory.
struct Answer {
    body: Vec<u8>,
    _turn: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

#[derive(Clone)]
struct Relay {
    turns: Arc<Semaphore>,
    exchanges: mpsc::UnboundedSender<Exchange>,
}

/// Sends each request that is let in to `exchanges`, until this future is dropped.
pub async fn relay(listener: Listener, exchanges: mpsc::UnboundedSender<Exchange>) -> Infallible {
    let turns = Arc::new(Semaphore::new(MAX_EXCHANGES));
    let routes = Router::new()
        .route("/{*path}", any(pass_on))
        .with_state(Relay { turns, exchanges });
    let routes = gate::guard(routes, listener.admission().secret.clone());
    te_net::http::serve(&listener, TowerToHyperService::new(routes)).await
}

async fn pass_on(State(relay): State<Relay>, request: Request) -> Result<Response, StatusCode> {
    let turn = relay.turns.acquire_owned().await;
    let (head, body) = request.into_parts();
    let body = timeout(BODY_DEADLINE, body::to_bytes(body, MAX_BODY_BYTES)).await;
    let body = body.map_err(|_| StatusCode::REQUEST_TIMEOUT)?;
    let (response, answered) = oneshot::channel();
    let _ = relay.exchanges.send(Exchange {
        method: head.method.to_string(),
        path: head.uri.path().to_owned(),
        body: body.map_err(|_| StatusCode::PAYLOAD_TOO_LARGE)?,
        response,
        turn: turn.expect("the semaphore is never closed"),
    });
    (answered.await).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
