//! A channel: one [`Hello`] and its [`Answer`], then any number of [`CopyRequest`]s, each answered
//! by a [`RangeStatus`] for each range.
//!
//! Numbers are little-endian.

use std::{
    io,
    os::fd::{BorrowedFd, OwnedFd},
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};
use transport_core::{IpcHandle, LinkToken, Operation, copy::CopyQueue, provider::SubBatch};

use super::{receive_answer, receive_files, send_files};

/// The length of the memory that an initiator shares for one channel.
pub(crate) const STAGE_LEN: usize = CopyQueue::DEVICE_LIST_LEN;

/// [`OPENING`], whether there is a token, its two numbers, and a byte with the
/// files. For a stage on a device, its `near` and `handle` follow.
#[derive(Debug)]
pub(crate) struct Hello<File> {
    pub(crate) token: Option<LinkToken>,
    /// Tells of a death that the socket would not, as a child of the initiator keeps that open.
    pub(crate) process: File,
    pub(crate) stage: Stage<File>,
}

#[derive(Debug)]
pub(crate) enum Stage<File> {
    Host(File),
    /// It is for the target's device that has the address `near`.
    Device {
        near: u64,
        handle: IpcHandle,
    },
}

pub(crate) const OPENING: [u8; 8] = *b"\x89kvchan1";

impl Hello<BorrowedFd<'_>> {
    pub(crate) async fn send(&self, stream: &mut UnixStream) -> io::Result<()> {
        let token = self.token.map_or([0; 3], |it| [1, it.epoch, it.serial]);
        let [has_token, epoch, serial] = token.map(u64::to_le_bytes);
        let words = [OPENING, has_token, epoch, serial];
        stream.write_all(words.as_flattened()).await?;
        match self.stage {
            Stage::Host(memory) => send_files(stream, b'H', &[self.process, memory]),
            Stage::Device { near, handle } => {
                send_files(stream, b'G', &[self.process])?;
                let rest = [&near.to_le_bytes()[..], &handle.0].concat();
                stream.write_all(&rest).await
            }
        }
    }
}

impl Hello<OwnedFd> {
    /// Reads what follows the opening.
    pub(crate) async fn receive(stream: &mut UnixStream) -> io::Result<Self> {
        let has_token = stream.read_u64_le().await? != 0;
        let (epoch, serial) = (stream.read_u64_le().await?, stream.read_u64_le().await?);
        let (kind, files) = receive_files(stream).await?;
        let mut files = files.into_iter();
        let (process, stage) = match (kind, files.next(), files.next()) {
            (b'H', Some(process), Some(memory)) => (process, Stage::Host(memory)),
            (b'G', Some(process), None) => {
                let (near, mut handle) = (stream.read_u64_le().await?, IpcHandle([0; _]));
                stream.read_exact(&mut handle.0).await?;
                (process, Stage::Device { near, handle })
            }
            _ => return Err(io::Error::other("its stage did not arrive")),
        };
        Ok(Self {
            token: has_token.then_some(LinkToken { epoch, serial }),
            process,
            stage,
        })
    }
}

/// One byte, with a handle to the target's process if it is welcome.
#[derive(Debug)]
pub(crate) enum Answer<File> {
    Welcome(File),
    /// The target cannot, or will not, map the stage.
    Unmapped,
}

impl Answer<BorrowedFd<'_>> {
    pub(crate) fn send(&self, stream: &UnixStream) -> io::Result<()> {
        match *self {
            Self::Welcome(process) => send_files(stream, b'W', &[process]),
            Self::Unmapped => send_files(stream, b'U', &[]),
        }
    }
}

impl Answer<OwnedFd> {
    pub(crate) async fn receive(stream: &mut UnixStream) -> Result<Self, te_net::Error> {
        let (byte, mut files) = receive_answer(stream).await?;
        match (byte, files.pop()) {
            (b'W', Some(process)) => Ok(Self::Welcome(process)),
            (b'U', _) => Ok(Self::Unmapped),
            _ => Err(io::Error::other("it gave no answer").into()),
        }
    }
}

/// Has the target copy between its ranges and the stage, where they lie end to end.
///
/// A byte each for `operation` and `follows`, a `u16` count, and two `u64`s for each range.
#[derive(Debug)]
pub(crate) struct CopyRequest {
    pub(crate) operation: Operation,
    /// The last request was of the same batch, and has waited for the default streams.
    pub(crate) follows: bool,
    /// Each an address and a length.
    pub(crate) ranges: Vec<(u64, usize)>,
}

impl CopyRequest {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![
            (self.operation == Operation::Write).into(),
            self.follows.into(),
        ];
        bytes.extend((self.ranges.len() as u16).to_le_bytes());
        for &(addr, len) in &self.ranges {
            bytes.extend([addr, len as u64].map(u64::to_le_bytes).as_flattened());
        }
        bytes
    }

    /// Fails unless the ranges fit a stage.
    pub(crate) async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let operation = match stream.read_u8().await? {
            0 => Operation::Read,
            _ => Operation::Write,
        };
        let (follows, count) = (stream.read_u8().await? != 0, stream.read_u16_le().await?);
        let (mut ranges, mut room) = (Vec::new(), STAGE_LEN as u64);
        for _ in 0..count {
            let (addr, len) = (stream.read_u64_le().await?, stream.read_u64_le().await?);
            if len > room || ranges.len() == SubBatch::MAX_RUNS {
                return Err(io::Error::other("its request does not fit a stage"));
            }
            room -= len;
            ranges.push((addr, len as usize));
        }
        Ok(Self {
            operation,
            follows,
            ranges,
        })
    }
}

/// What became of one range of a request, in one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum RangeStatus {
    Copied,
    NotOffered,
    Fenced,
    /// The target's device failed.
    Failed,
}

impl RangeStatus {
    pub(crate) async fn receive(stream: &mut UnixStream, count: usize) -> io::Result<Vec<Self>> {
        let mut bytes = vec![0; count];
        stream.read_exact(&mut bytes).await?;
        let statuses = [Self::Copied, Self::NotOffered, Self::Fenced, Self::Failed];
        let decode = |&byte| statuses.get(usize::from(byte)).copied();
        let statuses: Option<_> = bytes.iter().map(decode).collect();
        statuses.ok_or_else(|| io::Error::other("it gave no valid answer"))
    }
}
