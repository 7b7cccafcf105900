//! A store between `setup` and `close`, and the calls that run on it.
//!
//! Each call is a task. So `close` can stop and await it whatever its Python thread is doing, even
//! if that thread is the one that closes, from a signal's handler.

use std::{
    collections::HashSet,
    io,
    panic::AssertUnwindSafe,
    slice,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, join, join_all},
};
use parking_lot::Mutex;
use pyo3::prelude::*;
use store_client::{Client, Result, Tenant};
use store_donor::{DiskConfig, Donor, Mounts};
use te_metrics::Exporter;
use tokio::runtime::Handle;
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};
use transfer_engine::{Access, Buffer, PeerAddress, Protocol, TransferError};

use super::{
    codes::{self, invalid},
    host_node, metrics,
    name_claim::NameClaim,
    naming::{NamedNode, Request},
    put_sessions::PutSessions,
    ranged::Sessions,
    segment_name::SegmentName,
    staging::Staging,
};
use crate::{
    engine::TransferEngine, logging, memory::Loan, node::Node, process::PerProcess, runtime,
};

static CONNECTIONS: PerProcess<Mutex<Vec<Weak<Connection>>>> = PerProcess::new();

/// What `setup` was given.
#[derive(Debug, FromPyObject)]
pub(super) struct Settings {
    local_hostname: String,
    metadata_server: String,
    global_segment_size: usize,
    local_buffer_size: usize,
    protocol: String,
    rdma_devices: String,
    master_server_addr: String,
    engine: Option<Py<TransferEngine>>,
    hot_cache_bytes: Option<usize>,
    hot_cache_admit_after: Option<u32>,
    enable_ssd_offload: bool,
    ssd_offload_path: Option<String>,
    hand_over_timeout: Duration,
    metrics_port: Option<u16>,
    tenant_id: String,
    timeout: Option<Duration>,
    exists_timeout: Option<Duration>,
    /// The least and the greatest port for a segment's name.
    name_ports: (u16, u16),
    /// The node that names the master and the tenant, in place of those above.
    node_address: Option<String>,
}

impl Settings {
    fn start_node(&self, py: Python<'_>) -> PyResult<transfer_engine::Result<NamedNode>> {
        let shared = match self.engine.as_ref().map(|it| it.get().node()).transpose() {
            Ok(shared) => shared,
            Err(error) => return Ok(Err(error)),
        };
        let (name, metadata, protocol) = match &shared {
            None => (
                &*self.local_hostname,
                &*self.metadata_server,
                &*self.protocol,
            ),
            Some(node) if node.engine().protocols().contains(&Protocol::Rdma) => {
                ("", "P2PHANDSHAKE", "rdma")
            }
            Some(_) => ("", "P2PHANDSHAKE", "tcp"),
        };
        let config = Node::configure(py, name, metadata, protocol, &self.rdma_devices)?;
        let (lead, master) = (runtime::lead_runtime()?, &*self.master_server_addr);
        runtime::block_on(py, async {
            let mut config = config?;
            config.tcp_lead_runtime = Some(lead.handle().clone());
            // Every rank of a host gives its store the same name, unless that has a port.
            if name.parse::<PeerAddress>().is_err() {
                config.name = None;
                config.listen = PeerAddress::new(config.listen.host(), 0);
            }
            // The client explains an address that cannot be understood.
            config.settle(master.parse().ok().as_ref()).await?;
            if let Some(node) = &shared {
                if config.listen.is_on_every_host()
                    || !node.engine().local_addr().ip().is_loopback()
                {
                    return Ok(node.clone().into());
                }
                tracing::info!("the shared engine is on loopback, so the store starts its own");
            }
            if shared.is_some() || self.node_address.is_some() {
                return Ok(Node::start(config).await?.into());
            }
            let request = Request {
                name,
                master,
                lends: self.global_segment_size > 0,
                ports: self.name_ports.0..=self.name_ports.1,
            };
            request.start(config).await
        })
    }

    fn tenant(&self) -> Result<Tenant, Refusal> {
        let name = &self.tenant_id;
        let refusal = |error| {
            (
                codes::INVALID_PARAMS,
                format!("tenant_id is {name:?}, but {error}"),
            )
        };
        name.parse().map_err(refusal)
    }
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) client: Client,
    /// Where its calls run: on the lead, unless copies to and from a hot cache would hold that up.
    pub(super) home: &'static Handle,
    pub(super) staging: Staging,
    pub(super) sessions: Sessions,
    pub(super) put_sessions: PutSessions,
    /// The name of the memory that it lends, or would.
    pub(super) segment: SegmentName,
    name_claim: Mutex<Option<NameClaim>>,
    donor: Option<Donor>,
    pub(super) mounts: Mounts,
    hand_over_timeout: Duration,
    exporter: Mutex<Option<Exporter>>,
    /// The addresses that the caller registered, until the close takes them.
    registered: Mutex<Option<HashSet<u64>>>,
    closing: CancellationToken,
    calls: TaskTracker,
    pub(super) node: Arc<Node>,
}

/// What one call works with.
#[derive(Debug)]
pub(super) struct Call {
    pub(super) connection: Arc<Connection>,
    loan: Arc<Loan>,
}

type Stoppable<T> = (CancellationToken, BoxFuture<'static, Result<T>>);

/// Why a store did not open: a code and its cause.
pub(super) type Refusal = (i64, String);

impl Connection {
    pub(super) fn open(
        py: Python<'_>,
        settings: &Settings,
    ) -> PyResult<Result<Arc<Self>, Refusal>> {
        let NamedNode { node, name, claim } = match settings.start_node(py)? {
            Ok(named) => named,
            Err(error) => return Ok(Err(engine_refusal(&error))),
        };
        let connection = match runtime::block_on(
            py,
            Self::join(
                &node,
                name,
                claim,
                settings,
                runtime::lead_runtime()?,
                runtime::handle()?,
            ),
        )? {
            Ok(connection) => connection,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let staging = connection.staging.region().map(slice::from_ref);
        if let Err(error) = node.register_regions(py, staging.unwrap_or_default())? {
            return Ok(Err(engine_refusal(&error)));
        }
        let connection = Arc::new(connection);
        let mut connections = CONNECTIONS.cell().get_or_init(Mutex::default).lock();
        connections.retain(|it| it.strong_count() > 0);
        connections.push(Arc::downgrade(&connection));
        Ok(Ok(connection))
    }

    async fn join(
        node: &Arc<Node>,
        name: String,
        name_claim: Option<NameClaim>,
        settings: &Settings,
        lead: &'static transfer_engine::LeadRuntime,
        pool: &'static Handle,
    ) -> Result<Self, Refusal> {
        let refusal = |error| (codes::code(&error), error.to_string());
        let folder = settings.ssd_offload_path.as_deref();
        let disk = (settings.enable_ssd_offload).then(|| DiskConfig::from_mooncake(folder));
        let disk = (disk.transpose()).map_err(|it| (codes::INVALID_PARAMS, it.to_string()))?;
        let staging = Staging::new(settings.local_buffer_size).map_err(refusal)?;
        let engine = node.engine();
        let mut config = store_client::Config::default();
        let master = match &settings.node_address {
            Some(address) => {
                let info = host_node::ask(node, address).await?;
                (config.tenant, config.home) = (info.tenant, Some(info.home));
                info.master
            }
            None => {
                config.tenant = settings.tenant()?;
                settings.master_server_addr.clone()
            }
        };
        let lender = config.home.as_ref().unwrap_or(engine.address());
        let segment = SegmentName::new(name, lender.clone(), &master);

        let exporter = match settings.metrics_port {
            Some(port) => Some(metrics::serve(engine, port).await?),
            None => None,
        };

        config.timeout = settings.timeout.unwrap_or(config.timeout);
        config.exists_timeout = settings.exists_timeout.unwrap_or(config.exists_timeout);
        config.hot_cache_bytes = settings.hot_cache_bytes.unwrap_or(config.hot_cache_bytes);
        config.hot_cache_admit_after =
            (settings.hot_cache_admit_after).unwrap_or(config.hot_cache_admit_after);
        let home = if config.hot_cache_bytes > 0 {
            pool
        } else {
            lead.handle()
        };
        // A client stays on the runtime that connected it.
        let (its_engine, its_master) = (engine.clone(), master.clone());
        let connect = async move { Client::connect(its_engine, &its_master, config).await };
        let client = AbortOnDropHandle::new(lead.handle().spawn(connect)).await;
        let client = client
            .expect("the lead never shuts down")
            .map_err(refusal)?;

        let mut config = store_donor::Config::new(settings.global_segment_size);
        config.name = Some(segment.own());
        // A server's exit does not wait long for a master that is gone.
        config.outage_timeout = Some(store_donor::FAILOVER_TIME);
        let mounts = Mounts::new(engine.clone(), &master, &config);
        let mut donor = None;
        if settings.global_segment_size > 0 {
            config.disk = disk;
            let started = Donor::start(engine.clone(), &master, config).await;
            donor = Some(started.map_err(|error| match &error {
                store_donor::Error::Memory(cause) => (codes::engine_code(cause), error.to_string()),
                store_donor::Error::Disk { .. } => (codes::INVALID_PARAMS, error.to_string()),
                _ => (codes::RPC_FAIL, error.to_string()),
            })?);
        }
        if let Some(exporter) = &exporter {
            let client = client.clone();
            exporter.serve_health(move || metrics::has_master(client.clone()));
        }
        Ok(Self {
            client,
            home,
            staging,
            sessions: Sessions::default(),
            put_sessions: PutSessions::default(),
            segment,
            name_claim: Mutex::new(name_claim),
            donor,
            mounts,
            hand_over_timeout: settings.hand_over_timeout,
            exporter: Mutex::new(exporter),
            registered: Mutex::new(Some(HashSet::new())),
            closing: CancellationToken::new(),
            calls: TaskTracker::new(),
            node: node.clone(),
        })
    }

    /// Stops the calls in flight, hands the lent memory's objects over `within` some time or the
    /// usual one, leaves the store, and takes back what was registered for it.
    ///
    /// An interrupt cuts the handover short, and is returned once the rest is done.
    pub(super) fn close(&self, py: Python<'_>, within: Option<Duration>) -> PyResult<()> {
        self.stop_calls(py);
        let handed_over = runtime::block_on(py, self.hand_over(within));
        self.leave(py);
        handed_over
    }

    fn stop_calls(&self, py: Python<'_>) {
        // Its replacement need not wait for the handover.
        self.name_claim.lock().take();
        let exporter = self.exporter.lock().take();
        py.detach(|| drop(exporter));
        runtime::wait(py, async {
            self.closing.cancel();
            self.calls.close();
            self.calls.wait().await;
        });
    }

    async fn hand_over(&self, within: Option<Duration>) {
        let within = within.unwrap_or(self.hand_over_timeout);
        let own = async { self.donor.as_ref()?.hand_over(within).await.lost_objects };
        if let (Some(lost @ 1..), ()) = join(own, self.mounts.hand_over(within)).await {
            tracing::info!("left the store; objects lost with their only copy: {lost}");
        }
    }

    fn leave(&self, py: Python<'_>) {
        runtime::wait(py, async {
            if let Some(donor) = &self.donor {
                donor.hand_over(Duration::ZERO).await;
            }
            self.mounts.hand_over(Duration::ZERO).await;
        });
        let registered = self.registered.lock().take().into_iter().flatten();
        let staging = self.staging.region().map(|region| region.addr());
        let addrs: Vec<_> = registered.chain(staging).collect();
        // It fails only for memory that a shared engine, or the exit, has withdrawn already.
        let _ = self.node.unregister(py, &addrs);
    }

    pub(super) fn donor_with_disk(&self) -> Option<&Donor> {
        self.donor.as_ref().filter(|it| it.has_disk())
    }

    /// A call, and the token that stops it. Its future ends only when the caller's memory is free.
    pub(super) fn call<T, F>(self: Arc<Self>, work: impl FnOnce(Call) -> F) -> Stoppable<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        // In this order, a close either waits for the call or keeps it from starting.
        let tracked = self.calls.token();
        let stop = self.closing.child_token();
        let loan = Arc::new(Loan::new());
        let work = work(Call {
            connection: self,
            loan: loan.clone(),
        });
        let work = stop.clone().run_until_cancelled_owned(work);
        let call = async move {
            let ended = AssertUnwindSafe(work).catch_unwind().await;
            let loan = Arc::into_inner(loan).expect("the work has been dropped");
            loan.returned().await;
            drop(tracked);
            match ended {
                Ok(Some(result)) => result,
                Ok(None) => Err(closed_meanwhile()),
                Err(_) => Err(TransferError::io("go on", io::Error::other("a panic")).into()),
            }
        };
        (stop, call.boxed())
    }

    pub(super) fn register(&self, py: Python<'_>, addr: u64, len: usize) -> PyResult<i64> {
        const CALL: &str = "register_buffer";
        if let Err(error) = self.node.register(py, &[(addr, len)], Access::Local)? {
            return logging::failed(py, CALL, codes::engine_code(&error), error);
        }
        let noted = (self.registered.lock().as_mut()).map(|addrs| addrs.insert(addr));
        if noted.is_none() {
            let _ = self.node.unregister(py, &[addr]);
        }
        codes::number(py, CALL, noted.map(|_| 0).ok_or_else(closed_meanwhile))
    }

    pub(super) fn unregister(&self, py: Python<'_>, addr: u64) -> PyResult<i64> {
        const CALL: &str = "unregister_buffer";
        let is_own = (self.registered.lock().as_mut()).is_some_and(|addrs| addrs.remove(&addr));
        if !is_own {
            let error = invalid(format!("this store registered no buffer at {addr:#x}"));
            return codes::number(py, CALL, Err(error));
        }
        match self.node.unregister(py, &[addr]) {
            Ok(()) => Ok(0),
            Err(error) => logging::failed(py, CALL, codes::engine_code(&error), error),
        }
    }
}

impl Call {
    pub(super) fn client(&self) -> &Client {
        &self.connection.client
    }

    /// The caller's `len` bytes at `addr`.
    pub(super) fn buffer(&self, addr: u64, len: usize) -> Result<Buffer> {
        Ok(self.connection.node.buffer(&self.loan, addr, len)?)
    }
}

/// Stopping the engines is not enough: a get may fill its buffers from the hot cache.
pub(crate) fn close_all(py: Python<'_>) {
    let Some(all) = CONNECTIONS.get() else {
        return;
    };
    let all: Vec<_> = all.lock().iter().filter_map(Weak::upgrade).collect();
    all.iter().for_each(|connection| connection.stop_calls(py));
    // All at once, so that none hands its objects to the next. An interrupt only hurries the exit.
    let _ = runtime::block_on(py, join_all(all.iter().map(|it| it.hand_over(None))));
    all.iter().for_each(|connection| connection.leave(py));
    runtime::without_gil(|| drop(all));
}

fn engine_refusal(error: &transfer_engine::Error) -> Refusal {
    (codes::engine_code(error), error.to_string())
}

fn closed_meanwhile() -> store_client::Error {
    invalid("the store was closed during the call")
}
