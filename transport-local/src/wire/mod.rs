//! A connection is one [`RegionRequest`] and its [`RegionReply`], or else a [`channel`].
//!
//! With a cluster secret, its handshake comes first.

pub(crate) mod channel;

use std::{
    io,
    ops::Range,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::net,
    },
};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use te_net::auth::Secret;
use te_net::unix::{is_same_user, receive_files, send_files};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};
use transport_core::{Error, Incarnation};

use crate::errors::unsupported;

const BACKLOG: i32 = 4096;
/// The files that come with [`RegionReply::Granted`]: the memory, the lease's socket and the process.
const FILES: usize = 3;
/// The answer, to either kind of connection, for a caller that has not proved the cluster secret.
const DENIED: u8 = b'D';

/// The socket of one incarnation of one node.
///
/// It is abstract, so it needs no folder, ends with its process, and is seen by just the processes
/// of one network namespace.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Address(String);

impl Address {
    pub(crate) fn of(incarnation: Incarnation) -> Self {
        Self(format!("kvferry-{incarnation}"))
    }

    /// What proofs of the cluster secret are for. Whoever takes over a dead node's socket thus gets
    /// no proof that another node would accept.
    pub(crate) fn purpose(&self) -> &str {
        &self.0
    }

    pub(crate) fn listen(&self) -> io::Result<UnixListener> {
        let (socket, address) = self.socket()?;
        rustix::net::bind(&socket, &address)?;
        rustix::net::listen(&socket, BACKLOG)?;
        UnixListener::from_std(socket.into())
    }

    /// It never waits, and needs no runtime.
    pub(crate) fn connect(&self) -> io::Result<net::UnixStream> {
        let (socket, address) = self.socket()?;
        rustix::net::connect(&socket, &address)?;
        Ok(socket.into())
    }

    fn socket(&self) -> io::Result<(OwnedFd, SocketAddrUnix)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok((
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?,
            SocketAddrUnix::new_abstract_name(self.0.as_bytes())?,
        ))
    }
}

/// The addresses of a region: [`OPENING`](Self::OPENING), then two little-endian `u64`s.
#[derive(Debug)]
pub(crate) struct RegionRequest(pub(crate) Range<u64>);

impl RegionRequest {
    pub(crate) const OPENING: [u8; 8] = *b"\x89kvlocl1";

    pub(crate) async fn send(&self, stream: &mut UnixStream) -> io::Result<()> {
        let [start, end] = [self.0.start, self.0.end].map(u64::to_le_bytes);
        stream
            .write_all([Self::OPENING, start, end].as_flattened())
            .await
    }

    /// Reads what follows the opening.
    pub(crate) async fn receive(stream: &mut UnixStream) -> io::Result<Self> {
        Ok(Self(
            stream.read_u64_le().await?..stream.read_u64_le().await?,
        ))
    }
}

/// One byte, with the files if it is granted.
#[derive(Debug)]
pub(crate) enum RegionReply<File> {
    Granted([File; FILES]),
    NotOffered,
    /// The caller has not proved that it has the cluster secret.
    Denied,
}

impl RegionReply<BorrowedFd<'_>> {
    pub(crate) fn send(&self, stream: &UnixStream) -> io::Result<()> {
        match self {
            Self::Granted(files) => send_files(stream, b'G', files),
            Self::NotOffered => send_files(stream, b'N', &[]),
            Self::Denied => send_files(stream, DENIED, &[]),
        }
    }
}

impl RegionReply<OwnedFd> {
    pub(crate) async fn receive(stream: &UnixStream) -> io::Result<Self> {
        let (byte, files) = receive_files(stream).await?;
        match (byte, files.try_into()) {
            (b'G', Ok(files)) => Ok(Self::Granted(files)),
            (b'G', Err(_)) => Err(io::Error::other(
                "its files did not arrive; check `ulimit -n` and the sandbox's rules",
            )),
            (b'N', _) => Ok(Self::NotOffered),
            (DENIED, _) => Ok(Self::Denied),
            _ => Err(io::Error::other("it gave no valid reply")),
        }
    }
}

/// A handle by which a peer learns of this process's death.
pub(crate) fn this_process() -> io::Result<OwnedFd> {
    Ok(pidfd_open(getpid(), PidfdFlags::empty())?)
}

/// Fails unless GPU memory may be shared with the other end, which has proved any `secret`.
pub(crate) fn check_trust(stream: &UnixStream, secret: Option<&Secret>) -> Result<(), Error> {
    match is_same_user(stream) || secret.is_some() {
        true => Ok(()),
        false => Err(unsupported(
            "GPU memory is shared only within one user, or under a cluster secret",
        )),
    }
}
