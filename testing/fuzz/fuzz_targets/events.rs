//! What a subscriber to KV events sends.

#![no_main]

use libfuzzer_sys::fuzz_target;
use store_master::fuzzing::decode_subscriber;

fuzz_target!(|input: &[u8]| decode_subscriber(input));
