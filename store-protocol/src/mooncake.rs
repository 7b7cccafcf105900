//! Just enough of the RPC of Mooncake's store to recognise it.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::limits::HANDSHAKE_TIMEOUT;

/// The first byte of each of its requests and replies.
pub(crate) const MAGIC: u8 = 0x15;

/// The function id of `ServiceReady`, which takes no argument and changes nothing.
const SERVICE_READY: u32 = 0x7b81_bb56;

/// Whether what listens at `address` answers as Mooncake's master does.
pub(crate) async fn is_master(address: SocketAddr) -> bool {
    let answer = timeout(HANDSHAKE_TIMEOUT / 5, first_byte_of_answer(address)).await;
    matches!(answer, Ok(Ok(MAGIC)))
}

async fn first_byte_of_answer(address: SocketAddr) -> io::Result<u8> {
    let mut request = [0; 20];
    request[0] = MAGIC;
    request[8..12].copy_from_slice(&SERVICE_READY.to_le_bytes());
    let mut stream = te_net::connect(address).await?;
    stream.write_all(&request).await?;
    stream.read_u8().await
}
