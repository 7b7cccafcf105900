//! The file `journal`, which lists the copies that have reached the data file.
//!
//! It never records a forget, so damage can only lose copies, and not bring one back. Forgotten
//! copies leave it when it is rewritten. A record is `kvfJ`, a `u32` length, a `u64` checksum, and a
//! [`Record`] of that length in protobuf. Numbers are little-endian. The checksum is the CRC-64/NVME
//! of the donor's id and the record.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use prost::Message;
use store_protocol::{Commit, Id, Pinning};

use super::checksum;
use super::folder::{self, Folder};

const MARK: [u8; 4] = *b"kvfJ";
/// Well above a key, a group's id and the extents of a badly fragmented disk.
const MAX_RECORD_BYTES: usize = 16 << 20;
/// A journal is rewritten once it has this many more records than twice the live ones.
const SLACK_RECORDS: usize = 1 << 14;

#[derive(Clone, PartialEq, Eq, prost::Message)]
pub(super) struct Record {
    #[prost(message, required, tag = "1")]
    pub(super) copy: Commit,
    /// Of the object's bytes.
    #[prost(fixed64, tag = "2")]
    pub(super) checksum: u64,
}

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    donor: u64,
    len: u64,
    records: usize,
}

impl Journal {
    pub(super) fn open(folder: &Folder) -> io::Result<(Self, Vec<Record>)> {
        let (path, donor) = (folder.path().join("journal"), folder.donor());
        let file = folder::open(&path)?;
        let bytes = fs::read(&path)?;
        let (mut records, mut intact_bytes) = (Vec::new(), 0);
        for (mut record, raw) in intact_records(donor, &bytes) {
            // How long the donor was down is not known. A master that knows the pin keeps it.
            if let Some(ties) = record
                .copy
                .ties
                .as_mut()
                .filter(|it| it.pinning() == Pinning::Soft)
            {
                ties.set_pinning(Pinning::Unpinned);
            }
            records.push(record);
            intact_bytes += raw.len();
        }
        if intact_bytes < bytes.len() {
            let damaged_bytes = bytes.len() - intact_bytes;
            tracing::warn!(
                ?path,
                damaged_bytes,
                "the journal is damaged, so some objects are lost"
            );
        }
        let journal = Self {
            path,
            file,
            donor,
            len: bytes.len() as u64,
            records: records.len(),
        };
        Ok((journal, records))
    }

    /// After a failure, the next records overwrite what was written of these.
    pub(super) fn append(&mut self, records: &[Record]) -> io::Result<()> {
        let mut bytes = Vec::new();
        records
            .iter()
            .for_each(|it| encode(self.donor, it, &mut bytes));
        self.file.write_all_at(&bytes, self.len)?;
        self.len += bytes.len() as u64;
        self.records += records.len();
        Ok(())
    }

    pub(super) fn is_bloated(&self, live_copies: usize) -> bool {
        self.records > 2 * live_copies + SLACK_RECORDS
    }

    /// Replaces it, durably, with one that lists only the copies that are live.
    pub(super) fn rewrite(&mut self, is_live: impl Fn(Id) -> bool) -> io::Result<()> {
        // So that a rewrite that fails is not tried again with every record.
        self.records = 0;
        let draft = self.path.with_extension("new");
        let (file, bytes) = (folder::open(&draft)?, fs::read(&self.path)?);
        file.set_len(0)?;
        let mut out = io::BufWriter::new(file);
        let live = intact_records(self.donor, &bytes).filter(|(it, _)| is_live(it.copy.placement));
        let (mut len, mut records) = (0, 0);
        for (_, raw) in live {
            out.write_all(raw)?;
            (len, records) = (len + raw.len() as u64, records + 1);
        }
        let file = out.into_inner()?;
        file.sync_data()?;
        fs::rename(draft, &self.path)?;
        (self.file, self.len, self.records) = (file, len, records);
        Ok(())
    }
}

fn encode(donor: u64, record: &Record, out: &mut Vec<u8>) {
    seal(donor, &record.encode_to_vec(), out);
}

pub(super) fn seal(donor: u64, body: &[u8], out: &mut Vec<u8>) {
    out.extend(MARK);
    out.extend((body.len() as u32).to_le_bytes());
    out.extend(checksum(&[&donor.to_le_bytes(), body]).to_le_bytes());
    out.extend(body);
}

/// Each record with its bytes. After damage it goes on at the next one that is intact.
pub(super) fn intact_records(donor: u64, mut rest: &[u8]) -> impl Iterator<Item = (Record, &[u8])> {
    std::iter::from_fn(move || {
        loop {
            match decode(donor, rest) {
                Some((record, len)) => return Some((record, rest.split_off(..len)?)),
                None => rest = rest.get(1..)?,
            }
        }
    })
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
            let mut bytes = Vec::new();
            records.iter().for_each(|it| encode(7, it, &mut bytes));
            let (each, at) = (bytes.len() / 5, flipped.index(bytes.len()));
            bytes[at] ^= 1_u8 << bit;
            bytes.truncate(bytes.len() - torn);

            let expected = (0..4).filter(|&nth| nth != at / each).map(|nth| records[nth].clone());
            prop_assert!(intact_records(7, &bytes).map(|(it, _)| it).eq(expected));
            prop_assert_eq!(intact_records(8, &bytes).count(), 0);
        }
    }

    #[test]
    fn a_rewrite_keeps_the_live_records_and_later_ones_follow_them() {
        let parent = tempfile::tempdir().unwrap();
        let (folder, _) = Folder::claim(parent.path()).unwrap();
        let (mut journal, _) = Journal::open(&folder).unwrap();
        journal
            .append(&(0..20_000).map(record).collect::<Vec<_>>())
            .unwrap();
        assert!(journal.is_bloated(2) && !journal.is_bloated(10_000));

        journal.rewrite(|id| id.serial % 10_000 == 1).unwrap();
        journal.append(&[record(30_000)]).unwrap();
        assert_eq!(
            Journal::open(&folder).unwrap().1,
            [1, 10_001, 30_000].map(record)
        );
    }
}
