//! The files that a donor finds on its disk.

#![no_main]

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use store_donor::fuzzing::{read_journal, read_state_back};

#[derive(Arbitrary, Debug)]
enum File<'a> {
    State {
        is_sealed: bool,
        bytes: &'a [u8],
    },
    Journal {
        pieces: Vec<(&'a [u8], &'a [u8])>,
        junk_at_end: &'a [u8],
    },
}

fuzz_target!(|file: File| match file {
    File::State { is_sealed, bytes } => read_state_back(bytes, is_sealed),
    File::Journal {
        pieces,
        junk_at_end,
    } => read_journal(&pieces, junk_at_end),
});
