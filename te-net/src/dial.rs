//! The caller's side.

use std::{fmt::Display, io, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    net::{TcpStream, ToSocketAddrs},
    time::{self, Instant},
};

use crate::open_files;

/// The head start of each of a name's addresses over the next, as RFC 8305 recommends it.
const STAGGER: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Connects to whichever of the addresses answers first, so that a silent one costs no deadline.
pub async fn connect(addresses: impl ToSocketAddrs) -> io::Result<TcpStream> {
    let mut untried = tokio::net::lookup_host(addresses)
        .await?
        .collect::<Vec<_>>()
        .into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::Error::new(io::ErrorKind::InvalidInput, "the name has no address");
    loop {
        attempts.extend(untried.next().map(TcpStream::connect));
        match time::timeout(STAGGER, attempts.next()).await {
            Ok(Some(Ok(stream))) => {
                // Our own calls are what the reserve is for.
                let _ = open_files::make_room(&stream);
                return stream.set_nodelay(true).map(|()| stream);
            }
            Ok(Some(Err(error))) => failure = open_files::explain(error),
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

/// Repeats `attempt` for up to `limit` while `server` has yet to start, and says so once.
/// `absence` gives the reason in an error that waiting may cure.
pub async fn wait_for<T, E, F: Future<Output = Result<T, E>>>(
    server: impl Display,
    limit: Duration,
    attempt: impl Fn() -> F,
    absence: impl Fn(&E) -> Option<String>,
) -> Result<T, E> {
    let (started, mut is_logged) = (Instant::now(), false);
    loop {
        let reason = match attempt().await {
            Ok(answer) => return Ok(answer),
            Err(error) => (absence(&error).filter(|_| started.elapsed() < limit)).ok_or(error)?,
        };
        if !std::mem::replace(&mut is_logged, true) {
            tracing::warn!("waiting up to {limit:?} for {server}: {reason}");
        }
        time::sleep(RETRY_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpSocket;

    use super::*;

    #[tokio::test]
    async fn addresses_that_refuse_or_are_silent_are_passed_over() {
        let bound = || {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
            (socket.local_addr().unwrap(), socket)
        };
        let [(refusing, _kept), (silent, full), (live, open)] = [(); 3].map(|()| bound());
        let _listeners = (full.listen(0).unwrap(), open.listen(1).unwrap());
        // The kernel drops attempts on a listener whose backlog is full.
        let _filler = connect(silent).await.unwrap();

        let stream = connect(&[refusing, silent, live][..]).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap(), live);
        let error = connect(refusing).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
    }
}
