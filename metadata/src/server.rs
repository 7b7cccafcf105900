//! A server for Mooncake's HTTP metadata protocol.

use std::{
    collections::HashMap, convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Body, Incoming},
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE},
    service::service_fn,
};
use parking_lot::Mutex;
use te_net::{Admission, Listener, PortSpec, auth::Token, http::Authorizer};
use tokio::{
    net::ToSocketAddrs,
    sync::{Semaphore, oneshot},
    task::JoinHandle,
    time::timeout,
};
use url::form_urlencoded;

use crate::store::MAX_VALUE_BYTES;

/// How many values of the largest size can be on their way in at once.
const CONCURRENT_UPLOADS: usize = 8;
/// What a key costs beyond its own bytes and its value's.
const ENTRY_OVERHEAD_BYTES: usize = 128;

/// A stand-in for `mooncake_http_metadata_server`, at the path `/metadata`. It keeps its keys in
/// memory. Dropping it stops it.
#[derive(Debug)]
pub struct HttpServer {
    local_addr: SocketAddr,
    /// Never sent on: dropping it is the signal.
    running: oneshot::Sender<Infallible>,
    task: JoinHandle<()>,
}

/// The bounds of an [`HttpServer`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HttpServerLimits {
    /// A larger value gets status 413. Default: 32 MiB.
    pub value_bytes: usize,
    /// A write that would take all keys and values past this gets status 507. Default: 1 GiB.
    pub total_bytes: usize,
    /// So does a write of one key more than this. Default: as many as fit.
    pub keys: usize,
    /// Further connections are closed at once. Default: 16,384.
    pub connections: usize,
    /// How long a connection may idle, or take over a request's head or body. Default: 30 s.
    pub timeout: Duration,
}

impl Default for HttpServerLimits {
    fn default() -> Self {
        Self {
            value_bytes: MAX_VALUE_BYTES,
            total_bytes: 1 << 30,
            keys: usize::MAX,
            connections: 16_384,
            timeout: Duration::from_secs(30),
        }
    }
}

impl HttpServer {
    /// Listens on `address` and serves, in the background, those whom a port with no secret does.
    pub async fn bind(address: impl ToSocketAddrs, limits: HttpServerLimits) -> io::Result<Self> {
        Self::bind_with(address, limits, Admission::default(), None).await
    }

    /// Like [`bind`](Self::bind), for those whom `admission` lets in. A `token` must be shown
    /// where there is no secret, and otherwise may stand in for it.
    pub async fn bind_with(
        address: impl ToSocketAddrs,
        limits: HttpServerLimits,
        admission: Admission,
        token: Option<Token>,
    ) -> io::Result<Self> {
        let spec = PortSpec {
            name: "the metadata server",
            max_connections: limits.connections.try_into().unwrap_or(u32::MAX),
        };
        let (idle, authorizer) = (limits.timeout, Authorizer::new(&admission));
        let needs_token = token.is_some() && admission.secret.is_none();
        let listener = Listener::bind(spec, address, admission).await?;
        let local_addr = listener.local_addr()?;
        let upload_bytes = limits.value_bytes.saturating_mul(CONCURRENT_UPLOADS);
        let service = Arc::new(Service {
            limits,
            authorizer,
            token,
            needs_token,
            upload_bytes: Semaphore::new(upload_bytes.min(Semaphore::MAX_PERMITS)),
            table: Mutex::default(),
        });
        let (running, stopped) = oneshot::channel();
        let routes = service_fn(move |request| service.clone().respond(request));
        let task = tokio::spawn(async move {
            tokio::select! {
                never = te_net::http::serve_kept_alive(&listener, idle, routes) => match never {},
                _ = stopped => listener.close().await,
            }
        });
        Ok(Self {
            local_addr,
            running,
            task,
        })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// Stops, and waits until the port and every connection are closed.
    pub async fn shutdown(self) {
        drop(self.running);
        // An error means that the runtime has ended the task, which closed them just as well.
        let _ = self.task.await;
    }
}

struct Service {
    limits: HttpServerLimits,
    authorizer: Authorizer,
    token: Option<Token>,
    /// There is a token, and no secret to show in its place.
    needs_token: bool,
    upload_bytes: Semaphore,
    table: Mutex<Table>,
}

/// A status other than 200, and its explanation.
type Refusal = (StatusCode, &'static str);

const NO_SUCH_KEY: Refusal = (StatusCode::NOT_FOUND, "no such key");
const NO_TOKEN: Refusal = (
    StatusCode::UNAUTHORIZED,
    "show the token as `Authorization: Bearer`",
);
const TOO_LARGE: Refusal = (StatusCode::PAYLOAD_TOO_LARGE, "the value is too large");

impl Service {
    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let shown = request.headers().get(AUTHORIZATION);
        let shown = shown.and_then(|header| header.to_str().ok());
        let has_token = (self.token.as_ref().zip(shown)).is_some_and(|(it, by)| it.is_shown_by(by));
        if !has_token && self.needs_token {
            let mut refusal = response(Err(NO_TOKEN));
            let challenge = HeaderValue::from_static("Bearer");
            refusal.headers_mut().insert(WWW_AUTHENTICATE, challenge);
            return Ok(refusal);
        }
        if !has_token && let Some(refusal) = self.authorizer.refusal(&request) {
            return Ok(refusal.map(Full::from));
        }
        Ok(response(self.route(request).await))
    }

    async fn route(&self, request: Request<Incoming>) -> Result<Bytes, Refusal> {
        let (head, body) = request.into_parts();
        if head.uri.path() != "/metadata" {
            return Err((StatusCode::NOT_FOUND, "the only path is /metadata"));
        }
        let key = form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes())
            .find(|(name, key)| name == "key" && !key.is_empty())
            .map(|(_, key)| key.into_owned())
            .ok_or((StatusCode::BAD_REQUEST, "name a key with ?key="))?;
        match head.method {
            Method::GET => return self.table.lock().get(&key),
            Method::DELETE => self.table.lock().delete(&key)?,
            Method::PUT => {
                let value = self.receive(body).await?;
                self.table.lock().put(key, value, &self.limits)?;
            }
            _ => return Err((StatusCode::METHOD_NOT_ALLOWED, "use GET, PUT or DELETE")),
        }
        Ok(Bytes::new())
    }

    async fn receive(&self, body: Incoming) -> Result<Bytes, Refusal> {
        let limit = self.limits.value_bytes;
        let announced = body.size_hint().exact().unwrap_or(limit as u64);
        if announced > limit as u64 {
            return Err(TOO_LARGE);
        }
        let _room = u32::try_from(announced)
            .ok()
            .and_then(|bytes| self.upload_bytes.try_acquire_many(bytes).ok())
            .ok_or((StatusCode::SERVICE_UNAVAILABLE, "too many uploads at once"))?;
        match timeout(self.limits.timeout, Limited::new(body, limit).collect()).await {
            // Copied, or a small value would keep the connection's whole buffer alive.
            Ok(Ok(value)) => Ok(Bytes::copy_from_slice(&value.to_bytes())),
            Ok(Err(error)) if error.is::<LengthLimitError>() => Err(TOO_LARGE),
            Ok(Err(_)) => Err((StatusCode::BAD_REQUEST, "the body is incomplete")),
            Err(_) => Err((StatusCode::REQUEST_TIMEOUT, "the body took too long")),
        }
    }
}

fn response(outcome: Result<Bytes, Refusal>) -> Response<Full<Bytes>> {
    let (status, content_type, body) = match outcome {
        Ok(value) => (StatusCode::OK, "application/json", value),
        Err((status, reason)) => (status, "text/plain", reason.into()),
    };
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    let content_type = HeaderValue::from_static(content_type);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

#[derive(Default)]
struct Table {
    values: HashMap<String, Bytes>,
    bytes: usize,
}

impl Table {
    fn get(&self, key: &str) -> Result<Bytes, Refusal> {
        self.values.get(key).cloned().ok_or(NO_SUCH_KEY)
    }

    fn put(&mut self, key: String, value: Bytes, limits: &HttpServerLimits) -> Result<(), Refusal> {
        let freed = match self.values.get(&key) {
            // Mooncake's nodes rely on this to learn that a name is taken.
            Some(_) if key.contains("rpc_meta") => {
                return Err((StatusCode::BAD_REQUEST, "this rpc_meta key exists already"));
            }
            Some(old) => cost(&key, old),
            None => 0,
        };
        let bytes = self.bytes - freed + cost(&key, &value);
        let keys = self.values.len() + usize::from(freed == 0);
        if bytes > limits.total_bytes || keys > limits.keys {
            return Err((StatusCode::INSUFFICIENT_STORAGE, "the server is full"));
        }
        self.bytes = bytes;
        self.values.insert(key, value);
        Ok(())
    }

    fn delete(&mut self, key: &str) -> Result<(), Refusal> {
        let value = self.values.remove(key).ok_or(NO_SUCH_KEY)?;
        self.bytes -= cost(key, &value);
        Ok(())
    }
}

fn cost(key: &str, value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_OVERHEAD_BYTES
}
