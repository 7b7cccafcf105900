//! The private parsers, for the targets in `testing/fuzz`.

use std::time::Duration;

use prost::Message;

use super::checksum::checksum;
use super::record::{self, Record};
use super::state::FolderState;
use crate::core::manifest::Manifest;

const DONOR: u64 = 7;

/// Checks that a state that can be read is saved in as many bytes, and reads the same. No fuzzer finds
/// a checksum, so one is added to `bytes` if `is_sealed`.
pub fn read_state_back(bytes: &[u8], is_sealed: bool) {
    let mut bytes = bytes.to_vec();
    if is_sealed {
        bytes.extend(checksum(&[&bytes]).to_le_bytes());
    }
    if let Ok(state) = FolderState::decode(&bytes) {
        let saved = state.encode();
        assert_eq!(
            (saved.len(), FolderState::decode(&saved)),
            (bytes.len(), Ok(state))
        );
    }
}

/// Reads a journal of these bodies of records, each after some junk. Checks that every body that
/// is a record is found, in order, and that a manifest can report them.
pub fn read_journal(pieces: &[(&[u8], &[u8])], junk_at_end: &[u8]) {
    let mut bytes = Vec::new();
    for (junk, body) in pieces {
        bytes.extend(*junk);
        bytes.extend(record::seal(DONOR, body));
    }
    bytes.extend(junk_at_end);

    let found: Vec<_> = record::intact_records(DONOR, &bytes)
        .map(|(it, _)| it)
        .collect();
    // The junk may hold further records, since the fuzzer learns checksums from comparisons.
    let mut rest = found.iter();
    for record in pieces.iter().flat_map(|(_, body)| Record::decode(*body)) {
        assert!(rest.any(|it| *it == record));
    }

    let manifest: Manifest = found.into_iter().map(|it| it.copy).collect();
    let page = manifest.page_after(None, Duration::ZERO);
    assert!(!page.is_last || page.copies.len() == manifest.usage().copies);
}
