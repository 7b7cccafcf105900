//! A port's connections, limited so that silent, slow or garbled ones harm no other.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::Router;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::{sleep, timeout},
};

/// Past this many, one is closed for each that arrives, so that none can be locked out.
const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD_BYTES: usize = 64 << 10;
const HEAD_DEADLINE: Duration = Duration::from_secs(5);
/// A connection carries one request, and has this long for it and its answer.
const CONNECTION_DEADLINE: Duration = Duration::from_secs(60);
/// Accepting fails again at once while the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Dropping this future closes the port and every connection.
pub(crate) async fn serve(listener: TcpListener, routes: Router) -> Infallible {
    let mut open: Vec<Connection> = Vec::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        open.retain(|connection| !connection.task.is_finished());
        if open.len() == MAX_CONNECTIONS {
            let oldest_silent = open.iter().position(Connection::is_silent);
            open.remove(oldest_silent.unwrap_or(0));
        }
        open.push(Connection::answer(stream, routes.clone()));
    }
}

/// Closed when dropped.
struct Connection {
    task: JoinHandle<()>,
    has_asked: Arc<AtomicBool>,
}

impl Connection {
    fn answer(stream: TcpStream, routes: Router) -> Self {
        let has_asked = Arc::new(AtomicBool::new(false));
        let (asked, routes) = (has_asked.clone(), TowerToHyperService::new(routes));
        let service = service_fn(move |request| {
            asked.store(true, Ordering::Relaxed);
            routes.call(request)
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_DEADLINE)
            .max_buf_size(MAX_HEAD_BYTES)
            .keep_alive(false)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        let task = tokio::spawn(async {
            // Its failure is its client's alone.
            let _ = timeout(CONNECTION_DEADLINE, connection).await;
        });
        Self { task, has_asked }
    }

    fn is_silent(&self) -> bool {
        !self.has_asked.load(Ordering::Relaxed)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}
