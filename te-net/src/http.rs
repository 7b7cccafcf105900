//! HTTP on a [`Listener`], limited so that silent, slow or garbled clients harm no other.
//!
//! A caller from the wrong user or network gets status 403 here. The routes ask for any secret
//! themselves, through an [`Authorizer`], since some are open to all.

mod authorizer;
mod exchange;

use std::{
    convert::Infallible,
    error::Error,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hyper::{
    Request, Response,
    body::{Body, Incoming},
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

pub use self::{
    authorizer::Authorizer,
    exchange::{Exchange, forward},
};
use crate::{Caller, Listener, PortSpec, close_gently};

/// Past this many, [`serve`] closes one for each that arrives, so that none can be locked out.
const MAX_CONNECTIONS: usize = 1024;
const MAX_HEAD_BYTES: usize = 64 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
/// For a connection's one request and its answer.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// When a connection that is kept alive is asked to close, which ends one that is no longer read.
const LIFETIME: Duration = Duration::from_secs(600);

type BoxError = Box<dyn Error + Send + Sync>;

/// A hyper service that tasks can share, such as `service_fn` makes.
pub trait Routes<B>:
    Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>, Future: Send>
    + Clone
    + Send
    + 'static
{
}

impl<B, S> Routes<B> for S where
    S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static
{
}

/// The spec of a port for [`serve`], which keeps a limit of its own.
pub const fn port(name: &'static str) -> PortSpec {
    PortSpec {
        name,
        max_connections: 2 * MAX_CONNECTIONS as u32,
    }
}

/// Answers one request on each connection. Dropping this future ends them all.
pub async fn serve<B>(listener: &Listener, routes: impl Routes<B>) -> Infallible
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let mut open: Vec<(AbortOnDropHandle<_>, Arc<AtomicBool>)> = Vec::new();
    loop {
        let (stream, caller) = listener.accept().await;
        open.retain(|(task, _)| !task.is_finished());
        if open.len() == MAX_CONNECTIONS {
            let oldest_silent = open.iter().position(|(_, it)| !it.load(Ordering::Relaxed));
            drop(open.remove(oldest_silent.unwrap_or(0)));
        }
        let has_asked = Arc::new(AtomicBool::new(false));
        let (asked, routes) = (has_asked.clone(), routes.clone());
        let task = tokio::spawn(timeout(REQUEST_TIMEOUT, async move {
            let routes = service_fn(move |request| {
                asked.store(true, Ordering::Relaxed);
                routes.call(request)
            });
            let stream = admit(stream, &caller).await?;
            let mut http = builder(HEAD_TIMEOUT);
            let http = http.keep_alive(false).half_close(true);
            http.serve_connection(stream, routes).await.ok()
        }));
        open.push((AbortOnDropHandle::new(task), has_asked));
    }
}

/// Like [`serve`], but a connection carries requests until it has been `idle` for that long.
pub async fn serve_kept_alive<B>(
    listener: &Listener,
    idle: Duration,
    routes: impl Routes<B>,
) -> Infallible
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let serve = move |stream, caller| {
        let routes = routes.clone();
        async move {
            let stream = admit(stream, &caller).await?;
            let mut connection = pin!(builder(idle).serve_connection(stream, routes));
            if timeout(LIFETIME, &mut connection).await.is_ok() {
                return Some(());
            }
            connection.as_mut().graceful_shutdown();
            timeout(idle, connection).await.ok()?.ok()
        }
    };
    listener.serve(serve).await
}

fn builder(head_timeout: Duration) -> http1::Builder {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(head_timeout)
        .max_buf_size(MAX_HEAD_BYTES);
    http
}

/// Gives the stream back if its caller may be served, and otherwise tells that one why not.
async fn admit(mut stream: TcpStream, caller: &Caller) -> Option<TokioIo<TcpStream>> {
    if caller.verdict.is_ok() {
        return Some(TokioIo::new(stream));
    }
    // Clients discard an answer that comes before their request, and a port probe is not worth a log.
    timeout(HEAD_TIMEOUT, stream.read_u8()).await.ok()?.ok()?;
    let denial = caller.check().err()?;
    let refusal = format!("HTTP/1.0 403 Forbidden\r\nContent-Type: text/plain\r\n\r\n{denial}\n");
    stream.write_all(refusal.as_bytes()).await.ok()?;
    close_gently(&mut stream).await.ok()?;
    None
}
