use std::{
    convert::Infallible,
    io::ErrorKind,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use hyper_util::service::TowerToHyperService;
use te_net::{Listener, PortSpec, http};
use tokio::task::JoinSet;
use tracing::warn;

use super::{
    error::Error,
    quotas::{QuotaPolicy, QuotaSync},
    routes::router,
};
use crate::Master;

const SPEC: PortSpec = http::port("the admin port");
/// As Mooncake's.
const DEFAULT_PORT: u16 = 9003;

/// The admin port's settings. Start from [`Config::default`] and change fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Config {
    /// The one host name or IP address to listen on. Default: the master's, and 127.0.0.1.
    pub host: Option<String>,
    /// The port, where 0 picks a free one. Default: 9003, or a free one if that is taken.
    pub port: Option<u16>,
    /// Where the master's quotas are stored. Default: nowhere, so their route answers 409.
    pub quota_policy: Option<QuotaPolicy>,
}

/// A master's running admin port. It keeps its master running, and dropping it closes the port.
#[derive(Debug)]
#[must_use = "the port is served only until this is dropped"]
pub struct AdminServer {
    address: SocketAddr,
    tasks: JoinSet<Infallible>,
}

impl AdminServer {
    /// Serves on the current runtime, with the secret and the trusted networks of `master`.
    pub async fn start(master: Arc<Master>, config: Config) -> Result<Self, Error> {
        let is_host_given = config.host.is_some();
        let host = (config.host).unwrap_or_else(|| master.address().ip().to_string());
        let port = config.port.unwrap_or(DEFAULT_PORT);
        let bind = |host, port| Listener::bind(SPEC, (host, port), master.admission.clone());
        let cannot_listen = |cause| Error::Listen {
            host: host.clone(),
            port,
            cause,
        };
        let listener = match bind(host.clone(), port).await {
            // A second master on one host starts without being told of a port that nobody asked for.
            Err(error) if config.port.is_none() && error.kind() == ErrorKind::AddrInUse => {
                warn!("port {port} is taken, so metrics and admin routes get another");
                bind(host.clone(), 0).await
            }
            bound => bound,
        };
        let listener = listener.map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let mut listeners = vec![listener];
        // Scripts on the master's host, and `kubectl port-forward`, ask for `localhost`.
        if !(is_host_given || address.ip().is_loopback() || address.ip().is_unspecified()) {
            match bind(Ipv4Addr::LOCALHOST.to_string(), address.port()).await {
                Ok(listener) => listeners.push(listener),
                Err(error) => warn!(%error, "cannot serve the admin routes on 127.0.0.1 too"),
            }
        }

        let sync = |policy| QuotaSync::new(master.clone(), policy).map(Arc::new);
        let quotas = config.quota_policy.map(sync).transpose()?;
        let mut tasks: JoinSet<_> = quotas.iter().cloned().map(QuotaSync::follow).collect();
        let routes = TowerToHyperService::new(router(master, quotas));
        for listener in listeners {
            let routes = routes.clone();
            tasks.spawn(async move { http::serve(&listener, routes).await });
        }
        Ok(Self { address, tasks })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Stops, and waits until the port is closed. The master keeps the quotas that it has then.
    pub async fn shutdown(mut self) {
        self.tasks.shutdown().await;
    }
}
