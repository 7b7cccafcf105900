//! A store between `setup` and `close`, and the caller's memory that it may touch.
//!
//! Each call is a task. So `close` can stop and await it whatever its Python thread is doing, even
//! if that thread is the one that closes, from a signal's handler.

use std::{
    collections::{HashMap, HashSet},
    io,
    ops::Deref,
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::{BoxFuture, FutureExt, join_all};
use parking_lot::Mutex;
use pyo3::prelude::*;
use store_client::{
    Client, Config, PutSessions, ReadSession, Result,
    embedded::{EmbeddedConfig, EmbeddedStore, OpenError, codes::of_engine},
};
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use transfer_engine::{Access, Buffer, TransferError};

use super::{arguments::invalid, codes};
use crate::{
    engine::TransferEngine, logging, memory::Loan, node::Node, process::PerProcess, runtime,
};

static CONNECTIONS: PerProcess<Mutex<Vec<Weak<Connection>>>> = PerProcess::new();

/// The arguments of `setup` as text, its engine, the node of `setup_dummy`, and a default timeout.
pub(super) type Settings = (
    HashMap<String, String>,
    Option<Py<TransferEngine>>,
    Option<String>,
    Option<Duration>,
);

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) store: EmbeddedStore,
    /// Where its calls run: on the lead, unless copies to and from a hot cache would hold that up.
    pub(super) home: &'static Handle,
    pub(super) reads: ReadSession,
    pub(super) puts: Arc<PutSessions>,
    /// The addresses that the caller registered, until the close takes them.
    registered: Mutex<Option<HashSet<u64>>>,
    closing: CancellationToken,
    calls: TaskTracker,
    pub(super) node: Arc<Node>,
}

/// A connection, and the loan of the caller's memory to one call.
#[derive(Debug)]
pub(super) struct Call(Arc<Connection>, Arc<Loan>);

impl Connection {
    pub(super) fn open(
        py: Python<'_>,
        (arguments, engine, node, timeout): Settings,
    ) -> PyResult<Result<Arc<Self>, OpenError>> {
        let log = logging::start(py)?;
        let shared = engine.as_ref().map(|it| it.get().node()).transpose();
        let (lead, pool) = (runtime::lead_runtime()?.handle(), runtime::handle()?);
        runtime::block_on(py, async {
            let (shared, mut client) = (log.and(shared)?, Config::default());
            client.timeout = timeout.unwrap_or(client.timeout);
            let engine = shared.as_ref().map(|it| it.engine().clone());
            let mut config = EmbeddedConfig::from_mooncake(&arguments, engine, client)?;
            (config.node, config.client_runtime) = (node, Some(lead.clone()));
            config.engine.tcp_lead_runtime = Some(lead.clone());
            let has_hot_cache = config.client.hot_cache_bytes > 0;
            let store = EmbeddedStore::open(config).await?;

            let shared = shared.filter(|_| store.is_engine_shared());
            let connection = Arc::new(Self {
                home: if has_hot_cache { pool } else { lead },
                reads: ReadSession::new(&store.client),
                puts: Arc::new(PutSessions::new(&store.client)),
                registered: Mutex::new(Some(HashSet::new())),
                closing: CancellationToken::new(),
                calls: TaskTracker::new(),
                node: shared.unwrap_or_else(|| Node::new(store.client.engine().clone())),
                store,
            });
            let mut connections = CONNECTIONS.cell().get_or_init(Mutex::default).lock();
            connections.retain(|it| it.strong_count() > 0);
            connections.push(Arc::downgrade(&connection));
            Ok(connection)
        })
    }

    pub(super) fn client(&self) -> &Client {
        &self.store.client
    }

    /// Stops the calls in flight, hands the lent memory's objects over `within` some time or the
    /// usual one, leaves the store, and takes back what was registered for it.
    ///
    /// An interrupt cuts the handover short, and is returned once the rest is done.
    pub(super) fn close(&self, py: Python<'_>, within: Option<Duration>) -> PyResult<()> {
        self.stop_calls(py);
        let handed_over = runtime::block_on(py, self.store.hand_over(within));
        self.leave(py);
        handed_over
    }

    fn stop_calls(&self, py: Python<'_>) {
        runtime::wait(py, async {
            self.closing.cancel();
            self.calls.close();
            self.calls.wait().await;
        });
    }

    fn leave(&self, py: Python<'_>) {
        runtime::wait(py, self.store.leave());
        let addrs = Vec::from_iter(self.registered.lock().take().into_iter().flatten());
        // It fails only for memory that a shared engine, or the exit, has withdrawn already.
        let _ = self.node.unregister(py, &addrs);
    }

    /// A call, and the token that stops it. Its future ends only when the caller's memory is free.
    pub(super) fn call<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(Call) -> F,
    ) -> (CancellationToken, BoxFuture<'static, Result<T>>) {
        // In this order, a close either waits for the call or keeps it from starting.
        let tracked = self.calls.token();
        let stop = self.closing.child_token();
        let loan = Arc::new(Loan::new());
        // Boxed at once, since it is large and each wrapper would copy it.
        let work = Box::pin(work(Call(self, loan.clone())));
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
            return logging::failed(py, CALL, of_engine(&error), error);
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
            Err(error) => logging::failed(py, CALL, of_engine(&error), error),
        }
    }
}

impl Call {
    /// The caller's `len` bytes at `addr`.
    pub(super) fn buffer(&self, addr: u64, len: usize) -> Result<Buffer> {
        Ok(self.node.buffer(&self.1, addr, len)?)
    }
}

impl Deref for Call {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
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
    let _ = runtime::block_on(py, join_all(all.iter().map(|it| it.store.hand_over(None))));
    all.iter().for_each(|connection| connection.leave(py));
    runtime::without_gil(|| drop(all));
}

fn closed_meanwhile() -> store_client::Error {
    invalid("the store was closed during the call")
}
