//! The initiator's end of a channel: a connection, and a stage that the target has mapped.
//!
//! The caller's buffers are never offered. A stage is refilled only once the target has answered,
//! and a channel that is given up is never used again, so a late copy still moves the right bytes.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak},
    thread,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
    net::{Shutdown, shutdown},
};
use tokio::{io::AsyncWriteExt, net::UnixStream, sync::OwnedSemaphorePermit, task};
use transport_core::{
    Access, Buffer, Error, Memory, Operation, Region, Result,
    copy::DeviceQueue,
    provider::{Run, Turn, Turns},
};

use super::Peer;
use crate::wire::channel::{Fate, Order, STAGE_LEN, Stage};

#[derive(Debug)]
pub(super) struct Channel {
    stream: UnixStream,
    stage: Buffer,
    last_batch: Weak<Turns>,
    _export: Option<Export>,
}

impl Channel {
    /// A channel whose stage is sealed host memory, so it is only for writes.
    pub(super) async fn open(peer: &Peer) -> Result<Self> {
        let mut memory = Memory::allocate(STAGE_LEN)?;
        memory.share()?;
        let stage = Buffer::new(memory, Access::Local);
        let file = stage.region().shared_file().expect("it was shared");
        let mut stream = peer.dialer.connect().await?;
        (peer
            .dialer
            .greet(&mut stream, peer.token, Stage::Host(file)))
        .await?;
        Ok(Self::new(stream, stage, None))
    }

    /// A channel whose stage is on the device of `queue`, for the peer's that has `near`.
    pub(super) async fn open_on_device(
        peer: &Peer,
        queue: &'static DeviceQueue,
        near: u64,
        permit: OwnedSemaphorePermit,
    ) -> Result<Self> {
        let stream = peer.dialer.connect().await?;
        peer.dialer.check_trust(&stream)?;
        let socket = stream.as_fd().try_clone_to_owned();
        let socket = socket.map_err(|cause| Error::io("open a channel", cause))?;
        let allocate = || queue.device().allocate_exported(STAGE_LEN);
        let (memory, handle) = task::spawn_blocking(allocate)
            .await
            .or(Err(Error::Closed))??;
        let stage = Buffer::new(memory, Access::Local);
        let export = Export(Some((socket, stage.region().clone(), permit)));
        let mut channel = Self::new(stream, stage, Some(export));
        let stage = Stage::Device { near, handle };
        (peer.dialer.greet(&mut channel.stream, peer.token, stage)).await?;
        Ok(channel)
    }

    fn new(stream: UnixStream, stage: Buffer, _export: Option<Export>) -> Self {
        Self {
            stream,
            stage,
            last_batch: Weak::new(),
            _export,
        }
    }

    /// Carries the next of `turns`. An error is the peer's or a cancel, and ends the channel.
    pub(super) async fn take_turn(mut self, peer: &Peer, turns: &Arc<Turns>) -> Result<Self> {
        let Some(mut turn) = turns.next(turns.usual_len()) else {
            return Ok(self);
        };
        if turn.operation() == Operation::Write {
            (turn, self.stage) = turn.stage(self.stage, &peer.queue).await?;
        }
        if turn.runs().len() > 0 {
            let exchanged = self.exchange(peer, turns, &mut turn).await;
            exchanged.inspect_err(|error| turn.settle(Err(error.clone())))?;
        }
        if turn.operation() == Operation::Read {
            (turn, self.stage) = turn.stage(self.stage, &peer.queue).await?;
        }
        turn.settle(Ok(()));
        Ok(self)
    }

    /// Has the target copy the runs of `turn`, and fails those that it does not offer.
    async fn exchange(&mut self, peer: &Peer, turns: &Arc<Turns>, turn: &mut Turn) -> Result<()> {
        let order = Order {
            operation: turn.operation(),
            follows: self.last_batch.as_ptr() == Arc::as_ptr(turns),
            ranges: turn.runs().map(|run| (run.remote, run.len)).collect(),
        };
        self.last_batch = Arc::downgrade(turns);
        turn.set_at_large(true);
        let fates = peer.within_deadline(turns, async {
            self.stream.write_all(&order.encode()).await?;
            Fate::receive(&mut self.stream, order.ranges.len()).await
        });
        let fates = fates.await?;
        turn.set_at_large(fates.as_ref().is_err_and(|cause| !is_closed(cause)));
        let fates = fates.map_err(|cause| peer.dialer.unreachable(cause))?;

        if fates.contains(&Fate::Fenced) {
            return Err(peer.dialer.fenced());
        } else if fates.contains(&Fate::Failed) {
            return Err(peer
                .dialer
                .unreachable("its GPU failed a copy; see its log"));
        }
        let mut fates = fates.into_iter();
        turn.screen(|run: &Run| match fates.next() {
            Some(Fate::Copied) => Ok(()),
            _ => Err(run.out_of_range()),
        });
        Ok(())
    }
}

/// A target closes a channel only when it has no copy running.
fn is_closed(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// Keeps a stage on a device until the target has closed the channel: the driver does not allow
/// freeing memory that a peer has mapped.
#[derive(Debug)]
struct Export(Option<(OwnedFd, Region, OwnedSemaphorePermit)>);

impl Drop for Export {
    fn drop(&mut self) {
        let Some((socket, stage, permit)) = self.0.take() else {
            return;
        };
        let _ = shutdown(&socket, Shutdown::Write);
        // A runtime would wait for this at its end, and a frozen target may keep it for long.
        let _ = thread::Builder::new()
            .name("kvferry-ipc".into())
            .spawn(move || {
                let _ = retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], None));
                drop((stage, permit));
            });
    }
}
