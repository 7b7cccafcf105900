//! Socket options.

use std::{io, time::Duration};

use rustix::net::sockopt;
use tokio::net::TcpStream;

pub(crate) fn tune(stream: &TcpStream) -> io::Result<()> {
    // Mooncake fails a transfer if its idle connection was closed, so nothing here times out while
    // idle. Keep-alive clears away the connections of hosts that vanished, in about a minute.
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(30))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(stream, 3)?;
    let peer = stream.peer_addr()?.ip();
    if peer.is_loopback() || peer == stream.local_addr()?.ip() {
        // Within a host there is no network to spare, and pacing, as BBR does it, costs a sixth of
        // the throughput. A sandbox that refuses this loses only that.
        let _ = sockopt::set_tcp_congestion(stream, "reno");
    }
    Ok(())
}

/// Closes with a reset, so that the kernel sends none of what it still holds.
pub(crate) fn abort(stream: TcpStream) {
    // If this fails the socket is dead already.
    let _ = sockopt::set_socket_linger(&stream, Some(Duration::ZERO));
}
