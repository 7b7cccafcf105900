//! The end whose memory is read and written.

mod offers;
mod roster;
mod session;

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time,
};
use tracing::{debug, warn};
use transport_core::Incarnation;

use self::{
    offers::Offers,
    roster::{Roster, Seat},
    session::Session,
};
use crate::{
    greeting::{Answer, Greeting},
    socket,
    splice::Pipes,
    transport::Tasks,
    wire::{HEADER_LEN, Header},
};

/// Connections past this many are closed at once.
const MAX_CONNECTIONS: usize = 32_768;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// Accepting fails when the process is out of descriptors, and would again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Target {
    incarnation: Incarnation,
    pub(crate) offers: Offers,
    pub(crate) roster: Roster,
    pipes: Pipes,
}

impl Target {
    pub(crate) fn new(incarnation: Incarnation) -> Self {
        Self {
            incarnation,
            offers: Offers::default(),
            roster: Roster::default(),
            pipes: Pipes::default(),
        }
    }

    pub(crate) async fn serve(self: Arc<Self>, listener: TcpListener, tasks: Tasks) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let (stream, peer) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    warn!(%error, "cannot accept on the TCP data port");
                    time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Ok(permit) = room.clone().try_acquire_owned() else {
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
        let mut first = [0; HEADER_LEN];
        stream.read_exact(&mut first).await?;
        if Header::decode(&first) != Header::GREETING {
            return Session::new(stream, self, &first).run().await;
        }

        let Some(seat) = time::timeout(GREETING_TIMEOUT, self.greet(&mut stream)).await?? else {
            return Ok(());
        };
        // The session is dropped before the seat, whose departure is what a fence waits for.
        let served = seat
            .until_fenced(Session::new(stream, self, &[]).run())
            .await;
        served.unwrap_or_else(|| Err(io::Error::other("it was fenced")))
    }

    async fn greet(&self, stream: &mut TcpStream) -> io::Result<Option<Seat<'_>>> {
        let greeting = Greeting::receive(stream).await?;
        if greeting.incarnation != self.incarnation {
            return Answer::Stale.send(stream).await.map(|()| None);
        }
        if let Some(earlier) = greeting.replaces {
            self.roster.fence_connection(earlier).await;
        }
        let seat = self.roster.admit(greeting.token);
        let answer = seat
            .as_ref()
            .map_or(Answer::Fenced, |seat| Answer::Welcome {
                connection: seat.id(),
            });
        answer.send(stream).await?;
        Ok(seat)
    }
}
