//! One subscriber's connection, which has a sequence of its own and goes at its own pace.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use bytes::BytesMut;
use parking_lot::Mutex;
use te_net::Caller;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::format::{Encoded, Encoder};
use super::zmtp::{self, Decoder, Request};
use crate::KvEvents;
use crate::core::{ChangePage, Cursor};
use crate::server::Server;

/// For the handshake and the subscription together.
const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(10);

/// For a subscriber to take one page.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

/// The silence after which a message with no event is sent, so both ends notice a vanished host.
const IDLE: Duration = Duration::from_secs(10);

/// How long changes gather, so that a busy master does not wake its subscribers for each call.
const GATHER: Duration = Duration::from_millis(2);

/// The changes that are copied in one hold of the core's lock.
const PAGE_CHANGES: usize = 512;

/// What a master has published since it started, summed over its subscribers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KvEventCounts {
    /// The connections that are open now.
    pub subscribers: usize,
    /// The messages, including those with no event.
    pub published_batches: u64,
    /// The events in them.
    pub published_events: u64,
    /// The changes that subscribers lagged too far to get. They were told everything anew instead.
    pub dropped_events: u64,
    /// The events that were left out because no field could name their key.
    pub skipped_events: u64,
}

/// What the port, its connections and the master's handle share.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) address: SocketAddr,
    pub(crate) counts: Mutex<KvEventCounts>,
    pub(super) settings: KvEvents,
    /// Held to make a page, so that all subscribers together take no more time than one client.
    pub(super) turn: tokio::sync::Mutex<()>,
}

#[derive(Debug, thiserror::Error)]
enum Disconnect {
    #[error("it hung up")]
    Closed,
    #[error("this master leads no more")]
    Deposed,
    #[error("it did not subscribe to the empty topic within {SUBSCRIBE_TIMEOUT:?}")]
    Unsubscribed,
    #[error("it has left its messages unread for {WRITE_TIMEOUT:?}")]
    Stalled,
    #[error(transparent)]
    Protocol(#[from] zmtp::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

struct Subscriber {
    stream: TcpStream,
    peer: Caller,
    decoder: Decoder,
    received: BytesMut,
    encoder: Encoder,
    /// Weak, so that the index goes with its term.
    server: Weak<Server>,
    shared: Arc<Shared>,
}

pub(super) async fn serve(
    mut stream: TcpStream,
    peer: Caller,
    server: Weak<Server>,
    shared: Arc<Shared>,
) {
    if let Err(denial) = peer.check() {
        let _ = stream.write_all(&zmtp::refusal(&denial.to_string())).await;
        let _ = te_net::close_gently(&mut stream).await;
        return;
    } else if server.strong_count() == 0 {
        return;
    }
    shared.counts.lock().subscribers += 1;
    let mut subscriber = Subscriber {
        stream,
        peer,
        decoder: Decoder::default(),
        received: BytesMut::new(),
        encoder: Encoder::default(),
        server,
        shared,
    };
    let Err(cause) = subscriber.run().await;
    let peer = &subscriber.peer;
    match cause {
        Disconnect::Closed | Disconnect::Deposed | Disconnect::Io(_) => {
            tracing::debug!(%peer, "a subscriber to KV events is gone: {cause}");
        }
        _ => tracing::warn!(%peer, "hung up on a subscriber to KV events: {cause}"),
    }
}

impl Subscriber {
    async fn run(&mut self) -> Result<Infallible, Disconnect> {
        self.write(&zmtp::greeting()).await?;
        loop {
            let subscribed = timeout(SUBSCRIBE_TIMEOUT, self.await_subscription()).await;
            subscribed.map_err(|_| Disconnect::Unsubscribed)??;
            self.publish_until_cancelled().await?;
        }
    }

    async fn await_subscription(&mut self) -> Result<(), Disconnect> {
        loop {
            match self.receive().await? {
                Request::Reply(bytes) => self.write(&bytes).await?,
                Request::Subscribe => return Ok(()),
                Request::Cancel => {}
            }
        }
    }

    async fn publish_until_cancelled(&mut self) -> Result<(), Disconnect> {
        let mut changes = self.leader()?.watch_changes();
        let (mut cursor, mut sent_at) = (Cursor::default(), Instant::now());
        loop {
            changes.mark_unchanged();
            let (page, encoded) = self
                .make_page(&mut cursor, sent_at.elapsed() >= IDLE)
                .await?;
            self.send(&page, &encoded).await?;
            if encoded.messages > 0 {
                sent_at = Instant::now();
            }
            let next_page = async {
                if page.has_more {
                    return;
                }
                sleep(GATHER).await;
                let _ = timeout(IDLE.saturating_sub(sent_at.elapsed()), changes.changed()).await;
            };
            tokio::select! {
                () = next_page => {}
                request = self.receive() => match request? {
                    Request::Reply(bytes) => self.write(&bytes).await?,
                    Request::Subscribe => {}
                    Request::Cancel => return Ok(()),
                }
            }
        }
    }

    async fn make_page(
        &mut self,
        cursor: &mut Cursor,
        is_idle: bool,
    ) -> Result<(ChangePage, Encoded), Disconnect> {
        let _turn = self.shared.turn.lock().await;
        // The calls that have arrived go first.
        yield_now().await;
        let page = (self.leader()?).inspect(|it| it.read_changes(cursor, PAGE_CHANGES));
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let encoded = (self.encoder).encode(&self.shared.settings, &page, now, is_idle);
        Ok((page, encoded))
    }

    async fn send(&mut self, page: &ChangePage, encoded: &Encoded) -> Result<(), Disconnect> {
        if page.missed > 0 {
            let (peer, missed) = (&self.peer, page.missed);
            tracing::warn!(%peer, missed, "a subscriber to KV events lags, and starts over");
        }
        self.write(&encoded.bytes).await?;
        let mut counts = self.shared.counts.lock();
        counts.published_batches += encoded.messages;
        counts.published_events += encoded.events;
        counts.dropped_events += page.missed;
        counts.skipped_events += page.changes.len() as u64 - encoded.events;
        Ok(())
    }

    fn leader(&self) -> Result<Arc<Server>, Disconnect> {
        let server = self.server.upgrade();
        server.filter(|it| it.leads()).ok_or(Disconnect::Deposed)
    }

    /// Dropping this future loses nothing.
    async fn receive(&mut self) -> Result<Request, Disconnect> {
        loop {
            if let Some(request) = self.decoder.decode(&mut self.received)? {
                return Ok(request);
            }
            if self.stream.read_buf(&mut self.received).await? == 0 {
                return Err(Disconnect::Closed);
            }
            // One that never stops sending must not keep its thread.
            yield_now().await;
        }
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<(), Disconnect> {
        let written = timeout(WRITE_TIMEOUT, self.stream.write_all(bytes)).await;
        Ok(written.map_err(|_| Disconnect::Stalled)??)
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.shared.counts.lock().subscribers -= 1;
    }
}
