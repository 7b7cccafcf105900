//! Which user is at the other end of a connection within a host.

use std::{fs, net::SocketAddr};

use tokio::net::UnixStream;

use crate::socket_table::{self, Entry};

pub(crate) type Uid = u32;

pub(crate) const ROOT: Uid = 0;
/// Every user that a namespace does not know looks like this one.
const NOBODY: Uid = 65_534;

/// Whether `user` is sure to be this process's.
pub(crate) fn is_own(user: Uid) -> bool {
    let knows_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    user == rustix::process::geteuid().as_raw()
        && (user != NOBODY || fs::read_to_string("/proc/self/uid_map").is_ok_and(knows_all))
}

pub(crate) fn of_unix_peer(stream: &UnixStream) -> Option<Uid> {
    stream.peer_cred().ok().map(|peer| peer.uid())
}

/// Who made the socket that has these ends, its own first.
pub(crate) fn of_tcp_socket(ends: [SocketAddr; 2]) -> Option<Uid> {
    // The kernel lists a socket that its process has closed as root's, with no inode.
    let is_telling = |entry: &Entry| entry.user != ROOT || entry.inode != 0;
    Some(socket_table::find(ends).filter(is_telling)?.user)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_caller_that_has_hung_up_does_not_pass_for_root() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let ends = [caller.local_addr().unwrap(), caller.peer_addr().unwrap()];
        assert!(is_own(of_tcp_socket(ends).unwrap()));
        drop(caller);
        assert_ne!(of_tcp_socket(ends), Some(ROOT));
    }
}
