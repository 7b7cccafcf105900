//! The peer port's frames and what they carry: descriptors, notifies and RDMA handshakes.

#![cfg_attr(fuzzing, no_main)]
#![allow(dead_code, reason = "of the modules below, only the parsers are used")]

// Taken as files, since their crate needs libibverbs to build.
#[path = "../../../transport-rdma/src/config.rs"]
mod config;
#[path = "../../../transport-rdma/src/gid.rs"]
mod gid;
#[path = "../../../transport-rdma/src/wire.rs"]
mod wire;

use kvferry_fuzz::{fuzz_target, with_stream};
use serde_json::json;
use transfer_engine::fuzzing;
use transport_core::SegmentDescriptor;

use crate::{gid::Gid, wire::Message};

fuzz_target!(|input: &[u8]| match input {
    [0, frame @ ..] => with_stream(frame, fuzzing::receive_frame),
    [1, json @ ..] => fuzzing::decode_messages(json),
    [2, json @ ..] => _ = descriptor(json),
    [3, json @ ..] => _ = handshake(json),
    [4, text @ ..] => _ = gid(text),
    _ => {}
});

fn descriptor(json: &[u8]) -> Option<()> {
    let descriptor: SegmentDescriptor = serde_json::from_slice(json).ok()?;
    let again = serde_json::from_value::<SegmentDescriptor>(json!(descriptor));
    assert_eq!(again.unwrap(), descriptor);
    Some(())
}

fn handshake(json: &[u8]) -> Option<()> {
    let message = Message::decode(serde_json::from_slice(json).ok()?).ok()?;
    assert_eq!(Message::decode(message.encode()).unwrap(), message);
    let endpoint = message.endpoint().ok()?;
    assert_eq!(
        message.with_endpoint(endpoint.clone()).endpoint(),
        Ok(endpoint)
    );
    Some(())
}

fn gid(text: &[u8]) -> Option<()> {
    let gid: Gid = str::from_utf8(text).ok()?.parse().ok()?;
    assert_eq!(gid.to_string().parse(), Ok(gid));
    Some(())
}
