//! The listener's side, which every port shares.

use std::{
    convert::Infallible,
    fmt, io,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use rustix::net::{self, SocketFlags, SocketType, sockopt};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, ToSocketAddrs, UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    task::JoinSet,
    time,
};
use tracing::warn;

use crate::{
    Admission, Denial, Error,
    auth::{self, OPENING, Secret},
    open_files, socket_table, unix, user,
};

/// Room for every connection of a cluster that starts at once.
const BACKLOG: i32 = 4096;
/// What made an accept fail would do so again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
const LINGER: Duration = Duration::from_secs(5);

/// What sets one kind of port apart from the others.
#[derive(Clone, Copy, Debug)]
pub struct PortSpec {
    /// As logs call it, such as "the peer port".
    pub name: &'static str,
    /// Connections past this many are closed at once.
    pub max_connections: u32,
}

/// A port, over TCP or on a Unix socket. Dropping it closes the port.
#[derive(Debug)]
pub struct Listener<S = TcpListener> {
    socket: S,
    spec: PortSpec,
    admission: Admission,
    slots: Arc<Semaphore>,
    is_accepting: watch::Sender<bool>,
}

impl Listener {
    /// Listens on the first of the addresses that can be bound.
    pub async fn bind(
        spec: PortSpec,
        addresses: impl ToSocketAddrs,
        admission: Admission,
    ) -> io::Result<Self> {
        let mut socket = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in tokio::net::lookup_host(addresses).await? {
            socket = socket.or_else(|_| listen(address));
        }
        Self::adopt(spec, socket?, admission)
    }

    /// Takes a socket that is listening already. It must be called within a runtime.
    pub fn adopt(
        spec: PortSpec,
        socket: std::net::TcpListener,
        admission: Admission,
    ) -> io::Result<Self> {
        admission.warn_if_exposed(socket.local_addr()?);
        socket.set_nonblocking(true)?;
        Ok(Self::new(spec, TcpListener::from_std(socket)?, admission))
    }

    /// For a protocol that cannot prove a secret: callers are judged as if there were none.
    pub fn ignoring_secret(mut self) -> Self {
        self.admission.secret = None;
        self
    }

    /// Where it is bound.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

impl Listener<UnixListener> {
    /// Listens on an [abstract name](unix).
    pub fn bind_abstract(spec: PortSpec, name: &str, admission: Admission) -> io::Result<Self> {
        let (socket, address) = unix::socket(name)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, BACKLOG)?;
        let socket = UnixListener::from_std(socket.into())?;
        Ok(Self::new(spec, socket, admission))
    }
}

impl<S: Socket> Listener<S> {
    fn new(spec: PortSpec, socket: S, admission: Admission) -> Self {
        Self {
            socket,
            spec,
            admission,
            slots: Arc::new(Semaphore::new(spec.max_connections as usize)),
            is_accepting: watch::Sender::new(true),
        }
    }

    /// The next connection. It counts against the port's limit for as long as its [`Caller`] is
    /// kept, and may be served only once that has been [admitted](Caller::admit).
    ///
    /// Dropping this future loses no connection.
    pub async fn accept(&self) -> (S::Stream, Caller) {
        let (port, mut is_accepting) = (self.spec.name, self.is_accepting.subscribe());
        loop {
            let is_open = *is_accepting.borrow_and_update();
            let accepted = tokio::select! {
                biased;
                _ = is_accepting.changed() => continue,
                accepted = self.socket.next(), if is_open => accepted,
            };
            let (stream, address) = match accepted.map_err(open_files::explain) {
                Ok(accepted) => accepted,
                Err(error) => {
                    warn!(%error, "cannot accept on {port}");
                    time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Ok(slot) = self.slots.clone().try_acquire_owned() else {
                let limit = self.spec.max_connections;
                warn!("{port} has its {limit} connections, and closed a further one");
                continue;
            };
            // At once, since the kernel forgets the user of a caller that hangs up.
            let verdict = open_files::make_room(&stream)
                .and_then(|()| self.socket.judge(&stream, &self.admission));
            let caller = Caller {
                port,
                address,
                secret: self.admission.secret.clone(),
                verdict,
                _slot: slot,
            };
            return (stream, caller);
        }
    }

    /// Serves each connection on a task of its own. Dropping this future ends them all.
    pub async fn serve<F>(&self, mut serve: impl FnMut(S::Stream, Caller) -> F) -> Infallible
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                (stream, caller) = self.accept() => { connections.spawn(serve(stream, caller)); }
                Some(_) = connections.join_next() => {}
            }
        }
    }

    /// Who may enter.
    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    /// While it is not accepting, callers wait in the backlog for whichever process accepts next.
    pub fn set_accepting(&self, is_accepting: bool) {
        self.is_accepting.send_replace(is_accepting);
    }

    /// Closes the port, and waits until its connections have ended.
    pub async fn close(self) {
        drop(self.socket);
        let _all = self.slots.acquire_many(self.spec.max_connections).await;
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Whoever is at the other end of an accepted connection. It displays as their address.
#[derive(Debug)]
pub struct Caller {
    port: &'static str,
    address: Option<SocketAddr>,
    secret: Option<Secret>,
    /// By all but the secret.
    pub(crate) verdict: Result<(), Denial>,
    _slot: OwnedSemaphorePermit,
}

/// How a connection starts, past any proof of the secret.
#[derive(Debug)]
#[must_use]
pub struct Opening {
    /// The first bytes of the port's own protocol.
    pub bytes: [u8; OPENING.len()],
    /// If there is one, the port must tell it in that protocol, and serve nothing.
    pub denial: Option<Denial>,
}

impl Caller {
    /// Takes any proof of the secret, which is good for one `purpose`. It sets no deadline.
    ///
    /// Denials are logged. One that comes as an error has been told to the caller too.
    pub async fn admit(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        purpose: &str,
    ) -> Result<Opening, Error> {
        let (mut bytes, mut verdict) = (OPENING, self.verdict.clone());
        stream.read_exact(&mut bytes).await?;
        if bytes == OPENING {
            let proof = auth::answer(stream, self.secret.as_ref(), purpose).await;
            if let Err(Error::Denied(denial)) = &proof {
                self.log(denial);
            }
            proof?;
            stream.read_exact(&mut bytes).await?;
        } else if self.secret.is_some() {
            verdict = Err(Denial::Missing);
        }
        let denial = verdict.inspect_err(|denial| self.log(denial)).err();
        Ok(Opening { bytes, denial })
    }

    /// In place of [`admit`](Self::admit), for a protocol that asks for the secret in its own way
    /// or not at all. A denial is logged.
    pub fn check(&self) -> Result<(), Denial> {
        self.verdict.clone().inspect_err(|denial| self.log(denial))
    }

    /// Whether it is sure to be admitted, with nothing to prove.
    pub fn is_trusted(&self) -> bool {
        self.secret.is_none() && self.verdict.is_ok()
    }

    /// One of this user's processes, for a fuzz target that has a stream but no port.
    #[cfg(feature = "fuzzing")]
    pub fn of_this_user(secret: Option<Secret>) -> Self {
        Self {
            port: "no port",
            address: None,
            secret,
            verdict: Ok(()),
            _slot: (Arc::new(Semaphore::new(1)).try_acquire_owned()).expect("it has a permit"),
        }
    }

    fn log(&self, denial: &Denial) {
        warn!(peer = %self, "turned a connection to {} away: {denial}", self.port);
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => address.fmt(f),
            None => f.write_str("this host"),
        }
    }
}

/// What a [`Listener`] listens on.
pub trait Socket: Sync {
    /// One of its connections.
    type Stream: AsRawFd;

    /// The kernel's next connection, and any address that it comes from.
    fn next(&self) -> impl Future<Output = io::Result<(Self::Stream, Option<SocketAddr>)>> + Send;

    /// Whether `admission` lets it in, by all but the secret.
    fn judge(&self, stream: &Self::Stream, admission: &Admission) -> Result<(), Denial>;
}

impl Socket for TcpListener {
    type Stream = TcpStream;

    async fn next(&self) -> io::Result<(TcpStream, Option<SocketAddr>)> {
        let (stream, address) = self.accept().await?;
        // If this fails the socket is dead already.
        let _ = stream.set_nodelay(true);
        Ok((stream, Some(address)))
    }

    fn judge(&self, stream: &TcpStream, admission: &Admission) -> Result<(), Denial> {
        match (self.local_addr(), stream.peer_addr(), stream.local_addr()) {
            (Ok(bound), Ok(theirs), Ok(ours)) => admission.check_tcp(bound.ip(), [theirs, ours]),
            _ => admission.check_user(None),
        }
    }
}

impl Socket for UnixListener {
    type Stream = UnixStream;

    async fn next(&self) -> io::Result<(UnixStream, Option<SocketAddr>)> {
        Ok((self.accept().await?.0, None))
    }

    fn judge(&self, stream: &UnixStream, admission: &Admission) -> Result<(), Denial> {
        admission.check_user(user::of_unix_peer(stream))
    }
}

/// A socket for [`Listener::adopt`], even on a port that was closed a moment ago. It needs no runtime.
pub fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let family = socket_table::family(address);
    let socket: OwnedFd = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// Drains what the peer still sends, lest closing reset the connection and destroy the last reply.
pub async fn close_gently(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    stream.shutdown().await?;
    time::timeout(LINGER, tokio::io::copy(stream, &mut tokio::io::sink())).await??;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    async fn listener(max_connections: u32) -> (Listener, SocketAddr) {
        let spec = PortSpec {
            name: "the test's port",
            max_connections,
        };
        let listener = Listener::bind(spec, "127.0.0.1:0", Admission::default());
        let listener = listener.await.unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    #[tokio::test]
    async fn a_connection_past_the_limit_is_closed_and_one_that_ends_makes_room() {
        let (listener, address) = listener(1).await;
        let _first = crate::connect(address).await.unwrap();
        let accepted = listener.accept().await;

        let (mut refused, byte) = (crate::connect(address).await.unwrap(), &mut [0]);
        tokio::select! {
            _ = listener.accept() => panic!("it was let in"),
            read = refused.read(byte) => assert_eq!(read.unwrap(), 0),
        }
        drop(accepted);
        let _next = crate::connect(address).await.unwrap();
        assert!(listener.accept().await.1.is_trusted());
    }

    #[tokio::test]
    async fn callers_wait_while_it_is_not_accepting() {
        let (listener, address) = listener(1).await;
        listener.set_accepting(false);
        let _caller = crate::connect(address).await.unwrap();
        let mut accept = std::pin::pin!(listener.accept());
        assert!(time::timeout(SECOND / 20, &mut accept).await.is_err());
        listener.set_accepting(true);
        assert!(time::timeout(10 * SECOND, accept).await.is_ok());
    }
}
