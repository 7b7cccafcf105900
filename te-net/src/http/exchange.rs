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

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::{Admission, auth::Secret};

    /// The answer to a PUT with these `headers`, from a program that echoes what it is sent.
    async fn put(secret: Option<&str>, headers: &str) -> String {
        let secret = secret.map(|it| Secret::new(it).unwrap());
        let admission = Admission::new(&secret, &Default::default());
        let listener = Listener::bind(crate::http::port("the port"), "127.0.0.1:0", admission);
        let listener = listener.await.unwrap();
        let mut stream = (crate::connect(listener.local_addr().unwrap()).await).unwrap();
        let (sender, mut exchanges) = mpsc::unbounded_channel();
        tokio::spawn(forward(listener, sender));
        tokio::spawn(async move {
            let exchange = exchanges.recv().await.unwrap();
            let echo = format!("{} {} {:?}", exchange.method, exchange.path, exchange.body);
            exchange.respond(201, "text/plain", echo.into());
        });
        let request = format!("PUT /a%20b HTTP/1.1\r\n{headers}Content-Length: 1\r\n\r\nx");
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        answer
    }

    #[tokio::test]
    async fn only_a_request_that_is_let_in_reaches_the_program() {
        let answer = put(None, "").await;
        assert!(answer.starts_with("HTTP/1.1 201") && answer.ends_with("PUT /a%20b b\"x\""));
        let answer = put(None, "Origin: http://a.example\r\n").await;
        assert!(answer.starts_with("HTTP/1.1 403"), "{answer}");
        let answer = put(Some("correct horse battery staple"), "").await;
        assert!(answer.starts_with("HTTP/1.1 401") && answer.contains("Digest realm"));
    }
}
