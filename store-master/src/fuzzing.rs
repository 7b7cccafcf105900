//! The private parsers, for the targets in `testing/fuzz`.

use prost::Message;
use store_protocol::{Amendment, Roster};

use crate::core::StoredRoster;
use crate::events::zmtp;
use crate::roster_format::{decode, encode};

/// Checks that a roster that can be read lists the same donors once it is saved again.
pub fn read_roster_back(bytes: &[u8]) {
    if let Ok(StoredRoster::Kept(roster)) = decode(bytes) {
        let again = decode(&encode(&roster.whole()));
        assert!(matches!(again, Ok(StoredRoster::Kept(it)) if it.members == roster.members));
    }
}

/// Checks that a subscriber's bytes mean the same however they arrive, after a greeting or as one.
pub fn decode_subscriber(bytes: &[u8]) {
    for bytes in [bytes, &[&zmtp::greeting(), bytes].concat()] {
        let whole = zmtp::decode_in_pieces(bytes, usize::MAX);
        assert_eq!(zmtp::decode_in_pieces(bytes, 1), whole);
    }
}

/// Checks that a policy of quotas is the same once it has been saved.
#[cfg(feature = "admin")]
pub fn read_policy_back(bytes: &[u8]) {
    use crate::admin::quotas::format::{parse, render};

    if let Ok(quotas) = parse(bytes) {
        assert_eq!(parse(render(&quotas).as_bytes()).ok(), Some(quotas));
    }
}

/// Saves these amendments, each behind its length, as the rounds of one roster, since no fuzzer
/// finds their checksums. Checks that it reads back, and without the last round if that is torn.
pub fn replay_roster(mut bytes: &[u8]) {
    let (mut saved, mut roster) = (Vec::new(), Roster::default());
    let reads_as = |saved: &[u8], roster: &Roster| match decode(saved) {
        Ok(StoredRoster::Kept(read)) => *read == *roster,
        _ => false,
    };
    while let Ok(mut round) = Amendment::decode_length_delimited(&mut bytes) {
        round.is_whole = saved.is_empty();
        round.revision.serial = roster.revision.serial + 1;
        saved.extend(encode(&round));
        assert!(round.is_whole || reads_as(&saved[..saved.len() - 5], &roster));
        roster.apply(round);
        assert!(reads_as(&saved, &roster));
    }
}
