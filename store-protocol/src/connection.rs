//! Frames over TCP.

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::{Buf, BufMut, BytesMut};
use parking_lot::Mutex;
use prost::Message;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::limits::{HANDSHAKE_TIMEOUT, MAX_FRAME_BYTES, MAX_UNSENT_BYTES};
use crate::{Reason, Refusal};

const HEADER_BYTES: usize = size_of::<u32>();

/// The least room offered to one read.
const READ_BYTES: usize = 16 << 10;

/// Splits a stream that is past its magic bytes.
pub(crate) fn split<Out, In>(stream: TcpStream) -> (Sender<Out>, Receiver<In>) {
    let (read, write) = stream.into_split();
    let closed = CancellationToken::new();
    let outbox = Arc::new(Outbox {
        socket: write,
        unsent: Mutex::default(),
        closed: closed.clone(),
        runtime: Handle::current(),
    });
    let sender = Sender {
        outbox,
        message: PhantomData,
    };
    let receiver = Receiver {
        socket: read,
        unread: BytesMut::new(),
        closed,
        message: PhantomData,
    };
    (sender, receiver)
}

/// The sending half of a connection. It never waits, and works from any thread and from `Drop`.
///
/// The caller's own thread writes to the socket; a task takes over only while the socket is full.
/// A failure to write closes the connection, which its [`Receiver`] reports.
#[derive(Clone, Debug)]
pub struct Sender<M> {
    outbox: Arc<Outbox>,
    message: PhantomData<fn(M)>,
}

impl<M: Message> Sender<M> {
    /// Queues a message and flushes it. Fails only if the message is too long for a frame.
    pub fn send(&self, message: &M) -> Result<(), ConnectionError> {
        self.queue(message)?;
        self.flush();
        Ok(())
    }

    /// Gives a message its place in the stream, without a system call. Fails like [`Self::send`].
    pub fn queue(&self, message: &M) -> Result<(), ConnectionError> {
        let len = message.encoded_len();
        if len > MAX_FRAME_BYTES {
            return Err(ConnectionError::FrameTooLong {
                len,
                limit: MAX_FRAME_BYTES,
            });
        }
        let bytes = &mut self.outbox.unsent.lock().bytes;
        if bytes.len() + len > MAX_UNSENT_BYTES {
            self.close();
        } else {
            // A slice takes small numbers faster than a buffer that may have to grow.
            let start = bytes.len();
            bytes.resize(start + HEADER_BYTES + len, 0);
            let mut frame = &mut bytes[start..];
            frame.put_u32(len as u32);
            message.encode_raw(&mut frame);
        }
        Ok(())
    }

    /// Writes what is queued.
    pub fn flush(&self) {
        let mut unsent = self.outbox.unsent.lock();
        if !unsent.draining && self.outbox.write(&mut unsent) {
            drop(unsent);
            self.outbox.runtime.spawn(self.outbox.clone().drain());
        }
    }

    /// Ends the connection, and drops what the socket has not taken yet.
    pub fn close(&self) {
        self.outbox.closed.cancel();
    }
}

#[derive(Debug)]
struct Outbox {
    socket: OwnedWriteHalf,
    unsent: Mutex<Unsent>,
    closed: CancellationToken,
    runtime: Handle,
}

#[derive(Debug, Default)]
struct Unsent {
    bytes: BytesMut,
    /// Whether a task is waiting for room in the socket.
    draining: bool,
}

impl Outbox {
    /// Writes what the socket takes, and says whether the rest has to wait for room.
    fn write(&self, unsent: &mut Unsent) -> bool {
        while !unsent.bytes.is_empty() && !self.closed.is_cancelled() {
            match self.socket.try_write(&unsent.bytes) {
                Ok(written) => unsent.bytes.advance(written),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    unsent.draining = true;
                    return true;
                }
                Err(_) => self.closed.cancel(),
            }
        }
        unsent.bytes.clear();
        unsent.draining = false;
        false
    }

    async fn drain(self: Arc<Self>) {
        let writable = || self.closed.run_until_cancelled(self.socket.writable());
        while let Some(Ok(())) = writable().await {
            if !self.write(&mut self.unsent.lock()) {
                return;
            }
        }
        self.closed.cancel();
    }
}

/// The receiving half of a connection. Dropping it closes the connection.
#[derive(Debug)]
pub struct Receiver<M> {
    socket: OwnedReadHalf,
    unread: BytesMut,
    closed: CancellationToken,
    message: PhantomData<fn() -> M>,
}

impl<M: Message + Default> Receiver<M> {
    /// The next message. Dropping this future loses nothing.
    pub async fn next(&mut self) -> Result<M, ConnectionError> {
        self.next_within(MAX_FRAME_BYTES).await
    }

    /// Like [`next`](Self::next), but gives `None` whenever a part of the message has arrived.
    pub async fn next_or_part(&mut self) -> Result<Option<M>, ConnectionError> {
        self.advance(MAX_FRAME_BYTES).await
    }

    /// Whether a further message had begun to arrive by the time that the last one was read.
    pub fn has_backlog(&self) -> bool {
        !self.unread.is_empty()
    }

    pub(crate) async fn next_within(&mut self, limit: usize) -> Result<M, ConnectionError> {
        loop {
            if let Some(message) = self.advance(limit).await? {
                return Ok(message);
            }
        }
    }

    /// Reads once at most.
    async fn advance(&mut self, limit: usize) -> Result<Option<M>, ConnectionError> {
        if let Some(message) = self.take_frame(limit)? {
            return Ok(Some(message));
        }
        // Room grows with the bytes that arrive, not with the length that a peer claims.
        self.unread.reserve(READ_BYTES);
        let read = self.socket.read_buf(&mut self.unread);
        match self.closed.run_until_cancelled(read).await.transpose()? {
            None | Some(0) => Err(ConnectionError::Closed),
            Some(_) => self.take_frame(limit),
        }
    }

    fn take_frame(&mut self, limit: usize) -> Result<Option<M>, ConnectionError> {
        let Some((header, body)) = self.unread.split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_be_bytes(*header) as usize;
        if len > limit {
            return Err(ConnectionError::FrameTooLong { len, limit });
        }
        if body.len() < len {
            return Ok(None);
        }
        self.unread.advance(HEADER_BYTES);
        match M::decode(self.unread.split_to(len).freeze()) {
            Ok(message) => Ok(Some(message)),
            Err(error) => Err(ConnectionError::Garbled(error.to_string())),
        }
    }
}

impl<M> Drop for Receiver<M> {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

/// Why a connection could not be made, or ended.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectionError {
    /// The socket failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The election names no leader, or cannot be read.
    #[error(transparent)]
    Election(#[from] metadata::Error),
    /// The master has been replaced.
    #[error("another master leads now")]
    Superseded,
    /// One of the two ends closed it.
    #[error("the connection was closed")]
    Closed,
    /// The other end did not finish the handshake.
    #[error("no handshake within {HANDSHAKE_TIMEOUT:?}")]
    Silent,
    /// The other end speaks some other protocol.
    #[error("the other end is not part of a kvferry store")]
    Foreign,
    /// The other end is a master or a client of Mooncake's store.
    #[error(
        "the other end belongs to Mooncake's store, and the two stores do not mix: \
         a master and all its clients must be kvferry's, or all Mooncake's"
    )]
    Mooncake,
    /// One end does not let the other in.
    #[error(transparent)]
    Denied(#[from] te_net::Denial),
    /// The master turned the connection down.
    #[error("refused: {0}")]
    Refused(Refusal),
    /// A frame is past its limit.
    #[error("a frame of {len} bytes is past the limit of {limit}")]
    FrameTooLong {
        /// The frame's length.
        len: usize,
        /// The most that is allowed.
        limit: usize,
    },
    /// A frame made no sense.
    #[error("a frame made no sense: {0}")]
    Garbled(String),
}

impl From<te_net::Error> for ConnectionError {
    fn from(error: te_net::Error) -> Self {
        match error {
            te_net::Error::Io(error) => error.into(),
            te_net::Error::Denied(denial) => denial.into(),
        }
    }
}

impl ConnectionError {
    /// Whether dialling the same address again would end the same way.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Io(error) => error.kind() == io::ErrorKind::InvalidInput,
            Self::Election(error) => error.is_permanent(),
            Self::Refused(refusal) => refusal.reason() != Reason::NotLeader,
            Self::Foreign | Self::Mooncake | Self::Denied(_) => true,
            _ => false,
        }
    }
}
