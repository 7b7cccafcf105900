use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use te_net::{Admission, Caller, Listener, Opening, PortSpec};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::debug;
use transport_core::Result;

use super::wire::{self, Kind, MAX_REQUEST_LEN, NotifyMessage, PURPOSE, ProbeReply, Refusal};
use crate::{Notify, PeerAddress, TransferError, node::Node};

pub(crate) const PEER_PORT: PortSpec = PortSpec {
    name: "the peer port",
    max_connections: 4096,
};
/// The limit on the handshake and the request together, and on sending its reply.
const FRAME_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) async fn bind(address: PeerAddress, admission: Admission) -> Result<Listener> {
    let listener = Listener::bind(PEER_PORT, (address.host(), address.port()), admission).await;
    listener.map_err(|cause| TransferError::io(format!("listen on {address}"), cause))
}

/// Serves the peer port until it is stopped or dropped.
#[derive(Debug)]
pub(crate) struct Server {
    stop: CancellationToken,
    task: TaskTracker,
    listeners: Mutex<Vec<Weak<Listener>>>,
}

impl Server {
    pub(crate) fn new() -> Self {
        let task = TaskTracker::new();
        task.close();
        Self {
            stop: CancellationToken::new(),
            task,
            listeners: Mutex::default(),
        }
    }

    pub(crate) fn serve(&self, listener: Listener, node: Arc<Node>) {
        let listener = Arc::new(listener);
        self.listeners.lock().push(Arc::downgrade(&listener));
        let serve = async move {
            listener
                .serve(|stream, caller| exchange(stream, caller, node.clone()))
                .await
        };
        (self.task).spawn(self.stop.clone().run_until_cancelled_owned(serve));
    }

    pub(crate) fn set_accepting(&self, is_accepting: bool) {
        for listener in self.listeners.lock().iter().filter_map(Weak::upgrade) {
            listener.set_accepting(is_accepting);
        }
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

async fn exchange(stream: TcpStream, caller: Caller, node: Arc<Node>) {
    if let Err(error) = answer(stream, &caller, &node).await {
        debug!(peer = %caller, %error, "an exchange on the peer port failed");
    }
}

async fn answer(mut stream: TcpStream, caller: &Caller, node: &Node) -> io::Result<()> {
    let (kind, json) = match time::timeout(FRAME_TIMEOUT, admit(&mut stream, caller)).await? {
        Ok(request) => request,
        Err(te_net::Error::Io(error)) => return Err(error),
        Err(te_net::Error::Denied(_)) => return te_net::close_gently(&mut stream).await,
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
async fn admit(stream: &mut TcpStream, caller: &Caller) -> Result<(Kind, Vec<u8>), te_net::Error> {
    let Opening { bytes, denial } = caller.admit(stream, PURPOSE).await?;
    if let Some(denial) = denial {
        let refusal = Refusal {
            reply_msg: denial.to_string(),
        };
        stream
            .write_all(&wire::encode(Kind::Denied, &refusal)?)
            .await?;
        return Err(denial.into());
    }
    Ok(wire::receive(&mut (&bytes[..]).chain(stream), MAX_REQUEST_LEN).await?)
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
    let own = node.identity.incarnation;
    let is_accepted = notify.incarnation.is_none_or(|meant| meant == own)
        && node.notifies.deliver(Notify {
            name: notify.name,
            message: notify.notify_msg,
        });
    NotifyMessage {
        incarnation: Some(own),
        name: String::new(),
        notify_msg: if is_accepted { "success" } else { "" }.to_owned(),
    }
}
