//! Sending pages by reference, through a pipe.
//!
//! The kernel keeps such pages until the peer has taken them in, which no timeout or close ends. So
//! only [public](transport_core::Memory::public) memory and constants may go this way.

use std::{
    io, mem,
    os::fd::OwnedFd,
    ptr,
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use tokio::{io::Interest, net::TcpStream};
use tracing::debug;

use crate::vectored::Gather;

/// Together they are an eighth of what Linux allows one user. Connections that find none copy.
const MAX_PIPES: usize = 16;
const PIPE_LEN: usize = 512 << 10;

/// The pipes of one target.
#[derive(Debug, Default)]
pub(crate) struct Pipes(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    empty: Vec<Ends>,
    lent: usize,
    /// A sandbox or a quota said no, and would again.
    is_refused: bool,
}

#[derive(Debug)]
struct Ends {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipes {
    pub(crate) fn borrow(&self) -> Option<Pipe<'_>> {
        let mut state = self.0.lock();
        if state.empty.is_empty() && state.lent < MAX_PIPES && !state.is_refused {
            match Ends::open() {
                Ok(ends) => state.empty.push(ends),
                Err(error) => {
                    let passing = [libc::EMFILE, libc::ENFILE, libc::ENOMEM].map(Some);
                    state.is_refused = !passing.contains(&error.raw_os_error());
                    debug!(%error, "reads are served with a copy, for lack of a pipe");
                }
            }
        }
        let ends = Some(state.empty.pop()?);
        state.lent += 1;
        Some(Pipe {
            pipes: self,
            ends,
            len: 0,
        })
    }
}

impl Ends {
    fn open() -> io::Result<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        pipe::fcntl_setpipe_size(&writer, PIPE_LEN)?;
        // Containers often forbid this call, and that must not show first on a peer's read.
        let mut trial = Gather::skipping(0);
        trial.push(&b"?"[..]);
        trial.splice_into(&writer)?;
        rustix::io::read(&reader, &mut [0])?;
        Ok(Self { reader, writer })
    }
}

/// A pipe that one connection has to itself. It goes back to the pool when dropped.
#[derive(Debug)]
pub(crate) struct Pipe<'a> {
    pipes: &'a Pipes,
    ends: Option<Ends>,
    len: usize,
}

impl Pipe<'_> {
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Sends some of what `fill` lists, after the first `skip` bytes of it. Until the pipe is
    /// empty again, the stream must send nothing by another way.
    pub(crate) fn poll_send<'a>(
        &mut self,
        stream: &TcpStream,
        cx: &mut Context<'_>,
        skip: usize,
        fill: impl FnOnce(&mut Gather<'a>),
    ) -> Poll<io::Result<usize>> {
        ready!(stream.poll_write_ready(cx))?;
        let Ends { reader, writer } = self.ends.as_ref().expect("only `drop` takes them");
        if self.len == 0 {
            let mut vectors = Gather::skipping(skip);
            fill(&mut vectors);
            self.len = vectors.splice_into(writer)?;
        }
        let sent = stream.try_io(Interest::WRITABLE, || {
            without_sigpipe(|| {
                pipe::splice(reader, None, stream, None, self.len, SpliceFlags::NONBLOCK)
            })
        });
        let len = match sent {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            sent => sent?,
        };
        self.len -= len;
        Poll::Ready(Ok(len))
    }
}

impl Drop for Pipe<'_> {
    fn drop(&mut self) {
        let ends = self.ends.take().filter(|_| self.is_empty());
        let mut state = self.pipes.0.lock();
        state.lent -= 1;
        state.empty.extend(ends);
    }
}

/// `splice` has no `MSG_NOSIGNAL`, and the process may not be one that ignores the signal.
fn without_sigpipe(call: impl FnOnce() -> rustix::io::Result<usize>) -> io::Result<usize> {
    // SAFETY: all zeroes is a valid empty `sigset_t` and `timespec`. The calls get pointers to live
    // locals, and concern only this thread, whose mask is put back.
    unsafe {
        let (mut sigpipe, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, &mut before);
        let result = call();
        // A call that sent some bytes before the connection broke raises the signal too.
        if result != Err(rustix::io::Errno::AGAIN) {
            libc::sigtimedwait(&sigpipe, ptr::null_mut(), &mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        Ok(result?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_connection_raises_no_signal() {
        let (reader, writer) = pipe::pipe().unwrap();
        drop(reader);
        // SAFETY: as in `without_sigpipe`. A signal that is blocked stays pending, where it shows.
        let mut is_pending = unsafe {
            let (mut sigpipe, mut pending) = (mem::zeroed(), mem::zeroed());
            libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, ptr::null_mut());
            move || {
                libc::sigpending(&mut pending) == 0
                    && libc::sigismember(&pending, libc::SIGPIPE) == 1
            }
        };
        let write = || rustix::io::write(&writer, b"x");
        assert!(without_sigpipe(write).is_err() && !is_pending());
        assert!(write().is_err() && is_pending());
    }
}
