//! The active side of the handshake.

use std::{io, sync::Arc};

use transport_core::{Error, Handshake, Incarnation, LinkToken, Protocol, Remote, Result};

use crate::{
    RdmaConfig,
    endpoint::{Address, Endpoint},
    gid::Gid,
    lane::Role,
    nic::Nic,
    nic_set::{MAX_NICS, PathId},
    node::Node,
    wire::{self, Extension, Message},
};

/// Mooncake has one connection per path for both directions, and drops it when its own handshake
/// crosses ours. That fails our handshake or our probe on a good path. It then connects again at
/// once, so our next try, after the back-off, finds it settled.
const MOONCAKE_TRIES: u32 = 4;

#[derive(Debug)]
pub(super) struct Dialer {
    node: Arc<Node>,
    handshake: Arc<dyn Handshake>,
    peer: String,
    /// The peer's name in NIC paths.
    server: String,
    nics: Vec<(String, Gid)>,
    /// `None` for Mooncake.
    incarnation: Option<Incarnation>,
    token: Option<LinkToken>,
}

/// A connection that has been made.
#[derive(Debug)]
pub(super) struct Dialled {
    pub endpoint: Endpoint,
    /// The message that the peer accepts only while it has its end, if it knows of one.
    pub ack: Option<Message>,
}

/// The peer's answer to a release.
#[derive(Debug, Default)]
pub(super) struct Released {
    /// None of its regions has the key that was asked about.
    pub key_is_gone: bool,
}

impl Dialer {
    pub(super) fn new(node: Arc<Node>, remote: &Remote) -> Result<Self> {
        let descriptor = &remote.descriptor;
        let (peer, matrix) = (&descriptor.name, &descriptor.priority_matrix);
        let unsupported = |reason| Error::Unsupported {
            protocol: Protocol::Rdma,
            reason,
        };
        // Mooncake takes a failed NIC out of every entry.
        let ranked = matrix.nics();
        let nics: Vec<_> = (descriptor.devices.iter())
            .filter(|nic| matrix.is_empty() || ranked.contains(&nic.name))
            .filter_map(|nic| Some((nic.name.clone(), nic.gid.parse().ok()?)))
            .take(MAX_NICS)
            .collect();
        if !descriptor.offers(Protocol::Rdma) || nics.is_empty() {
            return Err(unsupported(format!("{peer} offers no RDMA device")));
        }
        if remote.token.is_some() && descriptor.incarnation.is_none() {
            return Err(unsupported(format!(
                "{peer} is not a kvferry node, so it cannot fence a link token"
            )));
        }
        let handshake = remote.handshake.clone().ok_or_else(|| {
            Error::Invalid("an RDMA link needs a handshake; see Remote::with_handshake".into())
        })?;
        Ok(Self {
            node,
            handshake,
            peer: peer.clone(),
            server: match descriptor.rdma_server_name.as_str() {
                "" => peer.clone(),
                name => name.to_owned(),
            },
            nics,
            incarnation: descriptor.incarnation,
            token: remote.token,
        })
    }

    pub(super) fn peer(&self) -> &str {
        &self.peer
    }

    /// The peer's NICs, in the order that [`PathId::remote`] counts them.
    pub(super) fn nics(&self) -> impl Iterator<Item = &str> {
        self.nics.iter().map(|(name, _)| name.as_str())
    }

    /// The local and the remote NIC.
    pub(super) fn names(&self, path: PathId) -> (&str, &str) {
        (self.node.nics[path.local].name(), &self.nics[path.remote].0)
    }

    pub(super) fn label(&self, path: PathId) -> String {
        let (local, remote) = self.names(path);
        format!("{local}>{remote}")
    }

    pub(super) fn is_kvferry(&self) -> bool {
        self.incarnation.is_some()
    }

    /// How many tries in a row must fail to show that a path is broken, if one does not.
    pub(super) fn tries(&self) -> u32 {
        self.incarnation.map_or(MOONCAKE_TRIES, |_| 0)
    }

    pub(super) fn unreachable(&self, reason: String) -> Error {
        Error::Unreachable {
            peer: self.peer.clone(),
            reason,
        }
    }

    /// Makes a connection. That proves nothing about the path: the handshake goes another way.
    /// Gives `None` if the connection is extra and the peer has no room for it.
    pub(super) async fn connect(
        &self,
        path: PathId,
        role: Role,
        connection: u64,
    ) -> Result<Option<Dialled>> {
        let (width, peer_gid) = (self.width(role), self.nics[path.remote].1);
        // A port that was down when the peer was opened had no address to publish.
        let peer_gid = Some(peer_gid).filter(|&gid| gid != Gid::default());
        let mut request = self.request(path, connection);
        (request.kvferry.iter_mut()).for_each(|ours| ours.extra = role != Role::Needed);
        let create = self.create(path, &request, move |nic, config| {
            nic.active_endpoint(width, Address::of(&*nic.device, config, peer_gid)?)
        });
        let mut endpoint = create.await?;

        let psn = request.choose_psn();
        let request = request.with_endpoint(endpoint.info(psn));
        let reply = self.exchange(&request).await?;
        if reply.kvferry.is_some_and(|theirs| theirs.extra) {
            return self.node.blocking(|_| drop(endpoint)).await.map(|()| None);
        }
        let info = reply.endpoint().map_err(|reason| self.misbehaved(reason))?;
        if reply.local_nic_path != request.peer_nic_path
            || reply.peer_nic_path != request.local_nic_path
            || info.queue_pairs.len() != width
        {
            return Err(self.misbehaved("its handshake is for another connection".into()));
        }

        let connect = self.on_device("connect a queue pair", move |_| {
            endpoint.connect_to(&info, psn).map(|()| endpoint)
        });
        let endpoint = connect.await?;
        if self.incarnation.is_none() {
            self.node.nics[path.local].note_spent(&request.peer_nic_path, &endpoint);
        }
        let ack = Message {
            ready_ack: Some(true),
            ..request
        };
        if reply.ready_ack.is_some() {
            self.exchange(&ack).await?;
        }
        let ack = (self.is_kvferry() || reply.ready_ack.is_some()).then_some(ack);
        Ok(Some(Dialled { endpoint, ack }))
    }

    /// Asks whether the peer still has the connection of `ack`. Silence is no proof that it has not.
    pub(super) async fn confirm(&self, ack: &Message) -> Result<()> {
        match self.exchange(ack).await {
            Ok(_) | Err(Error::TimedOut { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Ends the peer's side of a connection. If `must_fence`, success means that nothing more can
    /// land through it.
    pub(super) async fn release(
        &self,
        path: PathId,
        connection: u64,
        refused_key: Option<u32>,
        must_fence: bool,
    ) -> Result<Released> {
        let mut request = self.request(path, connection);
        if let Some(extension) = &mut request.kvferry {
            (extension.release, extension.refused_key) = (true, refused_key);
            let reply = self.exchange(&request).await?.kvferry;
            let key_is_gone = reply.is_some_and(|theirs| theirs.refused_key.is_some());
            return Ok(Released { key_is_gone });
        }
        if !must_fence {
            return Ok(Released::default());
        }
        // Mooncake has no such message, but it retires a path's queue pairs when offered new ones.
        // Our port may be down, so these go by its published address.
        let width = self.width(Role::Needed);
        let create = self.create(path, &request, move |nic, _| {
            nic.passive_endpoint(width, nic.published())
        });
        let decoy = create.await?;
        request.ready_ack = None;
        let reply = self.exchange(&request.with_endpoint(decoy.info(0))).await?;
        reply.endpoint().map_err(|why| self.misbehaved(why))?;
        Ok(Released::default())
    }

    /// An endpoint for `request` to offer, which the peer cannot take for an earlier one.
    ///
    /// A NIC may give out a destroyed queue pair's number again, and Mooncake answers the same
    /// numbers with the old connection. That is no fence, and its NIC would take our first writes
    /// for repeats, and acknowledge them unwritten.
    fn create(
        &self,
        path: PathId,
        request: &Message,
        make: impl Fn(&Nic, &RdmaConfig) -> io::Result<Endpoint> + Send + 'static,
    ) -> impl Future<Output = Result<Endpoint>> {
        let spent = self.node.nics[path.local].spent(&request.peer_nic_path);
        self.on_device("create a queue pair", move |node| {
            let make = || make(&node.nics[path.local], &node.config);
            let first = make()?;
            match Some(first.number()) == spent {
                // `first` holds on to the number meanwhile.
                true => make(),
                false => Ok(first),
            }
        })
    }

    /// The queue pairs of a connection. Mooncake takes no number but its own.
    pub(super) fn width(&self, role: Role) -> usize {
        match (self.is_kvferry(), role) {
            (true, Role::Needed | Role::Spare | Role::Scout) => 1,
            (true, Role::Widening) => self.node.config.queue_pairs_per_path - 1,
            (false, _) => self.node.config.mooncake_queue_pairs,
        }
    }

    fn request(&self, path: PathId, connection: u64) -> Message {
        let local = self.node.nics[path.local].name();
        Message {
            local_nic_path: wire::nic_path(&self.node.identity.name, local),
            peer_nic_path: wire::nic_path(&self.server, &self.nics[path.remote].0),
            // A kvferry target never sends data on our connection, so it needs no word to start.
            ready_ack: self.incarnation.is_none().then_some(false),
            kvferry: self.incarnation.map(|incarnation| Extension {
                incarnation: Some(incarnation),
                connection,
                token: self.token,
                ..Extension::default()
            }),
            ..Message::default()
        }
    }

    async fn exchange(&self, request: &Message) -> Result<Message> {
        let reply = match self.handshake.exchange(request.encode()).await {
            // That is the other end closing. Ours goes on.
            Err(Error::Closed) => return Err(self.unreachable("it has shut down".into())),
            reply => reply?,
        };
        let mut reply = Message::decode(reply).map_err(|reason| self.misbehaved(reason))?;
        let (peer, is_refusal) = (self.peer.clone(), !reply.reply_msg.is_empty());
        if self.incarnation.is_none() {
            reply.kvferry = None;
        }
        match reply.kvferry {
            Some(theirs) if theirs.incarnation != self.incarnation => Err(Error::Stale { peer }),
            Some(theirs) if theirs.fenced => Err(Error::Fenced { peer }),
            Some(theirs) if theirs.extra => Ok(reply),
            _ if is_refusal => Err(self.unreachable(format!(
                "it refused the handshake: {:.300}",
                reply.reply_msg.escape_debug().to_string()
            ))),
            // Something else answers where a kvferry node with RDMA used to.
            None if self.incarnation.is_some() => Err(Error::Stale { peer }),
            _ => Ok(reply),
        }
    }

    async fn on_device<T: Send + 'static>(
        &self,
        action: &str,
        call: impl FnOnce(&Node) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let result = self.node.blocking(call).await?;
        result.map_err(|cause| Error::io(action, cause))
    }

    fn misbehaved(&self, reason: String) -> Error {
        Error::PeerMisbehaved {
            peer: self.peer.clone(),
            reason,
        }
    }
}
