//! The connection between a donor and its successor. An answer is a `u32` length and a message.

use std::io;
use std::time::Duration;

use prost::Message;
use store_protocol::limits::MAX_FRAME_BYTES;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::messages::Request;

/// How long a successor waits for an answer. Enough for its predecessor to close a slow disk.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// What proofs of the cluster secret are for.
pub(super) const PURPOSE: &str = "take-over";
/// What a successor sends once it has chosen its donor, after any proof of the secret.
pub(super) const OPENING: [u8; 8] = *b"\x89kvnext1";

#[derive(Debug)]
pub(super) struct Connection(pub(super) UnixStream);

impl Connection {
    pub(super) async fn request(&mut self, request: Request) -> io::Result<()> {
        self.0.write_u8(request as u8).await
    }

    pub(super) async fn ask<Answer: Message + Default>(
        &mut self,
        request: Request,
    ) -> io::Result<Answer> {
        self.request(request).await?;
        timeout(ANSWER_TIMEOUT, self.receive()).await?
    }

    pub(super) async fn receive<Answer: Message + Default>(&mut self) -> io::Result<Answer> {
        let len = self.0.read_u32_le().await.map_err(explain)? as usize;
        if len > MAX_FRAME_BYTES {
            return Err(garbled());
        }
        let mut frame = vec![0; len];
        self.0.read_exact(&mut frame).await.map_err(explain)?;
        Answer::decode(&frame[..]).map_err(|_| garbled())
    }

    /// The next request, which must be one of `expected`.
    pub(super) async fn next_of(&mut self, expected: &[Request]) -> io::Result<Request> {
        let byte = self.0.read_u8().await.map_err(explain)?;
        let request = expected.iter().find(|&&it| it as u8 == byte);
        request.copied().ok_or_else(garbled)
    }

    pub(super) async fn answer(&mut self, answer: &impl Message) -> io::Result<()> {
        let len = u32::try_from(answer.encoded_len()).map_err(io::Error::other)?;
        let mut frame = len.to_le_bytes().to_vec();
        answer.encode(&mut frame)?;
        self.0.write_all(&frame).await
    }

    /// Fails if the other end, which is to be waiting for an answer, has gone.
    pub(super) fn check_waiting(&self) -> io::Result<()> {
        match self.0.try_read(&mut [0]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            _ => Err(explain(io::ErrorKind::UnexpectedEof.into())),
        }
    }
}

fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        kind @ (io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {
            io::Error::new(kind, "it has given up or ended; see its log")
        }
        _ => error,
    }
}

pub(super) fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent something unexpected")
}
