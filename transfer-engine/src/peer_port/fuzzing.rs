//! The private parsers, for the targets in `testing/fuzz`.

use tokio::net::TcpStream;

use super::wire::{self, MAX_REQUEST_LEN, NotifyMessage, ProbeReply};

/// Reads one request.
pub async fn receive_frame(mut stream: TcpStream) {
    if let Ok((_, json)) = wire::receive(&mut stream, MAX_REQUEST_LEN).await {
        assert!(json.len() < MAX_REQUEST_LEN);
    }
}

/// Reads `json` as each of the port's own messages.
pub fn decode_messages(json: &[u8]) {
    let _ = serde_json::from_slice::<NotifyMessage>(json);
    let _ = serde_json::from_slice::<ProbeReply>(json);
}
