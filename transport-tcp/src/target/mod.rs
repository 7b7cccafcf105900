//! The end whose memory is read and written.

mod fenceable;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod offers;
mod replies;
mod session;
#[allow(unsafe_code)]
mod staged;

use std::{io, sync::Arc, time::Duration};

use te_net::auth::{Denial, OPENING, Secret};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time,
};
use tracing::{debug, warn};
use transport_core::{Incarnation, provider::Tasks};

use self::{
    fenceable::{FenceableConnection, FenceableConnections},
    offers::Offers,
    session::Session,
};
use crate::{
    TcpConfig,
    greeting::{Answer, Greeting, PURPOSE},
    socket,
    splice::Pipes,
    wire::{HEADER_LEN, Header, REFUSED, Version},
};

/// Connections past this many are closed at once.
const MAX_CONNECTIONS: usize = 32_768;
/// The limit on the secret's handshake and the first header, and again on a greeting.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// A peer may stop in the middle of a frame for this many timeouts, so that it gives up first.
const STALL_TIMEOUTS: u32 = 3;
const MAX_STALL: Duration = Duration::from_secs(24 * 60 * 60);
/// Accepting fails when the process is out of descriptors, and would again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Target {
    incarnation: Incarnation,
    secret: Option<Secret>,
    stall_limit: Duration,
    pub(crate) offers: Offers,
    pub(crate) connections: Arc<FenceableConnections>,
    pipes: Pipes,
    room: Arc<Semaphore>,
}

impl Target {
    pub(crate) fn new(incarnation: Incarnation, config: &TcpConfig) -> Self {
        Self {
            incarnation,
            secret: config.secret.clone(),
            stall_limit: config.timeout.saturating_mul(STALL_TIMEOUTS).min(MAX_STALL),
            offers: Offers::default(),
            connections: Arc::default(),
            pipes: Pipes::default(),
            room: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        }
    }

    pub(crate) async fn serve(self: Arc<Self>, listener: TcpListener, tasks: Tasks) {
        loop {
            let (stream, peer) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    warn!(%error, "cannot accept on the TCP data port");
                    time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Ok(permit) = self.room.clone().try_acquire_owned() else {
                debug!(%peer, "refused a connection past the limit of {MAX_CONNECTIONS}");
                continue;
            };
            let target = self.clone();
            tasks.spawn(async move {
                if let Err(error) = target.serve_connection(stream).await {
                    debug!(%peer, %error, "a connection ended");
                }
                drop(permit);
            });
        }
    }

    async fn serve_connection(&self, mut stream: TcpStream) -> io::Result<()> {
        socket::tune(&stream)?;
        if self.secret.is_none() {
            // Mooncake may open a connection before it has work for it, and cannot cope with a close.
            stream.peek(&mut [0]).await?;
        }
        let first = match time::timeout(GREETING_TIMEOUT, self.admit(&mut stream)).await? {
            Ok(first) => first,
            Err(te_net::auth::Error::Io(error)) => return Err(error),
            Err(te_net::auth::Error::Denied(denial)) => {
                warn!(peer = %stream.peer_addr()?, "turned a connection to the TCP data port away: {denial}");
                return te_net::close_gently(&mut stream).await;
            }
        };
        if Header::decode(&first) != Header::GREETING {
            return Session::new(stream, self, None, &first).run().await;
        }

        let Some(fenceable) = time::timeout(GREETING_TIMEOUT, self.greet(&mut stream)).await??
        else {
            return Ok(());
        };
        // The session and its copies end before this is dropped, which is what a fence waits for.
        let fenceable = Arc::new(fenceable);
        let session = Session::new(stream, self, Some(fenceable.clone()), &[]);
        let served = fenceable.until_fenced(session.run()).await;
        served.unwrap_or_else(|| Err(io::Error::other("it was fenced")))
    }

    /// Returns the first header of a peer that may be served, and tells any other why not.
    async fn admit(&self, stream: &mut TcpStream) -> Result<[u8; HEADER_LEN], te_net::auth::Error> {
        let mut first = [0; HEADER_LEN];
        let (start, rest) = first.split_at_mut(OPENING.len());
        stream.read_exact(start).await?;
        if *start == OPENING {
            te_net::auth::answer(stream, self.secret.as_ref(), PURPOSE).await?;
            stream.read_exact(&mut first).await?;
            return Ok(first);
        }
        stream.read_exact(rest).await?;
        if self.secret.is_none() {
            return Ok(first);
        }
        match Header::decode(&first) {
            Header::GREETING => Answer::Denied.send(stream).await?,
            header if header.version == Version::V2 => stream.write_all(&REFUSED).await?,
            // Version 1 would take any reply for data.
            _ => {}
        }
        Err(Denial::Missing.into())
    }

    async fn greet(&self, stream: &mut TcpStream) -> io::Result<Option<FenceableConnection>> {
        let greeting = Greeting::receive(stream).await?;
        if greeting.incarnation != self.incarnation {
            return Answer::Stale.send(stream).await.map(|()| None);
        }
        if let Some(earlier) = greeting.replaces {
            self.connections.fence_connection(earlier).await;
        }
        let fenceable = self.connections.admit(greeting.token);
        let answer = fenceable
            .as_ref()
            .map_or(Answer::Fenced, |fenceable| Answer::Welcome {
                connection: fenceable.id(),
            });
        answer.send(stream).await?;
        Ok(fenceable)
    }
}

#[cfg(test)]
mod tests {
    use transport_core::Identity;

    use super::*;

    #[tokio::test]
    async fn a_connection_past_the_limit_is_closed_and_one_that_ends_makes_room() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let target = Target::new(Identity::new("target").incarnation, &TcpConfig::default());
        let room = target.room.clone();
        room.forget_permits(MAX_CONNECTIONS - 1);
        tokio::spawn(Arc::new(target).serve(listener, Tasks::new()));

        let last = TcpStream::connect(address).await.unwrap();
        let mut refused = TcpStream::connect(address).await.unwrap();
        let second = Duration::from_secs(1);
        let read = time::timeout(second, refused.read(&mut [0])).await;
        assert_eq!((read.unwrap().unwrap(), room.available_permits()), (0, 0));

        drop(last);
        assert!(time::timeout(second, room.acquire()).await.is_ok());
    }
}
