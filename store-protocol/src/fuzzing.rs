//! The private parsers, for the targets in `testing/fuzz`.

use tokio::net::TcpStream;

use crate::{Receiver, connection};

/// Reads frames from a stream that has had no handshake.
pub fn receiver<M>(stream: TcpStream) -> Receiver<M> {
    connection::split::<(), M>(stream).1
}
