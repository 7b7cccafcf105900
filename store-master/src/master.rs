use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use store_protocol::{Call, Reply, Sweep};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::core::Core;
use crate::server::Server;
use crate::{Config, Error};

/// A running master. Dropping it stops it, as [`shutdown`](Self::shutdown) does, without waiting.
#[derive(Debug)]
pub struct Master {
    address: SocketAddr,
    /// Weak, so that a master that stops by itself closes its connections.
    server: Weak<Server>,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Master {
    /// Listens on exactly `address` (`host:port`, where port 0 picks a free one) and serves on the
    /// current runtime.
    pub async fn start(address: &str, config: Config) -> Result<Self, Error> {
        config.validate()?;
        let cannot_listen = |cause| Error::Listen {
            address: address.into(),
            cause,
        };
        let listener = TcpListener::bind(address).await.map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let (stop, stopped) = oneshot::channel();
        let server = Arc::new(Server::new(config));
        Ok(Self {
            address,
            server: Arc::downgrade(&server),
            stop,
            task: tokio::spawn(server.run(listener, stopped)),
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The memory that donors lend, in the order of its names.
    pub fn segments(&self) -> Vec<Segment> {
        self.inspect(Core::segments).unwrap_or_default()
    }

    /// Up to `limit` of the keys that have a value, in no order. It leases nothing and lets other
    /// calls go between its steps, but its own time grows with `limit`.
    pub fn keys(&self, limit: usize) -> Vec<Vec<u8>> {
        let (mut keys, mut next) = (Vec::new(), Some(0));
        while keys.len() < limit
            && let Some(listed) = next.and_then(|from| self.inspect(|core| core.list(from)))
        {
            let wanted = listed.keys.iter().take(limit - keys.len());
            keys.extend(wanted.map(Vec::from));
            next = listed.next;
        }
        keys
    }

    /// Describes the value of `key`, if it has one. It leases nothing.
    pub fn stat(&self, key: impl AsRef<[u8]>) -> Option<Stat> {
        self.inspect(|core| core.describe(key.as_ref()))?
    }

    /// Removes every object that is not leased, or with `force` every one, and returns how many
    /// that were. Other calls go between its steps. Dropping this future stops it partway.
    pub async fn remove_all(&self, force: bool) -> u64 {
        let (mut removed, mut next) = (0, Some(0));
        while let Some(from) = next
            && let Some(Reply::Swept(swept)) = self
                .call(Call::Sweep(Sweep {
                    from,
                    remove: true,
                    force,
                    ..Sweep::default()
                }))
                .await
        {
            (removed, next) = (removed + swept.removed, swept.next);
            tokio::task::yield_now().await;
        }
        removed
    }

    /// Closes the listener and every connection. The next master rebuilds the index.
    pub async fn shutdown(self) {
        drop(self.stop);
        if let Err(error) = self.task.await {
            tracing::error!(%error, "the master ended abnormally");
        }
    }

    fn inspect<T>(&self, look: impl FnOnce(&Core) -> T) -> Option<T> {
        Some(self.server.upgrade()?.inspect(look))
    }

    async fn call(&self, call: Call) -> Option<Reply> {
        let answer = self.server.upgrade()?.call(call);
        answer.await.ok()
    }
}

/// The memory lent under one name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// The name of the donor's engine. Donors that share a name add up.
    pub name: String,
    /// Its size in bytes.
    pub capacity: u64,
    /// The bytes of it that are not free.
    pub used: u64,
}

/// What the master knows of a value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// Its length in bytes.
    pub len: u64,
    /// The segment of each copy.
    pub segments: Vec<String>,
}
