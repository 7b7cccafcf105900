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
use tokio::{
    io::{AsyncWriteExt, unix::AsyncFd},
    net::UnixStream,
    sync::OwnedSemaphorePermit,
    task,
};
use transport_core::{
    Access, Buffer, Error, Memory, Region, Result,
    copy::DeviceQueue,
    provider::{Run, SubBatch, SubBatches},
};

use super::peer::Peer;
use crate::{
    errors::cannot_open,
    lease::watch,
    wire::channel::{CopyRequest, RangeStatus, STAGE_LEN, Stage},
};

#[derive(Debug)]
pub(super) struct Channel {
    connection: Connection,
    /// Tells of a death that the socket would not, as a child of the target keeps that open.
    target: AsyncFd<OwnedFd>,
    stage: Buffer,
    last_batch: Weak<SubBatches>,
}

#[derive(Debug)]
struct Connection {
    stream: UnixStream,
    export: Option<Export>,
}

/// A stage on a device. The driver does not allow freeing it while the target has it mapped.
#[derive(Debug)]
struct Export {
    _stage: Region,
    _permit: OwnedSemaphorePermit,
    /// Any of these tells that the target has let go: the socket, and its process once known.
    signs: Vec<OwnedFd>,
}

impl Channel {
    /// A channel whose stage is sealed host memory, so it is only for writes.
    pub(super) async fn open(peer: &Peer) -> Result<Self> {
        let mut memory = Memory::allocate(STAGE_LEN)?;
        memory.share()?;
        let (stage, mut stream) = (
            Buffer::new(memory, Access::Local),
            peer.dialer.connect().await?,
        );
        let file = Stage::Host(stage.region().shared_file().expect("it was shared"));
        let target = peer.dialer.greet(&mut stream, peer.token, file).await?;
        let export = None;
        Self::new(Connection { stream, export }, target, stage).map_err(cannot_open)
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
        let socket = stream.as_fd().try_clone_to_owned().map_err(cannot_open)?;
        let allocated = task::spawn_blocking(|| queue.device().allocate_exported(STAGE_LEN));
        let (memory, handle) = allocated.await.or(Err(Error::Closed))??;
        let stage = Buffer::new(memory, Access::Local);
        let export = Some(Export {
            _stage: stage.region().clone(),
            _permit: permit,
            signs: vec![socket],
        });
        let (mut connection, hello) = (
            Connection { stream, export },
            Stage::Device { near, handle },
        );
        let greeted = peer.dialer.greet(&mut connection.stream, peer.token, hello);
        let target = greeted.await?;
        Self::new(connection, target, stage).map_err(cannot_open)
    }

    fn new(mut connection: Connection, target: OwnedFd, stage: Buffer) -> io::Result<Self> {
        if let Some(export) = &mut connection.export {
            export.signs.push(target.try_clone()?);
        }
        Ok(Self {
            connection,
            target: watch(target)?,
            stage,
            last_batch: Weak::new(),
        })
    }

    /// Carries the next of `work`. An error is the peer's or a cancel, and ends the channel.
    pub(super) async fn carry_next(mut self, peer: &Peer, work: &Arc<SubBatches>) -> Result<Self> {
        let Some(mut sub_batch) = work.next(work.usual_len()) else {
            return Ok(self);
        };
        (sub_batch, self.stage) = sub_batch.fill_stage(self.stage, &peer.queue).await?;
        if sub_batch.runs().len() > 0 {
            let exchanged = self.exchange(peer, work, &mut sub_batch).await;
            exchanged.inspect_err(|error| sub_batch.settle(Err(error.clone())))?;
        }
        self.stage = sub_batch.drain_stage(self.stage, &peer.queue).await?;
        Ok(self)
    }

    /// Has the target copy the runs of `sub_batch`, and fails those that it does not offer.
    async fn exchange(
        &mut self,
        peer: &Peer,
        work: &Arc<SubBatches>,
        sub_batch: &mut SubBatch,
    ) -> Result<()> {
        let request = CopyRequest {
            operation: sub_batch.operation(),
            follows: self.last_batch.as_ptr() == Arc::as_ptr(work),
            ranges: sub_batch.runs().map(|run| (run.remote, run.len)).collect(),
        };
        self.last_batch = Arc::downgrade(work);
        sub_batch.set_in_doubt(true);
        let statuses = peer.within_deadline(work, async {
            let stream = &mut self.connection.stream;
            stream.write_all(&request.encode()).await?;
            tokio::select! {
                biased;
                statuses = RangeStatus::receive(stream, request.ranges.len()) => statuses,
                _ = self.target.readable() => Err(io::ErrorKind::ConnectionReset.into()),
            }
        });
        let statuses = statuses.await?;
        sub_batch.set_in_doubt(statuses.as_ref().is_err_and(|cause| !is_closed(cause)));
        let statuses = statuses.map_err(|cause| peer.dialer.unreachable(cause))?;

        if statuses.contains(&RangeStatus::Fenced) {
            return Err(peer.dialer.fenced());
        } else if statuses.contains(&RangeStatus::Failed) {
            return Err(peer
                .dialer
                .unreachable("its GPU failed a copy; see its log"));
        }
        let mut statuses = statuses.into_iter();
        sub_batch.screen(|run: &Run| match statuses.next() {
            Some(RangeStatus::Copied) => Ok(()),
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

impl Drop for Connection {
    fn drop(&mut self) {
        // Closing would not do, since a forked child may hold the socket too.
        let _ = shutdown(&self.stream, Shutdown::Write);
        if let Some(export) = self.export.take() {
            // A runtime would wait for this at its end, and a frozen target may keep it for long.
            let waiter = thread::Builder::new().name("kvferry-ipc".into());
            drop(waiter.spawn(|| export.end()));
        }
    }
}

impl Export {
    fn end(self) {
        let signs = self.signs.iter().zip([PollFlags::RDHUP, PollFlags::IN]);
        let mut signs: Vec<_> = signs.map(|(sign, flag)| PollFd::new(sign, flag)).collect();
        let _ = retry_on_intr(|| poll(&mut signs, None));
    }
}
