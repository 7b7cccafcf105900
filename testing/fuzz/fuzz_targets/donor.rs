//! The files that a donor finds on its disk, and what a successor is told.

#![cfg_attr(fuzzing, no_main)]

use arbitrary::Arbitrary;
use kvferry_fuzz::{fuzz_target, with_pair};
use store_donor::fuzzing::{
    import_changes, read_journal, read_state_back, receive_from_predecessor,
};

#[derive(Arbitrary, Debug)]
enum Input<'a> {
    State {
        is_sealed: bool,
        bytes: &'a [u8],
    },
    Journal {
        pieces: Vec<(&'a [u8], &'a [u8])>,
        junk_at_end: &'a [u8],
    },
    Predecessor(&'a [u8]),
    Changes(Vec<&'a [u8]>),
}

fuzz_target!(|input: Input<'_>| match input {
    Input::State { is_sealed, bytes } => read_state_back(bytes, is_sealed),
    Input::Journal {
        pieces,
        junk_at_end,
    } => read_journal(&pieces, junk_at_end),
    Input::Predecessor(bytes) => with_pair(bytes, async |ours, _theirs| {
        receive_from_predecessor(ours).await;
    }),
    Input::Changes(pages) => import_changes(&pages),
});
