//! A completion queue that a thread can sleep on.

use std::{
    ffi::{CStr, c_int},
    io,
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
    ptr::{self, NonNull},
    sync::Arc,
    time::Duration,
};

use ibverbs::{ibv_wc, ibv_wc_status as status};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use super::{
    context::Domain,
    ffi::{self, check, created, released},
    queue_pair::VerbsQueuePair,
};
use crate::device::{Completion, CompletionError, CompletionQueue, QueuePair};

const COMPLETIONS_PER_POLL: usize = 16;

#[derive(Debug)]
pub(super) struct VerbsCompletionQueue {
    pub(super) raw: NonNull<ffi::ibv_cq>,
    channel: Channel,
    wakeups: OwnedFd,
    ops: ffi::ibv_context_ops,
    pub(super) domain: Arc<Domain>,
}

// SAFETY: see the parent module's header.
unsafe impl Send for VerbsCompletionQueue {}
// SAFETY: see the parent module's header.
unsafe impl Sync for VerbsCompletionQueue {}

impl VerbsCompletionQueue {
    pub(super) fn new(domain: Arc<Domain>, depth: usize) -> io::Result<Self> {
        let context = domain.context.raw.as_ptr();
        let wakeups = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        // SAFETY: the context is open, and `domain` outlives the channel.
        let channel = Channel(created("ibv_create_comp_channel", unsafe {
            ffi::ibv_create_comp_channel(context)
        })?);
        rustix::io::ioctl_fionbio(channel.fd(), true)?;
        let depth = c_int::try_from(depth).map_err(io::Error::other)?;
        // SAFETY: the context and the channel are live, and both outlive the queue.
        let raw = created("ibv_create_cq", unsafe {
            ffi::ibv_create_cq(context, depth, ptr::null_mut(), channel.0.as_ptr(), 0)
        })?;
        Ok(Self {
            raw,
            channel,
            wakeups,
            ops: domain.context.ops(),
            domain,
        })
    }

    fn acknowledge_event(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and serves only this queue. An event that was taken is
        // acknowledged at once, or destroying the queue would wait for it.
        unsafe {
            let channel = self.channel.0.as_ptr();
            if ffi::ibv_get_cq_event(channel, &raw mut queue, &raw mut context) == 0 {
                ffi::ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

impl CompletionQueue for VerbsCompletionQueue {
    fn create_queue_pair(self: Arc<Self>, depth: usize) -> io::Result<Box<dyn QueuePair>> {
        Ok(Box::new(VerbsQueuePair::new(self, depth)?))
    }

    fn poll(&self, completions: &mut Vec<Completion>) {
        let poll = self.ops.poll_cq.expect("every provider can poll");
        let mut entries = MaybeUninit::<[ibv_wc; COMPLETIONS_PER_POLL]>::zeroed();
        loop {
            // SAFETY: the queue is live, and the call is told how many entries fit. An entry is
            // all integers, so one that the provider fills only in part is valid too.
            let filled = unsafe {
                let first = entries.as_mut_ptr().cast();
                let count = poll(self.raw.as_ptr(), COMPLETIONS_PER_POLL as c_int, first);
                // A queue that cannot be polled looks like a silent path, and meets its deadline.
                &entries.assume_init_ref()[..count.max(0) as usize]
            };
            completions.extend(filled.iter().map(|entry| {
                Completion {
                    id: entry.wr_id(),
                    result: entry
                        .error()
                        .map_or(Ok(()), |(code, _)| Err(error_of(code))),
                }
            }));
            if filled.len() < COMPLETIONS_PER_POLL {
                return;
            }
        }
    }

    fn arm(&self) {
        let notify = self.ops.req_notify_cq.expect("every provider can notify");
        // SAFETY: the queue is live.
        let status = unsafe { notify(self.raw.as_ptr(), 0) };
        if let Err(error) = check("ibv_req_notify_cq", status) {
            tracing::debug!(%error, "completions will be noticed late");
        }
    }

    fn wait(&self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut sources = [
            PollFd::from_borrowed_fd(self.channel.fd(), PollFlags::IN),
            PollFd::new(&self.wakeups, PollFlags::IN),
        ];
        // An interruption is an early return, which callers allow for.
        let _ = rustix::event::poll(&mut sources, timeout.as_ref());
        if sources[0]
            .revents()
            .intersects(PollFlags::ERR | PollFlags::HUP)
        {
            // The device has left the system, and its channel would end every wait at once.
            let _ = rustix::event::poll(&mut sources[1..], timeout.as_ref());
        }
        let [completed, woken] = sources.map(|source| source.revents());
        if completed.contains(PollFlags::IN) {
            self.acknowledge_event();
        }
        if woken.contains(PollFlags::IN) {
            let _ = rustix::io::read(&self.wakeups, &mut [0; 8]);
        }
    }

    fn wake(&self) {
        // Fails only with the counter full, and then a wake-up is already pending.
        let _ = rustix::io::write(&self.wakeups, &1u64.to_ne_bytes());
    }
}

impl Drop for VerbsCompletionQueue {
    fn drop(&mut self) {
        // SAFETY: every queue pair that reported here held this queue, and so is gone.
        released("ibv_destroy_cq", unsafe {
            ffi::ibv_destroy_cq(self.raw.as_ptr())
        });
    }
}

#[derive(Debug)]
struct Channel(NonNull<ffi::ibv_comp_channel>);

impl Channel {
    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and keeps its descriptor open until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.0.as_ptr()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the only queue that used the channel has been destroyed.
        released("ibv_destroy_comp_channel", unsafe {
            ffi::ibv_destroy_comp_channel(self.0.as_ptr())
        });
    }
}

fn error_of(code: status::Type) -> CompletionError {
    match code {
        status::IBV_WC_REM_ACCESS_ERR => CompletionError::Refused,
        status::IBV_WC_RETRY_EXC_ERR => CompletionError::NoAnswer,
        status::IBV_WC_WR_FLUSH_ERR => CompletionError::Flushed,
        _ => {
            // SAFETY: the call returns a static string for any code.
            let text = unsafe { CStr::from_ptr(ffi::ibv_wc_status_str(code)) };
            CompletionError::Other(text.to_str().unwrap_or("unknown status"))
        }
    }
}
