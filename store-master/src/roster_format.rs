//! The roster as it is kept, in a file or in the election's store.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::core::{Records, Roster};

const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Header {
    kvferry_roster: u32,
}

#[derive(Deserialize, Serialize)]
struct Document {
    kvferry_roster: u32,
    epoch: u64,
    donors: BTreeSet<u64>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error(
        "it is damaged, or is not a roster ({0}); restore it, or restart the donors and delete it"
    )]
    Damaged(#[from] serde_json::Error),
    #[error(
        "its format is version {0}, and this master reads version {VERSION}; upgrade the master"
    )]
    Version(u32),
}

pub(crate) fn encode(Roster { epoch, donors }: Roster) -> Vec<u8> {
    let document = Document {
        kvferry_roster: VERSION,
        epoch,
        donors,
    };
    serde_json::to_vec(&document).expect("numbers are valid JSON")
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Records, Unreadable> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    if bytes.trim_ascii().is_empty() {
        return Ok(Records::Blank);
    }
    match serde_json::from_slice::<Header>(bytes)?.kvferry_roster {
        VERSION => {
            let Document { epoch, donors, .. } = serde_json::from_slice(bytes)?;
            Ok(Records::Kept(Roster { epoch, donors }))
        }
        other => Err(Unreadable::Version(other)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: &str = r#"{"kvferry_roster":1,"epoch":7,"donors":[11,18446744073709551615]}"#;

    #[test]
    fn a_roster_reads_back_however_an_editor_saved_it() {
        let roster = Roster {
            epoch: 7,
            donors: [11, u64::MAX].into(),
        };
        assert_eq!(encode(roster.clone()), SAVED.as_bytes());
        let edited = format!("\u{feff}{}\r\n\r\n", SAVED.replace(',', ",\r\n\t"));
        for text in [SAVED, &edited] {
            assert!(matches!(decode(text.as_bytes()), Ok(Records::Kept(it)) if it == roster));
        }
        assert!(matches!(decode(b"\n"), Ok(Records::Blank)));
    }

    #[test]
    fn a_part_of_a_roster_or_a_later_format_is_refused() {
        for len in 1..SAVED.len() {
            let part = &SAVED.as_bytes()[..len];
            assert!(matches!(decode(part), Err(Unreadable::Damaged(_))));
        }
        let later = br#"{"kvferry_roster":2,"donors":{}}"#;
        assert!(matches!(decode(later), Err(Unreadable::Version(2))));
    }
}
