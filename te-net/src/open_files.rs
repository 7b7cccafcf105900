//! The process's limit of open files, which each connection counts against.

use std::{io, os::fd::AsRawFd};

use rustix::{
    io::Errno,
    process::{Resource, getrlimit, setrlimit},
};

use crate::Denial;

/// Kept free of callers, for the process's own work and for telling callers why.
const RESERVE: u64 = 64;

/// Makes room for more files beside a new `socket`, and fails if there is none to be had.
///
/// The soft limit is left alone until half of it is used, since it is not ours: the library is a
/// guest in its process. A new file gets the lowest free number, so that tells how many are open.
pub(crate) fn make_room(socket: &impl AsRawFd) -> Result<(), Denial> {
    let open = u64::from(socket.as_raw_fd().unsigned_abs());
    let limit = match soft_limit() {
        soft if open < soft / 2 => return Ok(()),
        _ => raise_limit(),
    };
    match open < limit - RESERVE.min(limit / 4) {
        true => Ok(()),
        false => Err(Denial::OutOfFiles(limit)),
    }
}

/// Names the limit if `error` is about that, and raises it for the next attempt.
pub(crate) fn explain(error: io::Error) -> io::Error {
    if Errno::from_io_error(&error) != Some(Errno::MFILE) {
        return error;
    }
    let limit = soft_limit();
    raise_limit();
    io::Error::other(format!(
        "this process is at its limit of {limit} open files; raise `ulimit -n`"
    ))
}

/// Returns the limit that then holds.
fn raise_limit() -> u64 {
    let mut limits = getrlimit(Resource::Nofile);
    limits.current = limits.maximum;
    // If a sandbox refuses, the soft limit is the hard one.
    let _ = setrlimit(Resource::Nofile, limits);
    soft_limit()
}

fn soft_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
