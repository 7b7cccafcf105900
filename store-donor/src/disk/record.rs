//! What the journal says of one copy.
//!
//! A record is `kvfJ`, a `u32` length, a `u64` checksum, and a [`Record`] of that length in protobuf.
//! Numbers are little-endian. The checksum is the CRC-64/NVME of the donor's id and the record.

use std::ops::Range;

use prost::Message;
use store_protocol::Commit;

use super::checksum::checksum;

const MARK: [u8; 4] = *b"kvfJ";
const HEADER_BYTES: usize = MARK.len() + size_of::<u32>() + size_of::<u64>();
/// Well above a key, a group's id and the extents of a badly fragmented disk.
const MAX_RECORD_BYTES: usize = 16 << 20;

#[derive(Clone, PartialEq, Eq, prost::Message)]
pub(super) struct Record {
    #[prost(message, required, tag = "1")]
    pub(super) copy: Commit,
    /// Of the object's bytes.
    #[prost(fixed64, tag = "2")]
    pub(super) checksum: u64,
}

pub(super) fn seal(donor: u64, body: &[u8]) -> Vec<u8> {
    let len = (body.len() as u32).to_le_bytes();
    let checksum = checksum(&[&donor.to_le_bytes(), body]).to_le_bytes();
    [&MARK[..], &len, &checksum, body].concat()
}

/// Each record with its place. After zeros or damage it goes on at the next one that is intact.
pub(super) fn intact_records(
    donor: u64,
    bytes: &[u8],
) -> impl Iterator<Item = (Record, Range<u64>)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            at += bytes[at..].iter().position(|&it| it == MARK[0])?;
            let Some((record, len)) = decode(donor, &bytes[at..]) else {
                at += 1;
                continue;
            };
            at += len;
            return Some((record, (at - len) as u64..at as u64));
        }
    })
}

/// The record in a place that [`intact_records`] has named.
pub(super) fn decode_intact(bytes: &[u8]) -> Record {
    Record::decode(&bytes[HEADER_BYTES..]).expect("it has been decoded before")
}

/// The record at the start of `bytes`, and how many of them it takes.
fn decode(donor: u64, bytes: &[u8]) -> Option<(Record, usize)> {
    let (len, rest) = bytes.strip_prefix(&MARK)?.split_first_chunk()?;
    let (stated, rest) = rest.split_first_chunk()?;
    let len = u32::from_le_bytes(*len) as usize;
    let body = rest.get(..len).filter(|_| len <= MAX_RECORD_BYTES)?;
    if checksum(&[&donor.to_le_bytes(), body]) != u64::from_le_bytes(*stated) {
        return None;
    }
    Some((Record::decode(body).ok()?, bytes.len() - rest.len() + len))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use store_protocol::Id;

    use super::*;

    fn record(serial: u64) -> Record {
        let copy = Commit {
            placement: Id { epoch: 1, serial },
            key: MARK.repeat(3).into(),
            ..Commit::default()
        };
        Record {
            copy,
            checksum: serial,
        }
    }

    proptest! {
        #[test]
        fn a_flipped_bit_and_a_torn_end_each_cost_one_record(flipped: Index, bit in 0..8_u8, torn in 1..30_usize) {
            let records: Vec<_> = (1..=5).map(record).collect();
            let mut bytes: Vec<_> = records.iter().flat_map(|it| seal(7, &it.encode_to_vec())).collect();
            let (each, at) = (bytes.len() / 5, flipped.index(bytes.len()));
            bytes[at] ^= 1_u8 << bit;
            bytes.truncate(bytes.len() - torn);

            let expected = (0..4).filter(|&nth| nth != at / each).map(|nth| records[nth].clone());
            prop_assert!(intact_records(7, &bytes).map(|(it, _)| it).eq(expected));
            prop_assert_eq!(intact_records(8, &bytes).count(), 0);
        }
    }
}
