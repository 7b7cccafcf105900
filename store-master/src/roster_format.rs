//! The roster as it is kept, in a file or in the election's store.
//!
//! The first line is `{"kvferry_roster":2}`. Each further one is an [`Amendment`] in protobuf behind
//! its XXH3, in Base64, and the first of those is whole. Version 1 was one JSON object.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use prost::Message as _;
use serde::Deserialize;
use store_protocol::{Amendment, DonorIdentity, Id, Member, Roster};
use xxhash_rust::xxh3::xxh3_64;

use crate::core::StoredRoster;

const VERSION: u32 = 2;

#[derive(Deserialize)]
struct Header {
    kvferry_roster: u32,
}

#[derive(Deserialize)]
struct FirstVersion {
    epoch: u64,
    donors: BTreeSet<u64>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("it is damaged, or is not a roster ({0}); restore it, or delete it")]
    Damaged(String),
    #[error("its format is version {0}, and this master reads up to {VERSION}; upgrade the master")]
    Version(u32),
}

/// What replaces the saved roster if the amendment is whole, and is appended to it otherwise.
pub(crate) fn encode(amendment: &Amendment) -> Vec<u8> {
    let message = amendment.encode_to_vec();
    let checked = [&xxh3_64(&message).to_le_bytes()[..], &message].concat();
    let mut text = match amendment.is_whole {
        true => format!("{{\"kvferry_roster\":{VERSION}}}\n"),
        false => String::new(),
    };
    BASE64_STANDARD.encode_string(checked, &mut text);
    text.push('\n');
    text.into_bytes()
}

pub(crate) fn decode(bytes: &[u8]) -> Result<StoredRoster, Unreadable> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let damaged = |error: serde_json::Error| Unreadable::Damaged(error.to_string());
    let mut headers = serde_json::Deserializer::from_slice(bytes).into_iter::<Header>();
    let Some(header) = headers.next() else {
        return Ok(StoredRoster::Blank);
    };
    let roster = match header.map_err(damaged)?.kvferry_roster {
        1 => migrate(serde_json::from_slice(bytes).map_err(damaged)?),
        VERSION => replay(&bytes[headers.byte_offset()..])?,
        other => return Err(Unreadable::Version(other)),
    };
    Ok(StoredRoster::Kept(Box::new(roster)))
}

fn replay(text: &[u8]) -> Result<Roster, Unreadable> {
    let lines = text.split_inclusive(|&byte| byte == b'\n').zip(1..);
    let mut lines = lines
        .filter(|(line, _)| !line.trim_ascii().is_empty())
        .peekable();
    let mut roster = None::<Roster>;
    while let Some((line, number)) = lines.next() {
        // A power cut leaves an append without its end, or with a hole. Nothing rested on it yet.
        let is_torn = lines.peek().is_none() && (!line.ends_with(b"\n") || line.contains(&0));
        match (decode_line(line), &mut roster) {
            (Some(whole), None) if whole.is_whole => roster = Some(whole.into()),
            (Some(next), Some(roster)) if roster.is_followed_by(&next) => roster.apply(next),
            (None, Some(_)) if is_torn => {}
            _ => return Err(Unreadable::Damaged(format!("at line {number}"))),
        }
    }
    roster.ok_or_else(|| Unreadable::Damaged("it ends after its first line".into()))
}

fn decode_line(line: &[u8]) -> Option<Amendment> {
    let bytes = BASE64_STANDARD.decode(line.trim_ascii()).ok()?;
    let (checksum, message) = bytes.split_first_chunk()?;
    let is_intact = u64::from_le_bytes(*checksum) == xxh3_64(message);
    Amendment::decode(message).ok().filter(|_| is_intact)
}

/// Its donors had missed nothing, and only those with a disk can come back.
fn migrate(FirstVersion { epoch, donors }: FirstVersion) -> Roster {
    let member = |donor| Member {
        identity: DonorIdentity {
            donor,
            ..DonorIdentity::default()
        },
        has_disk: true,
        away_since: None,
    };
    Roster {
        revision: Id { epoch, serial: 0 },
        origin: epoch,
        members: donors.into_iter().map(|it| (it, member(it))).collect(),
        ..Roster::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(bytes: &[u8]) -> Roster {
        match decode(bytes) {
            Ok(StoredRoster::Kept(roster)) => *roster,
            other => panic!("expected a roster, got {other:?}"),
        }
    }

    /// A roster of two donors, and a round that removes one.
    fn saved() -> (Vec<u8>, Vec<u8>) {
        let first = kept(br#"{"kvferry_roster":1,"epoch":7,"donors":[11,12]}"#);
        let remove = Amendment {
            revision: Id {
                epoch: 7,
                serial: 1,
            },
            removed: vec![11],
            ..Amendment::default()
        };
        (encode(&first.whole()), encode(&remove))
    }

    fn donors_in(bytes: &[u8]) -> Vec<u64> {
        kept(bytes).members.into_keys().collect()
    }

    #[test]
    fn a_roster_reads_back_however_an_editor_saved_it() {
        let (whole, remove) = saved();
        let text = String::from_utf8([whole, remove].concat()).unwrap();
        let edited = format!("\u{feff}\r\n{}", text.replace('\n', " \r\n\r\n"));
        for text in [&text, text.trim_end(), &edited] {
            assert_eq!(donors_in(text.as_bytes()), [12]);
        }
        let first = "\u{feff}{\"kvferry_roster\":1,\r\n\t\"epoch\":7,\"donors\":[11]}\r\n\r\n";
        assert_eq!(donors_in(first.as_bytes()), [11]);
        assert!(matches!(decode(b"\n"), Ok(StoredRoster::Blank)));
    }

    #[test]
    fn a_torn_append_is_passed_over() {
        let (whole, remove) = saved();
        for len in 0..remove.len() - 1 {
            assert_eq!(donors_in(&[&whole, &remove[..len]].concat()), [11, 12]);
            let holed = [&whole, &vec![0; len + 1], &remove[len + 1..]].concat();
            assert_eq!(donors_in(&holed), [11, 12]);
        }
    }

    #[test]
    fn any_other_damage_or_a_later_format_is_refused() {
        let (whole, remove) = saved();
        let is_damaged = |bytes: &[u8]| matches!(decode(bytes), Err(Unreadable::Damaged(_)));
        assert!((1..whole.len() - 1).all(|len| is_damaged(&whole[..len])));
        assert!(is_damaged(&[&whole[..], &remove, &remove].concat()));
        let mut flipped = [whole, remove].concat();
        *flipped.iter_mut().nth_back(8).unwrap() ^= 1;
        assert!(is_damaged(&flipped));
        let later = br#"{"kvferry_roster":3,"donors":{}}"#;
        assert!(matches!(decode(later), Err(Unreadable::Version(3))));
    }
}
