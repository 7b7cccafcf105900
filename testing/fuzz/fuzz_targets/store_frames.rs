//! The store's frames in both directions, the roster, and what a subscriber to KV events sends.

#![cfg_attr(fuzzing, no_main)]

use kvferry_fuzz::{fuzz_target, with_stream};
use prost::Message;
use store_protocol::{FromMaster, Keys, Objects, ToMaster, fuzzing::receiver};

fuzz_target!(|input: &[u8]| match input {
    [0, stream @ ..] => frames::<ToMaster>(stream),
    [1, stream @ ..] => frames::<FromMaster>(stream),
    [2, bytes @ ..] => _ = ToMaster::decode(bytes).map(reads_back),
    [3, bytes @ ..] => _ = FromMaster::decode(bytes).map(reads_back),
    [4, bytes @ ..] => _ = Objects::decode(bytes).map(reads_back),
    [5, bytes @ ..] => _ = Keys::decode(bytes).map(unpack),
    [6, bytes @ ..] => store_master::fuzzing::read_roster_back(bytes),
    [7, bytes @ ..] => store_master::fuzzing::replay_roster(bytes),
    [8, bytes @ ..] => store_master::fuzzing::decode_subscriber(bytes),
    _ => {}
});

fn frames<M: Message + Default + PartialEq>(input: &[u8]) {
    with_stream(input, async |stream| {
        let mut receiver = receiver::<M>(stream);
        while let Ok(message) = receiver.next().await {
            reads_back(message);
        }
    });
}

fn reads_back<M: Message + Default + PartialEq>(message: M) {
    let bytes = message.encode_to_vec();
    assert_eq!(bytes.len(), message.encoded_len());
    assert!(M::decode(&bytes[..]).unwrap() == message);
}

fn unpack(keys: Keys) {
    let even: Vec<_> = (0..keys.len()).step_by(2).collect();
    assert!(keys.select(&even).iter().eq(keys.iter().step_by(2)));
}
