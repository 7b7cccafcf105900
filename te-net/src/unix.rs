//! What only a connection within a host can do: pass files, and tell who is at its other end.
//!
//! The sockets have abstract names. So they need no folder, end with their process, and are seen by
//! just the processes of one network namespace.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use tokio::{io::Interest, net::UnixStream};

use crate::{open_files, user};

/// The files that go with one byte.
const MAX_FILES: usize = 8;

/// Connects to a [listener](crate::Listener::bind_abstract). It never waits, and needs no runtime.
pub fn connect(name: &str) -> io::Result<std::os::unix::net::UnixStream> {
    let (socket, address) = socket(name).map_err(open_files::explain)?;
    let _ = open_files::make_room(&socket);
    rustix::net::connect(&socket, &address)?;
    Ok(socket.into())
}

pub(crate) fn socket(name: &str) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok((
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?,
        SocketAddrUnix::new_abstract_name(name.as_bytes())?,
    ))
}

/// Whether the other end is sure to run as this process's user.
pub fn is_same_user(stream: &UnixStream) -> bool {
    user::of_unix_peer(stream).is_some_and(user::is_own)
}

/// Sends one byte with up to eight `files`. It does not wait, so the socket must have little else
/// to send.
pub fn send_files(stream: &UnixStream, byte: u8, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::Error::other(format!("more than {MAX_FILES} files")));
    }
    let (byte, flags) = ([byte], SendFlags::NOSIGNAL);
    rustix::net::sendmsg(stream, &[IoSlice::new(&byte)], &mut control, flags)?;
    Ok(())
}

/// Receives one byte with its files. The byte is zero if the stream has ended.
pub async fn receive_files(stream: &UnixStream) -> io::Result<(u8, Vec<OwnedFd>)> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let (mut byte, mut control) = ([0], RecvAncillaryBuffer::new(&mut space));
        let data = &mut [IoSliceMut::new(&mut byte)];
        rustix::net::recvmsg(stream, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let files = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => Some(files),
            _ => None,
        });
        Ok((byte[0], files.flatten().collect()))
    };
    stream.async_io(Interest::READABLE, receive).await
}
