//! The HTTP server that Prometheus scrapes.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use hyper::service::service_fn;
use metrics_exporter_prometheus::PrometheusHandle;
use te_net::{Admission, Listener, http};
use tokio::sync::oneshot;

use crate::endpoint::EXPORTERS;
use crate::recorder::{self, Error};
use crate::routes::Routes;

/// Serves this process's metrics at `http://ADDRESS/metrics` until the [`Exporter`] is dropped.
///
/// It runs on a thread of its own, so it needs no runtime. It may be called at any time and more
/// than once. Counters and gauges cover the time since the process began; histograms begin with the
/// first call. A store's clients and donors tell their master of it, for its service discovery.
/// It serves those whom a port with no secret does; see [`Admission`].
///
/// ```
/// let exporter = te_metrics::serve(([127, 0, 0, 1], 0))?;
/// println!("http://{}/metrics", exporter.local_addr());
/// # Ok::<(), te_metrics::Error>(())
/// ```
pub fn serve(address: impl Into<SocketAddr>) -> Result<Exporter, Error> {
    serve_with(address, Admission::default())
}

/// Like [`serve`], for those whom `admission` lets in. Beside a secret that is anyone.
pub fn serve_with(address: impl Into<SocketAddr>, admission: Admission) -> Result<Exporter, Error> {
    let address = address.into();
    let socket = te_net::listen(address).map_err(|source| Error::Listen { address, source })?;
    serve_on(socket, admission)
}

/// Like [`serve_with`], on a socket that is listening already.
pub fn serve_on(socket: std::net::TcpListener, admission: Admission) -> Result<Exporter, Error> {
    Exporter::start(socket, admission, recorder::install()?).map_err(Error::Start)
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

    fn start(
        listener: std::net::TcpListener,
        admission: Admission,
        metrics: PrometheusHandle,
    ) -> io::Result<Self> {
        let address = listener.local_addr()?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let accepting = {
            let _context = runtime.enter();
            Listener::adopt(
                http::port("the metrics port"),
                listener.try_clone()?,
                admission,
            )?
        };
        let routes = Arc::new(Routes {
            metrics,
            has_master: OnceLock::new(),
        });
        let shared = routes.clone();
        let service = service_fn(move |request| shared.clone().answer(request));
        runtime.spawn(async move { http::serve(&accepting, service).await });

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
