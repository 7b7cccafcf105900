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

use te_net::auth::{Denial, Secret};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time,
};
use tracing::{debug, warn};
use transport_core::{copy::CopyQueue, provider::Tasks};

use self::offers::Offers;
pub(crate) use self::offers::Permit;
use crate::{
    LocalConfig,
    wire::{self, Address, RegionReply, RegionRequest, channel::Hello, this_process},
};

/// Connections past this many are closed at once.
const MAX_CONNECTIONS: usize = 1024;
/// The limit on the secret's handshake and the region request or the hello together.
const OPENING_TIMEOUT: Duration = Duration::from_secs(5);
/// Accepting fails when the process is out of descriptors, and would again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) address: Address,
    pub(crate) offers: Offers,
    pub(crate) queue: CopyQueue,
    pub(crate) tasks: Tasks,
    secret: Option<Secret>,
    process: OwnedFd,
    room: Arc<Semaphore>,
}

impl Target {
    pub(crate) fn start(address: Address, config: &LocalConfig) -> io::Result<Arc<Self>> {
        let listener = address.listen()?;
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
            room: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        })
    }

    async fn listen(self: Arc<Self>, listener: UnixListener) {
        loop {
            let mut stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    warn!(%error, "cannot accept on the same-host socket");
                    time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Ok(permit) = self.room.clone().try_acquire_owned() else {
                debug!("refused a connection past the limit of {MAX_CONNECTIONS}");
                continue;
            };
            let target = self.clone();
            self.tasks.spawn(async move {
                match target.serve(&mut stream).await {
                    Ok(()) => {}
                    Err(te_net::auth::Error::Denied(denial)) => {
                        warn!("turned a connection to the same-host socket away: {denial}");
                    }
                    // Peers connect and leave just to learn whether they are on this host.
                    Err(error) => debug!(%error, "a same-host connection ended"),
                }
                drop(permit);
            });
        }
    }

    pub(crate) async fn serve(&self, stream: &mut UnixStream) -> Result<(), te_net::auth::Error> {
        let opened = time::timeout(OPENING_TIMEOUT, self.open(stream)).await;
        if let Some(hello) = opened.map_err(io::Error::from)?? {
            channel::serve(self, stream, hello).await?;
        }
        Ok(())
    }

    /// Answers a region request, or returns the hello of a channel.
    async fn open(
        &self,
        stream: &mut UnixStream,
    ) -> Result<Option<Hello<OwnedFd>>, te_net::auth::Error> {
        let mut opening = [0; te_net::auth::OPENING.len()];
        stream.read_exact(&mut opening).await?;
        if opening == te_net::auth::OPENING {
            te_net::auth::answer(stream, self.secret.as_ref(), self.address.purpose()).await?;
            stream.read_exact(&mut opening).await?;
        } else if self.secret.is_some() {
            RegionReply::Denied.send(stream)?;
            return Err(Denial::Missing.into());
        }
        match opening {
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

#[cfg(test)]
mod tests {
    use transport_core::Identity;

    use super::*;

    #[tokio::test]
    async fn a_connection_past_the_limit_is_closed_and_one_that_ends_makes_room() {
        let address = Address::of(Identity::new("target").incarnation);
        let target = Target::start(address, &LocalConfig::default()).unwrap();
        target.room.forget_permits(MAX_CONNECTIONS - 1);

        let connect = || UnixStream::from_std(target.address.connect().unwrap()).unwrap();
        let (last, mut refused) = (connect(), connect());
        let (room, second) = (&target.room, Duration::from_secs(1));
        let read = time::timeout(second, refused.read(&mut [0])).await;
        assert_eq!((read.unwrap().unwrap(), room.available_permits()), (0, 0));

        drop(last);
        assert!(time::timeout(second, room.acquire()).await.is_ok());
    }
}
