use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use te_net::auth::{Denial, OPENING};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, warn};
use transport_core::Result;

use super::wire::{self, Kind, MAX_REQUEST_LEN, NotifyMessage, PURPOSE, ProbeReply};
use crate::{Notify, PeerAddress, TransferError, node::Node};

/// Connections past this many are closed at once.
const MAX_CONNECTIONS: usize = 4096;
/// The limit on the handshake and the request together, and on sending its reply.
const FRAME_TIMEOUT: Duration = Duration::from_secs(5);
/// Accepting fails when the process is out of descriptors, and would again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

pub(crate) async fn bind(address: PeerAddress) -> Result<(TcpListener, SocketAddr)> {
    let cannot_listen = |cause| TransferError::io(format!("listen on {address}"), cause);
    let resolved = tokio::net::lookup_host((address.host(), address.port())).await;
    let mut listener = Err(io::ErrorKind::AddrNotAvailable.into());
    for candidate in resolved.map_err(cannot_listen)? {
        listener = listener.or_else(|_| te_net::listen(candidate));
    }
    let listener = listener.map_err(cannot_listen)?;
    let bound = listener.local_addr().map_err(cannot_listen)?;
    Ok((listener, bound))
}

/// Serves the peer port until it is stopped or dropped.
#[derive(Debug)]
pub(crate) struct Server {
    stop: CancellationToken,
    task: TaskTracker,
    listeners: Mutex<Vec<Weak<TcpListener>>>,
    is_accepting: watch::Sender<bool>,
}

impl Server {
    /// One that has no listener, and is not accepting.
    pub(crate) fn new() -> Self {
        let task = TaskTracker::new();
        task.close();
        Self {
            stop: CancellationToken::new(),
            task,
            listeners: Mutex::default(),
            is_accepting: watch::Sender::new(false),
        }
    }

    pub(crate) fn serve(&self, listener: TcpListener, node: Arc<Node>) {
        let listener = Arc::new(listener);
        self.listeners.lock().push(Arc::downgrade(&listener));
        let serve = accept(listener, node, self.is_accepting.subscribe());
        (self.task).spawn(self.stop.clone().run_until_cancelled_owned(serve));
    }

    /// Otherwise callers wait in the backlog, for whichever process accepts next.
    pub(crate) fn set_accepting(&self, is_accepting: bool) {
        self.is_accepting.send_replace(is_accepting);
    }

    /// Copies of its listeners, in the order in which it got them.
    pub(crate) fn sockets(&self) -> io::Result<Vec<OwnedFd>> {
        let listeners = self.listeners.lock();
        let open = listeners.iter().filter_map(Weak::upgrade);
        open.map(|it| it.as_fd().try_clone_to_owned()).collect()
    }

    /// Cancelled once the server, and so the engine, stops.
    pub(crate) fn stopped(&self) -> &CancellationToken {
        &self.stop
    }

    /// Returns once the port is closed.
    pub(crate) async fn stop(&self) {
        self.stop.cancel();
        self.task.wait().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

async fn accept(
    listener: Arc<TcpListener>,
    node: Arc<Node>,
    mut is_accepting: watch::Receiver<bool>,
) {
    let mut exchanges = JoinSet::new();
    while is_accepting.wait_for(|&it| it).await.is_ok() {
        let accepted = tokio::select! {
            biased;
            _ = is_accepting.changed() => continue,
            accepted = listener.accept() => accepted,
        };
        while exchanges.try_join_next().is_some() {}
        match accepted {
            Ok((stream, peer)) if exchanges.len() < MAX_CONNECTIONS => {
                let node = node.clone();
                exchanges.spawn(async move {
                    if let Err(error) = serve(stream, &node).await {
                        debug!(%peer, %error, "an exchange on the peer port failed");
                    }
                });
            }
            Ok((_, peer)) => {
                debug!(%peer, "refused a connection past the limit of {MAX_CONNECTIONS}")
            }
            Err(error) => {
                warn!(%error, "cannot accept on the peer port");
                time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn serve(mut stream: TcpStream, node: &Node) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (kind, json) = match time::timeout(FRAME_TIMEOUT, admit(&mut stream, node)).await? {
        Ok(request) => request,
        Err(te_net::auth::Error::Io(error)) => return Err(error),
        Err(te_net::auth::Error::Denied(denial)) => {
            warn!(peer = %stream.peer_addr()?, "turned a connection to the peer port away: {denial}");
            return te_net::close_gently(&mut stream).await;
        }
    };
    serde_json::from_slice::<IgnoredAny>(&json)?;
    let reply = match kind {
        Kind::Connection => {
            wire::encode(kind, &connect(node, serde_json::from_slice(&json)?).await)
        }
        Kind::Metadata => wire::encode(kind, &node.describe()),
        Kind::Notify => wire::encode(kind, &deliver(node, serde_json::from_slice(&json)?)),
        Kind::Probe => wire::encode(kind, &ProbeReply::of(node.identity.incarnation)),
        Kind::Note => wire::encode(kind, &*node.note.lock()),
        Kind::Denied => Err(wire::invalid("a refusal is no request".to_owned())),
    };
    time::timeout(FRAME_TIMEOUT, stream.write_all(&reply?)).await?
}

/// Returns the request of a caller that may be served, and tells any other why not.
async fn admit(
    stream: &mut TcpStream,
    node: &Node,
) -> Result<(Kind, Vec<u8>), te_net::auth::Error> {
    let mut start = [0; OPENING.len()];
    stream.read_exact(&mut start).await?;
    if start == OPENING {
        te_net::auth::answer(stream, node.secret.as_ref(), PURPOSE).await?;
        stream.read_exact(&mut start).await?;
    } else if node.secret.is_some() {
        let refusal = json!({"reply_msg": Denial::Missing.to_string()});
        stream
            .write_all(&wire::encode(Kind::Denied, &refusal)?)
            .await?;
        return Err(Denial::Missing.into());
    }
    Ok(wire::receive(&mut (&start[..]).chain(stream), MAX_REQUEST_LEN).await?)
}

#[cfg_attr(not(feature = "rdma"), expect(unused_variables))]
async fn connect(node: &Node, message: Value) -> Value {
    let refusal = |reason: String| json!({"qp_num": [], "reply_msg": reason});
    #[cfg(feature = "rdma")]
    if let Some(rdma) = &node.rdma {
        let answer = rdma.accept(message).await;
        return answer.unwrap_or_else(|error| refusal(error.to_string()));
    }
    refusal(format!("{} does not use RDMA", node.identity.name))
}

fn deliver(node: &Node, notify: NotifyMessage) -> NotifyMessage {
    let this_life = node.identity.incarnation;
    let is_accepted = notify.incarnation.is_none_or(|meant| meant == this_life)
        && node.mailbox.deliver(Notify {
            name: notify.name,
            message: notify.notify_msg,
        });
    NotifyMessage {
        incarnation: Some(this_life),
        name: String::new(),
        notify_msg: if is_accepted { "success" } else { "" }.to_owned(),
    }
}
