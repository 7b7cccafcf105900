//! An HTTP port whose requests the embedding program answers.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::CONTENT_TYPE,
    service::service_fn,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    time::timeout,
};

use super::{Authorizer, serve};
use crate::Listener;

/// Others wait before their bodies are read.
const MAX_EXCHANGES: usize = 16;
const MAX_BODY_BYTES: usize = 100 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// A request that was let in. Dropping it answers with status 500.
#[derive(Debug)]
pub struct Exchange {
    /// In capitals.
    pub method: String,
    /// Still percent-encoded.
    pub path: String,
    /// The whole body.
    pub body: Bytes,
    response: oneshot::Sender<Response<Bytes>>,
    permit: OwnedSemaphorePermit,
}

impl Exchange {
    /// Answers the request, unless its client has gone.
    pub fn respond(self, status: u16, content_type: &str, body: Vec<u8>) {
        let body = Bytes::from_owner(ResponseBody {
            body,
            _permit: self.permit,
        });
        let head = Response::builder().status(status);
        if let Ok(response) = head.header(CONTENT_TYPE, content_type).body(body) {
            let _ = self.response.send(response);
        }
    }
}

/// Keeps its permit until it has been sent, so that slow readers cannot hold more memory.
struct ResponseBody {
    body: Vec<u8>,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for ResponseBody {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// Sends each request that is let in to `exchanges`, until this future is dropped.
pub async fn forward(listener: Listener, exchanges: mpsc::UnboundedSender<Exchange>) -> Infallible {
    let authorizer = Authorizer::new(listener.admission());
    let (authorizer, permits) = (
        Arc::new(authorizer),
        Arc::new(Semaphore::new(MAX_EXCHANGES)),
    );
    let routes = service_fn(move |request| {
        let (refusal, exchanges) = (authorizer.refusal(&request), exchanges.clone());
        let permit = permits.clone().acquire_owned();
        async move {
            if let Some(refusal) = refusal {
                return Ok(refusal.map(Full::from));
            }
            let permit = permit.await.expect("the semaphore is never closed");
            match exchange(request, permit, exchanges).await {
                Ok(response) => Ok(response.map(Full::new)),
                Err(status) => Response::builder().status(status).body(Full::default()),
            }
        }
    });
    serve(&listener, routes).await
}

async fn exchange(
    request: Request<Incoming>,
    permit: OwnedSemaphorePermit,
    exchanges: mpsc::UnboundedSender<Exchange>,
) -> Result<Response<Bytes>, StatusCode> {
    let (head, body) = request.into_parts();
    let body = timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect()).await;
    let body = body.map_err(|_| StatusCode::REQUEST_TIMEOUT)?;
    let (response, answered) = oneshot::channel();
    let _ = exchanges.send(Exchange {
        method: head.method.to_string(),
        path: head.uri.path().to_owned(),
        body: body.map_err(|_| StatusCode::PAYLOAD_TOO_LARGE)?.to_bytes(),
        response,
        permit,
    });
    (answered.await).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
