//! A connection is one [`RegionRequest`] and its [`RegionReply`], or else a [`channel`].
//!
//! With a cluster secret, its handshake comes first.

pub(crate) mod channel;

use std::{
    io,
    ops::Range,
    os::fd::{BorrowedFd, OwnedFd},
};

use rustix::process::{PidfdFlags, getpid, pidfd_open};
use te_net::unix::{is_same_user, receive_files, send_files};
use te_net::{Denial, auth::Secret};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};
use transport_core::{Error, Incarnation};

use crate::errors::unsupported;

/// The files that come with [`RegionReply::Granted`]: the memory, the lease's socket and the process.
const FILES: usize = 3;
/// The answer, to either kind of connection, for a caller that is turned away. The reason follows.
const DENIED: u8 = b'D';
const MAX_REASON_LEN: u64 = 1024;

/// The socket of one incarnation of one node.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Address(String);

impl Address {
    pub(crate) fn of(incarnation: Incarnation) -> Self {
        Self(format!("kvferry-{incarnation}"))
    }

    /// It is also what proofs of the cluster secret are for. Whoever takes over a dead node's socket
    /// thus gets no proof that another node would accept.
    pub(crate) fn name(&self) -> &str {
        &self.0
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
}

impl RegionReply<BorrowedFd<'_>> {
    pub(crate) fn send(&self, stream: &UnixStream) -> io::Result<()> {
        match self {
            Self::Granted(files) => send_files(stream, b'G', files),
            Self::NotOffered => send_files(stream, b'N', &[]),
        }
    }
}

impl RegionReply<OwnedFd> {
    pub(crate) async fn receive(stream: &mut UnixStream) -> Result<Self, te_net::Error> {
        let (byte, files) = receive_answer(stream).await?;
        let reply = match (byte, files.try_into()) {
            (b'G', Ok(files)) => Ok(Self::Granted(files)),
            (b'G', Err(_)) => Err(io::Error::other(
                "its files did not arrive; check `ulimit -n` and the sandbox's rules",
            )),
            (b'N', _) => Ok(Self::NotOffered),
            _ => Err(io::Error::other("it gave no valid reply")),
        };
        Ok(reply?)
    }
}

pub(crate) async fn deny(stream: &mut UnixStream, denial: &Denial) -> io::Result<()> {
    stream
        .write_all(&[&[DENIED], denial.to_string().as_bytes()].concat())
        .await?;
    te_net::close_gently(stream).await
}

/// The byte and the files that answer either kind of connection.
async fn receive_answer(stream: &mut UnixStream) -> Result<(u8, Vec<OwnedFd>), te_net::Error> {
    let answer = receive_files(stream).await?;
    if answer.0 != DENIED {
        return Ok(answer);
    }
    let mut reason = String::new();
    stream
        .take(MAX_REASON_LEN)
        .read_to_string(&mut reason)
        .await?;
    Err(Denial::Told(reason).into())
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
