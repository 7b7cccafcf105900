use std::{
    fmt::Display,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use te_net::{
    auth::{self, Secret},
    unix,
};
use tokio::{io::AsyncWriteExt, net::UnixStream};
use transport_core::{Error, LinkToken, Protocol, Remote, Result};

use crate::{
    errors::{cannot_open, unsupported},
    wire::{
        Address, RegionReply, RegionRequest,
        channel::{Answer, Hello, Stage},
        check_trust, this_process,
    },
};

/// Opens connections to one peer, and words the errors.
#[derive(Debug)]
pub(super) struct Dialer {
    peer: String,
    address: Address,
    secret: Option<Secret>,
}

impl Dialer {
    /// Fails unless the peer's socket is within reach. No host name or address says that as surely.
    pub(super) fn find(remote: &Remote, secret: Option<Secret>) -> Result<Self> {
        let peer = remote.descriptor.name.clone();
        let incarnation = remote.descriptor.incarnation;
        let incarnation = incarnation.filter(|_| remote.descriptor.offers(Protocol::Local));
        let address = incarnation.map(Address::of);
        let address = address.ok_or_else(|| unsupported(format!("{peer} does not offer it")))?;
        unix::connect(address.name()).map_err(|cause| {
            unsupported(format!(
                "{peer} is on another host or in another network namespace: {cause}"
            ))
        })?;
        Ok(Self {
            peer,
            address,
            secret,
        })
    }

    pub(super) fn peer(&self) -> &str {
        &self.peer
    }

    pub(super) fn address(&self) -> &Address {
        &self.address
    }

    /// A connection on which the secret has been proved. Like the calls below, it sets no deadline.
    pub(super) async fn connect(&self) -> Result<UnixStream> {
        let stream = unix::connect(self.address.name()).and_then(UnixStream::from_std);
        let mut stream = stream.map_err(|cause| self.unreachable(cause))?;
        let proof = auth::introduce(&mut stream, self.secret.as_ref(), self.address.name()).await;
        proof.map_err(|error| self.not_opened(error))?;
        Ok(stream)
    }

    /// The files by which `region` is mapped and its lease watched.
    pub(super) async fn fetch(&self, region: &Range<u64>) -> Result<[OwnedFd; 3]> {
        let mut stream = self.connect().await?;
        let sent = RegionRequest(region.clone()).send(&mut stream).await;
        sent.map_err(|cause| self.unmapped(cause))?;
        let reply = RegionReply::receive(&mut stream).await;
        match reply.map_err(|error| self.not_opened(error))? {
            RegionReply::Granted(files) => Ok(files),
            RegionReply::NotOffered => Err(Error::OutOfRange {
                addr: region.start,
                len: region.end - region.start,
            }),
        }
    }

    /// Makes `stream` a channel, and returns a handle to the peer's process.
    pub(super) async fn greet(
        &self,
        stream: &mut UnixStream,
        token: Option<LinkToken>,
        stage: Stage<BorrowedFd<'_>>,
    ) -> Result<OwnedFd> {
        let process = this_process().map_err(cannot_open)?;
        let hello = Hello {
            token,
            process: process.as_fd(),
            stage,
        };
        // A target that denies us answers, and may close before all has been sent.
        let sent = hello.send(stream).await;
        if sent.is_err() {
            let _ = stream.shutdown().await;
        }
        match Answer::receive(stream).await {
            Ok(Answer::Welcome(process)) => Ok(process),
            Ok(Answer::Unmapped) => Err(unsupported(format!(
                "{} cannot map it; see its log",
                self.peer
            ))),
            Err(te_net::Error::Io(cause)) => Err(self.unreachable(sent.err().unwrap_or(cause))),
            Err(denied) => Err(self.not_opened(denied)),
        }
    }

    pub(super) fn check_trust(&self, stream: &UnixStream) -> Result<()> {
        check_trust(stream, self.secret.as_ref())
    }

    pub(super) fn timed_out(&self, after: Duration) -> Error {
        let peer = self.peer.clone();
        Error::TimedOut { peer, after }
    }

    pub(super) fn fenced(&self) -> Error {
        let peer = self.peer.clone();
        Error::Fenced { peer }
    }

    pub(super) fn unreachable(&self, reason: impl Display) -> Error {
        let (peer, reason) = (self.peer.clone(), reason.to_string());
        Error::Unreachable { peer, reason }
    }

    pub(super) fn unmapped(&self, cause: impl Display) -> Error {
        self.unreachable(format!("its memory cannot be mapped: {cause}"))
    }

    fn not_opened(&self, error: te_net::Error) -> Error {
        let (peer, reason) = (self.peer.clone(), error.to_string());
        match error {
            te_net::Error::Denied(_) => Error::Denied { peer, reason },
            te_net::Error::Io(_) => Error::Unreachable { peer, reason },
        }
    }
}
