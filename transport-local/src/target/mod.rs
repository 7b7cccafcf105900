//! The end whose memory is read and written. It hands regions over, and serves channels.

#[allow(unsafe_code)]
pub(crate) mod channel;
mod offers;

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use te_net::{Admission, Caller, Listener, Opening, PortSpec, auth::Secret};
use tokio::{
    net::{UnixListener, UnixStream},
    time,
};
use tracing::debug;
use transport_core::{copy::CopyQueue, provider::Tasks};

use self::offers::Offers;
pub(crate) use self::offers::Permit;
use crate::{
    LocalConfig,
    wire::{self, Address, RegionReply, RegionRequest, channel::Hello, this_process},
};

const SOCKET: PortSpec = PortSpec {
    name: "the same-host socket",
    max_connections: 1024,
};
/// The limit on the secret's handshake and the region request or the hello together.
const OPENING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) address: Address,
    pub(crate) offers: Offers,
    pub(crate) queue: CopyQueue,
    pub(crate) tasks: Tasks,
    secret: Option<Secret>,
    process: OwnedFd,
}

impl Target {
    pub(crate) fn start(address: Address, config: &LocalConfig) -> io::Result<Arc<Self>> {
        let admission = Admission {
            secret: config.secret.clone(),
            ..Admission::default()
        };
        let listener = Listener::bind_abstract(SOCKET, address.name(), admission)?;
        let target = Arc::new(Self::new(address, config)?);
        target.tasks.spawn(target.clone().listen(listener));
        Ok(target)
    }

    pub(crate) fn new(address: Address, config: &LocalConfig) -> io::Result<Self> {
        Ok(Self {
            address,
            offers: Offers::default(),
            queue: CopyQueue::new(config.copiers),
            tasks: Tasks::new(),
            secret: config.secret.clone(),
            process: this_process()?,
        })
    }

    async fn listen(self: Arc<Self>, listener: Listener<UnixListener>) {
        loop {
            let (target, (mut stream, caller)) = (self.clone(), listener.accept().await);
            self.tasks.spawn(async move {
                // Peers connect and leave just to learn whether they are on this host.
                if let Err(error) = target.serve(&mut stream, &caller).await {
                    debug!(%error, "a same-host connection ended");
                }
            });
        }
    }

    pub(crate) async fn serve(
        &self,
        stream: &mut UnixStream,
        caller: &Caller,
    ) -> Result<(), te_net::Error> {
        let opened = time::timeout(OPENING_TIMEOUT, self.open(stream, caller)).await;
        if let Some(hello) = opened.map_err(io::Error::from)?? {
            channel::serve(self, stream, hello).await?;
        }
        Ok(())
    }

    /// Answers a region request, or returns the hello of a channel.
    async fn open(
        &self,
        stream: &mut UnixStream,
        caller: &Caller,
    ) -> Result<Option<Hello<OwnedFd>>, te_net::Error> {
        let Opening { bytes, denial } = caller.admit(stream, self.address.name()).await?;
        if let Some(denial) = denial {
            wire::deny(stream, &denial).await?;
            return Err(denial.into());
        }
        match bytes {
            RegionRequest::OPENING => {
                let RegionRequest(wanted) = RegionRequest::receive(stream).await?;
                self.offers.with_files(&wanted, |files| {
                    let files = files.map(|[memory, lease]| [memory, lease, self.process.as_fd()]);
                    (files.map_or(RegionReply::NotOffered, RegionReply::Granted)).send(stream)
                })?;
                Ok(None)
            }
            wire::channel::OPENING => Ok(Some(Hello::receive(stream).await?)),
            _ => Err(io::Error::other("it does not follow the protocol").into()),
        }
    }
}
