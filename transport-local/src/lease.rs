//! How a reader knows that what it has mapped is still on offer.
//!
//! A mapping outlives both the offer and the process that made it. So the reader also holds one end
//! of a socket pair, which the target shuts down, and a handle to the target's process. It looks at
//! them after each copy: if both are silent then, the bytes were on offer throughout.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        OnceLock,
        atomic::{Ordering, fence},
    },
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType},
};
use tokio::io::{Interest, unix::AsyncFd};

/// The target's side, one for all readers of a region. Dropping it ends every lease at once.
#[derive(Debug)]
pub(crate) struct Grant {
    ours: OwnedFd,
    theirs: OwnedFd,
}

impl Grant {
    pub(crate) fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        Ok(Self { ours, theirs })
    }

    pub(crate) fn readers_end(&self) -> BorrowedFd<'_> {
        self.theirs.as_fd()
    }

    /// Ends the leases, and leaves word that the target itself goes on.
    pub(crate) fn withdraw(self) {
        let _ = net::send(&self.ours, b"w", SendFlags::NOSIGNAL);
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        // Closing would not do, since a forked child may hold this end too.
        let _ = net::shutdown(&self.ours, Shutdown::Both);
        fence(Ordering::SeqCst);
    }
}

/// The reader's side.
#[derive(Debug)]
pub(crate) struct Lease {
    socket: AsyncFd<OwnedFd>,
    /// Tells of a death that the socket would not, as a child of the target keeps that open.
    process: AsyncFd<OwnedFd>,
    end: OnceLock<LeaseEnd>,
}

/// Why a lease has ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LeaseEnd {
    Unregistered,
    TargetGone,
}

impl Lease {
    pub(crate) fn new(socket: OwnedFd, process: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            socket: watch(socket)?,
            process: watch(process)?,
            end: OnceLock::new(),
        })
    }

    /// Asks the kernel. `Ok` vouches for every byte that this thread has read so far.
    pub(crate) fn check(&self) -> Result<(), LeaseEnd> {
        fence(Ordering::SeqCst);
        let mut both = [&self.socket, &self.process].map(|fd| PollFd::new(fd, PollFlags::IN));
        if retry_on_intr(|| poll(&mut both, Some(&Timespec::default()))) != Ok(0) {
            self.end.get_or_init(|| self.cause());
        }
        self.as_last_checked()
    }

    pub(crate) fn as_last_checked(&self) -> Result<(), LeaseEnd> {
        self.end.get().map_or(Ok(()), |&end| Err(end))
    }

    pub(crate) async fn ended(&self) {
        tokio::select! {
            _ = self.socket.readable() => {}
            _ = self.process.readable() => {}
        }
        self.end.get_or_init(|| self.cause());
    }

    fn cause(&self) -> LeaseEnd {
        // The word stays there for the other readers.
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        match net::recv(&self.socket, &mut [0], flags) {
            Ok((1, _)) => LeaseEnd::Unregistered,
            _ => LeaseEnd::TargetGone,
        }
    }
}

#[allow(unsafe_code)]
pub(crate) fn watch(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the result owns the descriptor, which nothing here closes or replaces.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}
