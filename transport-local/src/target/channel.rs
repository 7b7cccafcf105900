//! The target's end of a channel. It makes every copy that touches its own memory, so it fences by
//! refusing, and no peer needs a way to write there.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use rustix::net::{Shutdown, shutdown};
use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::UnixStream,
    task,
};
use tracing::warn;
use transport_core::{
    Access, Buffer, IpcHandle, LinkToken, MemoryLocation, Operation, Region, Result,
    copy::{CopyList, DeviceQueue, Place, after_default_streams},
    provider::map_shared,
};

use super::{Target, offers::Permit};
use crate::{
    lease::watch,
    slow_drop::SlowToDrop,
    wire::{
        channel::{Answer, CopyRequest, Hello, RangeStatus, STAGE_LEN, Stage},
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
    _hangup: Arc<Hangup>,
}

/// Ends the channel when it is dropped, from which the initiator learns that nothing more lands
/// and that its stage is no longer mapped.
struct Hangup(OwnedFd);

impl Drop for Hangup {
    fn drop(&mut self) {
        // Closing would not do, since a forked child may hold the socket too.
        let _ = shutdown(&self.0, Shutdown::Both);
    }
}

/// Serves requests until the initiator leaves or dies.
pub(crate) async fn serve(
    target: &Target,
    stream: &mut UnixStream,
    hello: Hello<OwnedFd>,
) -> io::Result<()> {
    let process = watch(hello.process)?;
    let hangup = Arc::new(Hangup(stream.as_fd().try_clone_to_owned()?));
    let attachment = match hello.stage {
        Stage::Host(file) => Attachment {
            stage: map_shared(file.as_fd(), STAGE_LEN)?,
            _hangup: hangup.clone(),
        },
        Stage::Device { near, handle } => {
            let queue = target.offers.queue_at(near);
            let queue = queue.ok_or_else(|| io::Error::other("it names no GPU memory"))?;
            let trust = check_trust(stream, target.secret.as_ref());
            let hangup = hangup.clone();
            let import = move || trust.and_then(|()| Attachment::import(queue, handle, hangup));
            match task::spawn_blocking(import).await? {
                Ok(attachment) => attachment,
                Err(error) => {
                    warn!("turned a peer's GPU memory away: {error}");
                    return Answer::Unmapped.send(stream);
                }
            }
        }
    };
    let mut channel = Channel {
        target,
        token: hello.token,
        attachment: Arc::new(SlowToDrop::new(attachment)),
        waited: Vec::new(),
    };
    Answer::Welcome(target.process.as_fd()).send(stream)?;
    tokio::select! {
        biased;
        _ = process.readable() => Ok(()),
        ended = channel.serve(BufReader::new(stream)) => ended,
    }
}

impl Attachment {
    /// It blocks.
    fn import(queue: &'static DeviceQueue, handle: IpcHandle, hangup: Arc<Hangup>) -> Result<Self> {
        let memory = queue.device().import(handle, STAGE_LEN)?;
        Ok(Self {
            stage: Buffer::new(memory, Access::Local).region().clone(),
            _hangup: hangup,
        })
    }
}

impl Channel<'_> {
    async fn serve(&mut self, mut stream: BufReader<&mut UnixStream>) -> io::Result<()> {
        loop {
            let request = CopyRequest::receive(&mut stream).await?;
            if request.operation == Operation::Read && self.attachment.stage.device().is_none() {
                return Err(io::Error::other("it asked for a read into sealed memory"));
            }
            let statuses = self.carry_out(&request).await.unwrap_or_else(|error| {
                warn!(%error, "cannot serve a peer on this host");
                vec![RangeStatus::Failed; request.ranges.len()]
            });
            let statuses: Vec<_> = statuses.into_iter().map(|status| status as u8).collect();
            stream.write_all(&statuses).await?;
        }
    }

    async fn carry_out(&mut self, request: &CopyRequest) -> Result<Vec<RangeStatus>> {
        let Some(permit) = self.admit(request).await? else {
            return Ok(vec![RangeStatus::Fenced; request.ranges.len()]);
        };
        let stage = &self.attachment.stage;
        let (mut list, mut at, mut statuses) = (CopyList::default(), stage.addr(), Vec::new());
        for (&(addr, len), region) in request.ranges.iter().zip(permit.regions()) {
            let region =
                region.filter(|it| stage.device().is_none() || it.queue() == stage.queue());
            if let Some(region) = region {
                let (from, to) =
                    (request.operation).ends(Place::new(stage, at), Place::new(region, addr));
                // SAFETY: the copy holds the stage, to which no reference exists, and the permit.
                // The buffers of a region give out no reference that its access conflicts with.
                unsafe { list.push(from, to, len) };
            }
            statuses.push(region.map_or(RangeStatus::NotOffered, |_| RangeStatus::Copied));
            at += len as u64;
        }
        if request.operation == Operation::Write {
            list.bypass_cache();
        }
        let retained = (permit, self.attachment.clone(), self.target.tasks.enter()?);
        self.target
            .queue
            .copy(list, retained)
            .await?
            .1
            .map(|()| statuses)
    }

    /// Waits for default streams with no permit, so that no fence waits for them too.
    async fn admit(&mut self, request: &CopyRequest) -> Result<Option<Permit>> {
        if !request.follows {
            self.waited.clear();
        }
        loop {
            let ranges = request.ranges.iter().copied();
            let permit = (self.target.offers).admit(self.token, request.operation, ranges);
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
