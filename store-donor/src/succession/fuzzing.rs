//! The private parsers, for the targets in `testing/fuzz`.

use std::time::Duration;

use prost::Message;
use tokio::net::UnixStream;

use super::connection::Connection;
use super::messages::{FilesReply, TakeoverOffer};
use crate::core::{Changes, Core};

/// Reads each kind of answer in its turn. Each must be the same once it is sent on.
pub async fn receive_from_predecessor(stream: UnixStream) {
    async fn reads_back<M: Message + Default + PartialEq>(connection: &mut Connection) {
        if let Ok(message) = connection.receive::<M>().await {
            assert!(M::decode(&message.encode_to_vec()[..]).unwrap() == message);
        }
    }
    let mut connection = Connection(stream);
    reads_back::<TakeoverOffer>(&mut connection).await;
    reads_back::<FilesReply>(&mut connection).await;
    reads_back::<Changes>(&mut connection).await;
}

/// Imports these pages of changes, and checks that a further successor would hold the same.
pub fn import_changes(pages: &[&[u8]]) {
    let (now, mut first, mut second) = (Duration::ZERO, Core::default(), Core::default());
    for page in pages.iter().flat_map(|page| Changes::decode(*page)) {
        first.import(now, page);
    }
    first.start_export();
    while !second.import(now, first.export(now).unwrap()) {}
    assert_eq!(second.usage(), first.usage());
}
