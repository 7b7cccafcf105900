//! The HTTP server that Prometheus scrapes.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use crate::endpoint::EXPORTERS;
use crate::recorder::{self, Error};
use crate::routes::Routes;

/// Past this many open connections the oldest is closed, so silent clients cannot block a scrape.
const MAX_CONNECTIONS: usize = 64;
/// A connection carries one request, and has this long for it.
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 64 << 10;
/// Accepting fails again at once while the process is out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves this process's metrics at `http://ADDRESS/metrics` until the [`Exporter`] is dropped.
///
/// It runs on a thread of its own, so it needs no runtime. It may be called at any time and more
/// than once. Counters and gauges cover the whole life of the process; histograms begin with the
/// first call. A store's clients and donors tell their master of it, for its service discovery.
///
/// ```
/// let exporter = te_metrics::serve(([127, 0, 0, 1], 0))?;
/// println!("http://{}/metrics", exporter.local_addr());
/// # Ok::<(), te_metrics::Error>(())
/// ```
pub fn serve(address: impl Into<SocketAddr>) -> Result<Exporter, Error> {
    let address = address.into();
    let listener =
        std::net::TcpListener::bind(address).map_err(|source| Error::Listen { address, source })?;
    serve_on(listener)
}

/// Like [`serve`], on a socket that is listening already.
pub fn serve_on(listener: std::net::TcpListener) -> Result<Exporter, Error> {
    Exporter::start(listener, recorder::install()?).map_err(Error::Start)
}

/// A running `/metrics` server. Dropping it closes its port.
#[derive(Debug)]
#[must_use = "metrics are served only until this is dropped"]
pub struct Exporter {
    address: SocketAddr,
    listener: std::net::TcpListener,
    routes: Arc<Routes>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Exporter {
    /// The address that it listens on, with the real port if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Its socket, for another process to [serve on](serve_on).
    pub fn listener(&self) -> &std::net::TcpListener {
        &self.listener
    }

    /// Answers `/health` from now on: 200 while the process `has_master`, and otherwise 503. Only the
    /// first call counts.
    pub fn serve_health<F>(&self, has_master: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = bool> + Send + 'static,
    {
        let _ = (self.routes.has_master).set(Box::new(move || Box::pin(has_master())));
    }

    fn start(listener: std::net::TcpListener, metrics: PrometheusHandle) -> io::Result<Self> {
        let address = listener.local_addr()?;
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let accepting = {
            let _context = runtime.enter();
            TcpListener::from_std(listener.try_clone()?)?
        };
        let routes = Arc::new(Routes {
            metrics,
            has_master: OnceLock::new(),
        });
        runtime.spawn(accept(accepting, routes.clone()));

        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name("metrics-http".into());
        let thread = thread.spawn(move || drop(runtime.block_on(stopped)))?;
        EXPORTERS.lock().push(address);
        Ok(Self {
            address,
            listener,
            routes,
            running: Some((stop, thread)),
        })
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        EXPORTERS.lock().retain(|&other| other != self.address);
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn accept(listener: TcpListener, routes: Arc<Routes>) {
    let mut open: Vec<AbortHandle> = Vec::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() == MAX_CONNECTIONS {
            open.remove(0).abort();
        }
        open.push(tokio::spawn(answer(stream, routes.clone())).abort_handle());
    }
}

async fn answer(stream: TcpStream, routes: Arc<Routes>) {
    let routes = &routes;
    let service = service_fn(|request: Request<_>| async move {
        let (status, content_type, body) = routes.answer(request.uri().path()).await;
        let response = Response::builder().status(status);
        response.header(CONTENT_TYPE, content_type).body(body)
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client that is slow or garbled harms only its own scrape.
    let _ = tokio::time::timeout(CONNECTION_DEADLINE, connection).await;
}
