//! The end whose memory is read and written.

mod fenceable;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod offers;
mod replies;
mod session;
#[allow(unsafe_code)]
mod staged;

use std::{io, sync::Arc, time::Duration};

use te_net::{Caller, Listener, Opening, PortSpec};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time,
};
use tracing::debug;
use transport_core::{Incarnation, provider::Tasks};

use self::{
    fenceable::{FenceableConnection, FenceableConnections},
    offers::Offers,
    session::{Session, Shared},
};
use crate::{
    TcpConfig,
    greeting::{Answer, Greeting, PURPOSE},
    socket,
    splice::Pipes,
    wire::{HEADER_LEN, Header, REFUSED, Version},
};

pub(crate) const DATA_PORT: PortSpec = PortSpec {
    name: "the TCP data port",
    max_connections: 32_768,
};
/// The limit on the secret's handshake and the first header, and again on a greeting.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// A peer may stop in the middle of a frame for this many timeouts, so that it gives up first.
const STALL_TIMEOUTS: u32 = 3;
const MAX_STALL: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Debug)]
pub(crate) struct Target {
    incarnation: Incarnation,
    pub(crate) shared: Shared,
    pub(crate) connections: Arc<FenceableConnections>,
}

impl Target {
    pub(crate) fn new(incarnation: Incarnation, config: &TcpConfig) -> Self {
        Self {
            incarnation,
            shared: Shared {
                offers: Offers::default(),
                pipes: Pipes::default(),
                stall_limit: config.timeout.saturating_mul(STALL_TIMEOUTS).min(MAX_STALL),
            },
            connections: Arc::default(),
        }
    }

    pub(crate) async fn serve(self: Arc<Self>, listener: Listener, tasks: Tasks) {
        loop {
            let (target, (stream, caller)) = (self.clone(), listener.accept().await);
            tasks.spawn(async move {
                if let Err(error) = target.serve_connection(stream, &caller).await {
                    debug!(peer = %caller, %error, "a connection ended");
                }
            });
        }
    }

    async fn serve_connection(&self, mut stream: TcpStream, caller: &Caller) -> io::Result<()> {
        socket::tune(&stream)?;
        if caller.is_trusted() {
            // Mooncake may open a connection before it has work for it, and cannot cope with a close.
            stream.peek(&mut [0]).await?;
        }
        let first = match time::timeout(GREETING_TIMEOUT, admit(&mut stream, caller)).await? {
            Ok(first) => first,
            Err(te_net::Error::Io(error)) => return Err(error),
            Err(te_net::Error::Denied(_)) => return te_net::close_gently(&mut stream).await,
        };
        if Header::decode(&first) != Header::GREETING {
            return Session::new(stream, &self.shared, None, &first).run().await;
        }

        let Some(fenceable) = time::timeout(GREETING_TIMEOUT, self.greet(&mut stream)).await??
        else {
            return Ok(());
        };
        // The session and its copies end before this is dropped, which is what a fence waits for.
        let fenceable = Arc::new(fenceable);
        let session = Session::new(stream, &self.shared, Some(fenceable.clone()), &[]);
        let served = fenceable.until_fenced(session.run()).await;
        served.unwrap_or_else(|| Err(io::Error::other("it was fenced")))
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
        let id = fenceable.as_ref().map(FenceableConnection::id);
        let answer = id.map_or(Answer::Fenced, |connection| Answer::Welcome { connection });
        answer.send(stream).await?;
        Ok(fenceable)
    }
}

/// Returns the first header of a caller that may be served, and tells any other why not.
async fn admit(stream: &mut TcpStream, caller: &Caller) -> Result<[u8; HEADER_LEN], te_net::Error> {
    let Opening { bytes, denial } = caller.admit(stream, PURPOSE).await?;
    let mut first = [0; HEADER_LEN];
    (&bytes[..])
        .chain(&mut *stream)
        .read_exact(&mut first)
        .await?;
    let Some(denial) = denial else {
        return Ok(first);
    };
    let reason = denial.to_string();
    match Header::decode(&first) {
        Header::GREETING => Answer::Denied { reason }.send(stream).await?,
        header if header.version == Version::V2 => stream.write_all(&REFUSED).await?,
        // Version 1 would take any reply for data.
        _ => {}
    }
    Err(denial.into())
}
