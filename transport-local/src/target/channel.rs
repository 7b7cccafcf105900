//! The target's end of a channel. It makes every copy that touches its own memory, so it fences by
//! refusing, and no peer needs a way to write there.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::UnixStream,
    task,
};
use tracing::warn;
use transport_core::{
    Access, Buffer, Error, IpcHandle, LinkToken, MemoryLocation, Operation, Region, Result,
    copy::{CopyList, Place, after_default_streams},
    provider::SharedView,
};

use super::{Target, offers::Permit};
use crate::{
    lease::watch,
    tasks::SlowToDrop,
    wire::{
        channel::{Answer, Fate, Hello, Order, STAGE_LEN, Stage},
        check_trust,
    },
};

struct Channel<'a> {
    target: &'a Target,
    token: Option<LinkToken>,
    attachment: Arc<SlowToDrop<Attachment>>,
    /// The devices whose default streams the current batch has waited for.
    waited: Vec<MemoryLocation>,
}

/// What each copy holds.
struct Attachment {
    stage: Region,
    /// It closes last. The initiator learns from that that nothing more lands, and that its stage
    /// is no longer mapped.
    _socket: OwnedFd,
}

/// Serves orders until the initiator leaves or dies.
pub(super) async fn serve(
    target: &Target,
    stream: &mut UnixStream,
    hello: Hello<OwnedFd>,
) -> io::Result<()> {
    let (process, _socket) = (watch(hello.process)?, stream.as_fd().try_clone_to_owned()?);
    let stage = match hello.stage {
        Stage::Host(file) => SharedView::map(file.as_fd(), STAGE_LEN)?.region().clone(),
        Stage::Device { near, handle } => match import(target, stream, near, handle).await {
            Ok(stage) => stage,
            Err(error) => {
                warn!("turned a peer's GPU memory away: {error}");
                return stream.write_u8(Answer::Unmapped as u8).await;
            }
        },
    };
    let mut channel = Channel {
        target,
        token: hello.token,
        attachment: Arc::new(SlowToDrop::new(Attachment { stage, _socket })),
        waited: Vec::new(),
    };
    stream.write_u8(Answer::Welcome as u8).await?;
    tokio::select! {
        biased;
        _ = process.readable() => Ok(()),
        ended = channel.serve(BufReader::new(stream)) => ended,
    }
}

/// Maps a stage on the device that has the offered address `near`.
async fn import(
    target: &Target,
    stream: &UnixStream,
    near: u64,
    handle: IpcHandle,
) -> Result<Region> {
    check_trust(stream, target.secret.as_ref())?;
    let offered = (target.offers).admit(None, Operation::Read, [(near, 1)].into_iter());
    let queue = offered.and_then(|permit| permit.regions().next()??.queue());
    let queue = queue.ok_or(Error::OutOfRange { addr: near, len: 1 })?;
    // SAFETY: every stage has this length, and the peer could as well trace this process or has
    // the secret.
    let import = move || unsafe { queue.device().import(handle, STAGE_LEN) };
    let memory = task::spawn_blocking(import)
        .await
        .or(Err(Error::Closed))??;
    Ok(Buffer::new(memory, Access::Local).region().clone())
}

impl Channel<'_> {
    async fn serve(&mut self, mut stream: BufReader<&mut UnixStream>) -> io::Result<()> {
        loop {
            let order = Order::receive(&mut stream).await?;
            if order.operation == Operation::Read && self.attachment.stage.device().is_none() {
                return Err(io::Error::other("it asked for a read into sealed memory"));
            }
            let fates = self.carry_out(&order).await.unwrap_or_else(|error| {
                warn!(%error, "cannot serve a peer on this host");
                vec![Fate::Failed; order.ranges.len()]
            });
            let fates: Vec<_> = fates.into_iter().map(|fate| fate as u8).collect();
            stream.write_all(&fates).await?;
        }
    }

    async fn carry_out(&mut self, order: &Order) -> Result<Vec<Fate>> {
        let Some(permit) = self.admit(order).await? else {
            return Ok(vec![Fate::Fenced; order.ranges.len()]);
        };
        let stage = &self.attachment.stage;
        let (mut list, mut at, mut fates) = (CopyList::default(), stage.addr(), Vec::new());
        for (&(addr, len), region) in order.ranges.iter().zip(permit.regions()) {
            let region =
                region.filter(|it| stage.device().is_none() || it.queue() == stage.queue());
            if let Some(region) = region {
                let (from, to) =
                    (order.operation).ends(Place::new(stage, at), Place::new(region, addr));
                // SAFETY: the copy holds the stage, to which no reference exists, and the permit.
                // The buffers of a region give out no reference that its access conflicts with.
                unsafe { list.push(from, to, len) };
            }
            fates.push(region.map_or(Fate::NotOffered, |_| Fate::Copied));
            at += len as u64;
        }
        let hold = (permit, self.attachment.clone(), self.target.tasks.enter()?);
        self.target.queue.copy(list, hold).await?.1.map(|()| fates)
    }

    /// Waits for default streams with no permit, so that no fence waits for them too.
    async fn admit(&mut self, order: &Order) -> Result<Option<Permit>> {
        if !order.follows {
            self.waited.clear();
        }
        loop {
            let ranges = order.ranges.iter().copied();
            let permit = (self.target.offers).admit(self.token, order.operation, ranges);
            let is_new =
                |it: &&Region| it.device().is_some() && !self.waited.contains(&it.location());
            let new = (permit.iter().flat_map(Permit::regions).flatten())
                .find(is_new)
                .cloned();
            let Some(region) = new else {
                return Ok(permit);
            };
            drop(permit);
            after_default_streams([&region]).await?;
            self.waited.push(region.location());
        }
    }
}
